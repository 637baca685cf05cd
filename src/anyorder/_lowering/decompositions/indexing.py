"""Advanced indexing as the lookup of rows in a table, and assignment as a scatter into one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.refusal import ReadsValues
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _wrapped(index: Tensor, width: int) -> Tensor:
    require((index >= -width) & (index < width), f"an index is out of the range from {-width} to {width - 1}")
    return torch.where(index < 0, index + width, index)


def _as_table(x: Tensor, indices: Indices) -> tuple[list[int], Tensor, Tensor, int]:
    """The indexed axes, x with those first, the row that each index names, and where the picks go."""
    if any(map(_is_mask, indices)):
        raise ReadsValues
    given = {dim: index.long() for dim, index in enumerate(indices) if index is not None}
    dims, rows = list(given), None
    for dim, index in given.items():
        place = _wrapped(index, x.shape[dim])
        rows = place if rows is None else rows * x.shape[dim] + place
    assert rows is not None
    are_adjacent = dims == list(range(dims[0], dims[-1] + 1))
    return dims, x.movedim(dims, list(range(len(dims)))), rows, dims[0] if are_adjacent else 0


def _rows_of(table: Tensor, count: int, rows: Tensor) -> Tensor:
    """The first `count` axes of the table are taken as one."""
    rest = table.shape[count:]
    found: Tensor = aten.embedding(table.reshape(math.prod(table.shape[:count]), math.prod(rest)), rows)
    return found.view((*rows.shape, *rest))


@decomposition("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    dims, table, rows, at = _as_table(x, indices)
    return _rows_of(table, len(dims), rows).movedim(list(range(rows.ndim)), list(range(at, at + rows.ndim)))


@decomposition("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if index.ndim > 1 or index.is_floating_point():
        raise ValueError("index must be a vector of integers")
    if not x.ndim:
        return index_select(x[None], 0, index).view(())
    return _rows_of(x.movedim(dim, 0), 1, index.flatten()).movedim(0, dim)


@decomposition("index_put.default", "_unsafe_index_put.default")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, last = indices
    given = [index for index in indices if index is not None]
    if len(given) == 1 and _is_mask(given[0]) and values.numel() == 1 and not accumulate:
        values = values.to(x.dtype)  # PyTorch takes it for a number to fill with.
    if values.dtype != x.dtype:
        raise TypeError("the dtypes differ")
    if last is not None and _is_mask(last) and all(each is None for each in skipped):
        after = x.ndim - len(skipped) - last.ndim
        if last.shape != x.shape[len(skipped) : x.ndim - after]:
            raise IndexError("the mask's shape differs")
        if math.prod(values.shape[: max(0, values.ndim - after)]) == 1:  # All picks get the same.
            values = values.reshape(values.shape[max(0, values.ndim - after) :])
            return torch.where(
                last.bool().view(*last.shape, *[1] * after), x + values if accumulate else values, x
            )
    dims, table, rows, at = _as_table(x, indices)
    rest = table.shape[len(dims) :]
    picked = (*rest[:at], *rows.shape, *rest[at:])
    values = values.reshape(values.shape[max(0, values.ndim - len(picked)) :]).expand(picked)
    values = values.movedim(list(range(at, at + rows.ndim)), list(range(rows.ndim))).reshape(-1, *rest)
    places = rows.reshape(-1, *[1] * len(rest)).expand(values.shape)
    put = (torch.scatter_add if accumulate else torch.scatter)(table.reshape(-1, *rest), 0, places, values)
    return put.view(table.shape).movedim(list(range(len(dims))), dims)


def _cut_to(x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    """The corner of x that the index covers, on all axes but one."""
    for axis, (size, covered) in enumerate(zip(x.shape, index.shape, strict=False)):
        if size != covered and (dim is None or axis != dim % x.ndim):
            x = x.narrow(axis, 0, covered)
    return x


@decomposition("gather.default")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    corner = _cut_to(x, index, dim)
    return NotImplemented if corner is x else corner.gather(dim, index)


def _scatter(op: Any) -> Any:
    def into_corner(x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Any:
        cut = _cut_to(source, index, None) if isinstance(source, Tensor) else source
        if cut is source and _cut_to(x, index, dim) is x:
            return NotImplemented
        result = x.clone()
        corner = _cut_to(result, index, dim)
        corner.copy_(op(corner, dim, index, cut))
        return result

    return into_corner


decomposition("scatter.src", "scatter.value")(_scatter(torch.scatter))
decomposition("scatter_add.default")(_scatter(torch.scatter_add))


@decomposition("one_hot")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise ReadsValues("give one_hot its num_classes")
    if x.dtype is not torch.int64:
        raise TypeError("expected indices of torch.int64")
    require((x >= 0) & (x < num_classes), f"an index is out of the range from 0 to {num_classes - 1}")
    return (x.unsqueeze(-1) == torch.arange(num_classes)).long()
