"""Further ways to pick and place elements, as indexing, gathers and scatters."""

import math

import torch
from torch import Tensor

from anyorder._lowering.refusal import OUTSIDE_THE_STEP, Unfusable
from anyorder._lowering.table import decomposition

aten = torch.ops.aten

# Extremes by group compare every source with every place, so their cost grows with the number of pairs.
_MOST_PAIRS = 1024


@decomposition("take.default", checked=True)
def take(x: Tensor, index: Tensor) -> Tensor:
    found: Tensor = aten.index.Tensor(x.flatten(), [index])
    return found


@decomposition("put.default", checked=True)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def _lined_up(index: Tensor, like: Tensor, dim: int) -> Tensor:
    """A vector, on that axis."""
    return index.reshape(-1, *[1] * (like.ndim - 1 - dim % like.ndim)) if like.ndim else index.reshape(())


@decomposition("index_fill.int_Scalar", "index_fill.int_Tensor", checked=True)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    """A place that is named twice gives its gradient once."""
    marks = torch.zeros(x.shape[dim] if x.ndim else 1, dtype=torch.bool)
    marks = marks.index_put((index.flatten(),), torch.ones((), dtype=torch.bool))
    return x.masked_fill(_lined_up(marks, x, dim), value)


@decomposition("masked_scatter.default", checked=True)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.flatten().gather(0, places).view(x.shape), x)


@decomposition("diagonal_scatter.default", checked=True)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    columns = matrices.shape[-1]
    start = offset if offset > 0 else -offset * columns
    end = start + (source.shape[-1] - 1) * (columns + 1) + 1
    lines = matrices.flatten(-2).slice_scatter(source.to(x.dtype), -1, start, end, columns + 1)
    return lines.view(matrices.shape).movedim((-2, -1), (dim1, dim2))


@decomposition("scatter_reduce.two", checked=True)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not x.ndim:
        return scatter_reduce(x[None], 0, index.view(1), source.view(-1), reduce, include_self).view(())
    counts = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index).long())
    is_kept = (counts == 0) | include_self
    if reduce in ("sum", "mean"):
        total = x.masked_fill(~is_kept, 0).scatter_add(dim, index, source)
        if reduce == "sum":
            return total
        return total.div(
            (counts + is_kept).to(x.dtype), rounding_mode=None if x.is_floating_point() else "floor"
        )
    x, index, source, is_kept = [part.movedim(dim, -1) for part in (x, index, source, is_kept)]
    is_small = x.shape[-1] * index.shape[-1] <= _MOST_PAIRS
    if not (
        is_small
        and x.is_floating_point()
        and index.shape == source.shape
        and x.shape[:-1] == index.shape[:-1]
    ):
        raise Unfusable(f"reduces groups by {reduce} at these shapes or this dtype", OUTSIDE_THE_STEP)
    neutral = {"prod": 1, "amax": -math.inf, "amin": math.inf}[reduce]
    members = torch.where(
        index[..., None, :] == torch.arange(x.shape[-1])[:, None], source[..., None, :], neutral
    )
    formula, own = getattr(torch, reduce), torch.where(is_kept, x, neutral)
    if not include_self and reduce != "prod":  # PyTorch counts it among the ties even so.
        own = torch.where(~is_kept & (x == formula(members, -1)), x.detach(), own)
    reduced: Tensor = formula(torch.cat([own[..., None], members], -1), -1)
    return reduced.movedim(-1, dim)


@decomposition("index_reduce.default", checked=True)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    places = _lined_up(index.long(), source, dim).expand(source.shape)
    return scatter_reduce(x, dim, places, source, reduce, include_self)
