"""Samplers as functions of draws that no value of the step enters. None has a derivative, as in PyTorch.

Each makes the draws that PyTorch's CPU kernel makes, so a seed gives the plain loop's numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from anyorder._lowering.operators import SURVIVORS
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition

aten = torch.ops.aten


def _of_size(fill: Callable[..., Tensor], *parameters: int) -> Callable[..., Tensor]:
    def draw(size: Sequence[int], **options: Any) -> Tensor:
        blank = torch.empty(size, dtype=options.get("dtype"))
        return fill(blank, *parameters, generator=options.get("generator"))

    return draw


def _alike(fill: Callable[..., Tensor], *parameters: int) -> Callable[..., Tensor]:
    def draw(x: Tensor, **options: Any) -> Tensor:
        blank = torch.empty_like(x, dtype=options.get("dtype"))
        return fill(blank, *parameters, generator=options.get("generator"))

    return draw


decomposition("rand")(_of_size(Tensor.uniform_))
decomposition("randn")(_of_size(Tensor.normal_))
decomposition("rand_like")(_alike(Tensor.uniform_))
decomposition("randn_like")(_alike(Tensor.normal_))
decomposition("randperm.default")(lambda n, **options: aten.randperm.generator(n, generator=None, **options))


@decomposition("randint")
def randint(*args: Any, **options: Any) -> Tensor:
    *bounds, size = args
    return _of_size(Tensor.random_, *bounds)(size, **options | {"dtype": options.get("dtype") or torch.int64})


@decomposition("randint_like")
def randint_like(x: Tensor, *bounds: Any, **options: Any) -> Any:
    return NotImplemented if isinstance(bounds[0], Tensor) else _alike(Tensor.random_, *bounds)(x, **options)


@decomposition("normal.float_float")
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return torch.empty(size, dtype=options.get("dtype")).normal_(
        mean, std, generator=options.get("generator")
    )


@decomposition("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Tensor | float, std: Tensor | float = 1, generator: Generator | None = None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    blank = torch.empty_like(sum(tensors[1:], tensors[0]), dtype=tensors[0].dtype)
    if not isinstance(std, Tensor):
        return (blank.normal_(0, std, generator=generator) + mean).detach()
    require(std >= 0, "a standard deviation is negative")
    return (blank.normal_(generator=generator) * std + mean).to(blank.dtype).detach()


@decomposition("bernoulli.default", "bernoulli.Tensor")
def bernoulli(x: Tensor, p: Tensor | None = None, generator: Generator | None = None) -> Tensor:
    p = x if p is None else p
    if not p.is_floating_point():
        raise TypeError("the probabilities are not floats")
    require((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    blank = torch.empty_like(x, dtype=torch.promote_types(p.dtype, torch.float32))
    drawn = (blank.uniform_(generator=generator) < p.expand(x.shape)).to(x.dtype)
    # Autograd gives the probabilities a gradient of zero, as it does a side that is not chosen.
    return torch.where(p > 1, p.to(x.dtype), drawn) if x.is_floating_point() else drawn


@decomposition("multinomial.default")
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: Generator | None = None
) -> Tensor:
    if not weights.is_floating_point() or weights.ndim not in (1, 2) or count <= 0:
        raise ValueError("expected a vector or a matrix of floats, and a count above zero")
    weights = weights.detach()
    peak = weights.amax(-1, keepdim=True)
    require((weights >= 0) & (peak > 0) & (peak < math.inf), "the weights of a draw are not a distribution")
    if count == 1 or not replacement:  # A race of exponential clocks, each running at its category's rate.
        speeds = weights / torch.empty_like(weights).exponential_(generator=generator)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count)[1]
    totals = weights.cumsum(-1)
    blank = torch.empty_like(peak.expand(*peak.shape[:-1], count), dtype=torch.float64)
    points = blank.uniform_(generator=generator).unsqueeze(-1)
    return ((totals / totals[..., -1:]).unsqueeze(-2) < points).sum(-1)


@decomposition("dropout.default")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Where nothing is dropped, the result is the operand itself."""
    if not 0 <= p <= 1:
        raise ValueError("p is not between 0 and 1")
    if not train or not p:
        return x
    return x * (SURVIVORS(x, p).div_(1 - p) if p < 1 else x.new_zeros(()))


@decomposition("rrelu.default")
def rrelu(
    x: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    if lower > upper:
        raise ValueError("the bounds are out of order")
    if training:
        raise Unfusable(
            "uses rrelu in training, which draws a number only for each negative element",
            "write torch.where(x > 0, x, x * torch.empty_like(x).uniform_(lower, upper))",
        )
    return torch.where(x > 0, x, x * ((lower + upper) / 2))
