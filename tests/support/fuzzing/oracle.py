"""What a scan means, in plain PyTorch. Nothing here uses anyorder."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def loop(step, init, xs, *, steps, batched, reverse, lengths, reset, reset_state):
    """Takes `scan`'s arguments, with lists of tensors for trees."""

    def select(rows, chosen, others):
        pairs = zip(chosen, others, strict=True)
        return [torch.where(rows.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs]

    carry, ys = init, [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        entering, boundary = carry, t + reverse  # A mark at t cuts between steps t - 1 and t.
        if reset is not None and boundary < steps:
            is_cut = reset[boundary] if lengths is None else reset[boundary] & (boundary < lengths)
            entering = select(is_cut, reset_state or list(map(torch.zeros_like, carry)), carry)
        leaving, y = step(entering, xs and [x[t] for x in xs])
        if lengths is not None:
            leaving, y = select(t < lengths, leaving, carry), select(t < lengths, y, map(torch.zeros_like, y))
        carry, ys[t] = leaving, y
    return carry, [torch.stack(parts) for parts in zip(*ys, strict=True)]


def linear_scan(a, b, dim, reverse=False, state=0):
    states = []
    for factor, addend in list(zip(a.unbind(dim), b.unbind(dim), strict=True))[:: -1 if reverse else 1]:
        states.append(state := factor * state + addend)
    return torch.stack(states[:: -1 if reverse else 1], dim)


def cumprod(x, dim, exclusive=False, reverse=False):
    if reverse:
        return cumprod(x.flip(dim), dim, exclusive).flip(dim)
    if exclusive:
        x = torch.cat([torch.ones_like(x.narrow(dim, 0, 1)), x], dim).narrow(dim, 0, x.shape[dim])
    return linear_scan(x, torch.zeros_like(x), dim, state=1)


def allocation_weights(usage):
    ascending, order = usage.sort(dim=-1, stable=True)
    return ((1 - ascending) * cumprod(ascending, -1, exclusive=True)).gather(-1, order.argsort())


# PyTorch's own forms of these lack some higher derivatives, or have wrong ones.


def layer_norm(x, shape, weight=1, bias=0, eps=1e-5):
    axes = tuple(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt() * weight + bias


def group_norm(x, groups, weight, bias, eps):
    grouped = x.reshape(len(x), groups, -1)
    return layer_norm(grouped, grouped.shape[2:], eps=eps).reshape(x.shape) * weight[:, None] + bias[:, None]


_RESTATED = {
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "batch_norm": lambda x, mean, variance, weight: (x - mean) * (variance + 1e-5).rsqrt() * weight,
    "prelu": lambda x, weight: torch.where(x > 0, x, weight * x),  # Wrong under a vmap of its weight.
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "scaled_dot_product_attention": lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v,
}


def slogdet(a):
    return torch.linalg.det(a.detach()).sign(), torch.linalg.cholesky(a @ a.mT).diagonal(0, -2, -1).log().sum(
        -1
    )


# Their own tangents have wrong derivatives.
_LINALG = {"solve": lambda a, b: torch.linalg.inv(a) @ b, "slogdet": slogdet}


class Surrogate(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].square())


# The globals of a random step, when the plain loop runs it.
PLAIN_NAMES = {
    "Surrogate": Surrogate,
    "torch": SimpleNamespace(**vars(torch) | {"linalg": SimpleNamespace(**vars(torch.linalg) | _LINALG)}),
    "F": SimpleNamespace(**vars(F) | _RESTATED),
    "anyorder": SimpleNamespace(
        linear_scan=linear_scan, cumprod=cumprod, allocation_weights=allocation_weights
    ),
}
