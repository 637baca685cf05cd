"""Layers that PyTorch would hand to a fused kernel, or spell in more passes than they need."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.table import decomposition

aten = torch.ops.aten


@decomposition("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if bias is None:
        return NotImplemented if weight.ndim == 2 else x @ weight.t()
    product = F.linear(x, weight)
    if bias.dtype != product.dtype:
        raise TypeError("the dtypes differ")
    return product + bias.expand(product.shape)


def _added(multiply: Any) -> Any:
    def add_product(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        if not (x.is_floating_point() or x.is_complex()):
            beta, alpha = int(beta), int(alpha)
        product: Tensor = multiply(a, b) * alpha
        if x.dtype != product.dtype:
            raise TypeError("the dtypes differ")
        addend = x.expand(product.shape)
        return product + addend * beta if beta else product  # As in PyTorch, a NaN in x is then ignored.

    return add_product


for _name, _multiply in {"addmm": torch.mm, "baddbmm": torch.bmm, "addmv": torch.mv}.items():
    decomposition(f"{_name}.default")(_added(_multiply))


@decomposition("bilinear")
def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = F.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    return affine((halfway @ first.unsqueeze(-1)).squeeze(-1), None, bias)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return (scaled if bias is None else scaled + bias).to(x.dtype)


def standardised(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(list(dims), keepdim=True)
    return centred * ((centred * centred).mean(list(dims), keepdim=True) + eps).rsqrt()


@decomposition("layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    shapes = [x.shape[-len(normalized_shape) :], *[each.shape for each in (weight, bias) if each is not None]]
    if any(list(shape) != list(normalized_shape) for shape in shapes):
        raise ValueError("the shapes differ")
    return affine(standardised(x, range(-len(normalized_shape), 0), eps), weight, bias)


def _by_channel(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    return [each if each is None else each.view(x.shape[1], *[1] * (x.ndim - 2)) for each in parameters]


@decomposition("group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = x.unflatten(1, (num_groups, -1))
    return affine(
        standardised(groups, range(2, groups.ndim), eps).flatten(1, 2), *_by_channel(x, weight, bias)
    )


@decomposition("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    dims = [0, *range(2, x.ndim)]
    if not training:
        centre, spread = [each.detach() for each in _by_channel(x, mean, variance)]
        return affine(((x - centre) * (spread + eps).rsqrt()).to(x.dtype), *_by_channel(x, weight, bias))
    for running, statistic in ((mean, torch.mean), (variance, torch.var)):
        if running is not None:
            running.lerp_(statistic(x.detach(), dims).to(running.dtype), momentum)
    return affine(standardised(x, dims, eps), *_by_channel(x, weight, bias))


@decomposition("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)]
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        if mask is not None:
            raise ValueError("a causal attention takes no mask")
        mask = torch.arange(scores.shape[-2])[:, None] >= torch.arange(scores.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores.add_(mask)
    return F.dropout(_torch.safe_softmax(scores, -1), dropout_p) @ value


@decomposition("lstm.input")
def lstm(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Decoders call a layer on one step at a time. Its steps are unrolled into the body."""
    directions, finals = 1 + bidirectional, []
    count, sequence = len(weights) // (layers * directions), list(x.unbind(int(batch_first)))
    for layer in range(layers):
        if rate and training and layer:  # One draw for all its steps, as in PyTorch.
            sequence = list(F.dropout(torch.stack(sequence), rate).unbind())
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            own, h, c = weights[at * count : (at + 1) * count], state[0][at], state[1][at]
            order, hs = slice(None, None, -1 if at % directions else 1), []
            for below in sequence[order]:
                first, second = own[2:4] if has_biases else (None, None)
                gates = F.linear(below, own[0], first) + F.linear(h, own[1], second)
                i, f, g, o = gates.chunk(4, -1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
                hs.append(h := F.linear(h, own[-1]) if count % 2 else h)
            outputs.append(hs[order])
            finals.append((h, c))
        sequence = [torch.cat(parts, -1) for parts in zip(*outputs, strict=True)]
    return torch.stack(sequence, int(batch_first)), *map(torch.stack, zip(*finals, strict=True))


def _with_dropout_between_layers(op: Any) -> Any:
    """PyTorch's own decomposition leaves that dropout out."""
    one_layer: Any = _torch.decomposition_of(op, False)

    def run_layers(x: Tensor, h: Tensor, weights: Sequence[Tensor], *options: Any) -> Any:
        has_biases, layers, rate, training, bidirectional, batch_first = options
        if not (rate and training and layers > 1):
            return NotImplemented
        x, count, finals = x.transpose(0, int(batch_first)), len(weights) // layers, []
        for layer, start in enumerate(h.chunk(layers)):
            own = weights[layer * count : (layer + 1) * count]
            below = F.dropout(x, rate, layer > 0)
            x, final = one_layer(below, start, own, has_biases, 1, 0.0, False, bidirectional, False)
            finals.append(final)
        return x.transpose(0, int(batch_first)), torch.cat(finals)

    return run_layers


for _name in ("gru", "rnn_tanh", "rnn_relu"):
    decomposition(f"{_name}.input")(_with_dropout_between_layers(getattr(aten, _name).input))


@decomposition("addbmm.default", checked=True)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition("cdist.default", checked=True)
def cdist(x: Tensor, other: Tensor, p: float = 2, compute_mode: int | None = None) -> Any:
    if p in (0, math.inf):  # Unlike those norms, it keeps a NaN, and gives each of a tie the whole gradient.
        return NotImplemented
    distances: Tensor = torch.linalg.vector_norm(x.unsqueeze(-2) - other.unsqueeze(-3), p, -1)
    return distances
