"""Every view as a reshape, a permutation or a slice, and other movements as joins of those."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from anyorder._ir.ops import with_size
from anyorder._lowering.table import decomposition


@decomposition("_unsafe_view")
def unsafe_view(x: Tensor, size: Sequence[int]) -> Tensor:
    return x.view(size)


@decomposition("alias", "lift_fresh")
def alias(x: Tensor) -> Tensor:
    return x.view(x.shape)


@decomposition("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    _require_axis(dim, x.ndim + 1)
    dim %= x.ndim + 1
    return x.view((*x.shape[:dim], 1, *x.shape[dim:]))


@decomposition("squeeze")
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [_require_axis(each, max(1, x.ndim)) for each in named]
    return x.view([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def _require_axis(dim: int, rank: int) -> int:
    return range(rank)[dim]


@decomposition("transpose")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(max(1, x.ndim)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order[: x.ndim])


@decomposition("t")
def transpose_matrix(x: Tensor) -> Tensor:
    return x.permute([1, 0] if x.ndim > 1 else [0] * x.ndim)


@decomposition("slice.Tensor")
def sliced(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    """All of the batch axis is no cut of it."""
    return (
        alias(x) if slice(start, end, step).indices(x.shape[dim]) == (0, x.shape[dim], 1) else NotImplemented
    )


@decomposition("select.int")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, range(x.shape[dim])[index], 1).squeeze(dim)


@decomposition("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposition("split.Tensor", "split_with_sizes")
def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    width = x.shape[dim]
    edges = [*range(0, width or 1, sizes), width] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    if edges[-1] != width:
        raise ValueError("the sizes do not add up")
    return [x.narrow(dim, start, stop - start) for start, stop in pairwise(edges)]


decomposition("unsafe_split.Tensor", "unsafe_split_with_sizes")(split)


@decomposition("diagonal.default")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    start = offset if offset > 0 else -offset * columns
    length = max(0, min(rows, columns - offset) if offset > 0 else min(rows + offset, columns))
    return matrices.flatten(-2)[..., start : start + max(0, (length - 1) * (columns + 1) + 1) : columns + 1]


@decomposition("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """An empty piece adds only its dtype."""
    full = [x for x in tensors if x.numel()]
    if len(full) in (0, len(tensors)):
        return NotImplemented
    return torch.cat(full, dim).to(torch.cat([x.new_zeros(0) for x in tensors]).dtype)


@decomposition("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len({x.shape for x in tensors}) > 1:
        raise ValueError("the shapes differ")
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@decomposition("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = (1,) * (len(repeats) - x.ndim) + tuple(x.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    copies = x.view([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return copies.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


@decomposition("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % max(1, x.shape[dim])], dim)[::-1], dim)
    return x


@decomposition("constant_pad_nd")
def pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for pair, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = _require_axis(-1 - pair, x.ndim)
        x = x.narrow(dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after))
        first, last = [x.new_full(with_size(x.shape, dim, max(0, size)), value) for size in (before, after)]
        x = torch.cat([first, x, last], dim) if before > 0 or after > 0 else x
    return x.clone()
