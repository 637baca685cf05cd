"""Indexing, gather and scatter, and the ops that pick elements by their position."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyorder._bridge.tracing.rules.arithmetic import where
from anyorder._bridge.tracing.rules.broadcasting import batch_axis, pointwise, require_floats, sharing_batch
from anyorder._bridge.tracing.rules.creation import copy, full_like
from anyorder._bridge.tracing.rules.movement import (
    broadcast,
    cat,
    flatten,
    movedim,
    narrow,
    reshape,
    select,
    sizes_of,
    sliced,
    unsqueeze,
)
from anyorder._bridge.tracing.symbols import Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value, broadcast_shapes
from anyorder._ir.ops import Op, with_size


def along_axis(
    formula: Callable[..., Value], dim: int, *symbols: Symbol, dtype: torch.dtype | None = None
) -> Symbol:
    """Applies a formula that works on the last axis to axis `dim` of tensors that agree on all the others."""
    first = symbols[0]
    dim = first.dim(dim)
    if any(with_size(x.shape, dim, first.shape[dim]) != first.shape for x in symbols):
        raise Unfusable("uses indices whose shape differs from their tensor's on more than one axis")
    moved = [movedim(x.along(dim)[0], dim, -1) for x in sharing_batch(*symbols)]
    return movedim(moved[0].holding(formula(*[x.value for x in moved]), dtype), -1, dim)


def positions(like: Symbol, width: int) -> Symbol:
    return Symbol(like.builder, like.builder.positions(width), None, torch.int64)


def _check_index(index: Symbol, value: Value, width: int) -> Value:
    if index.dtype not in (torch.int64, torch.int32):
        raise Unfusable("indexes with a mask, or with a tensor that is not of integers")
    index.builder.check_index(value, width)
    return value


@rule("gather")
def gather(x: Symbol, dim: int, index: Symbol) -> Symbol:
    return along_axis(lambda v, i: v.gather(_check_index(index, i, v.shape[-1])), dim, x, index)


@rule("take_along_dim")
def take_along_dim(x: Symbol, indices: Symbol, dim: int) -> Symbol:
    dim = x.dim(dim)
    shape = broadcast_shapes([with_size(each.shape, dim, 1) for each in (x, indices)])
    axis = batch_axis([x, indices], shape)
    x, indices = [broadcast(each, with_size(shape, dim, each.shape[dim]), axis) for each in (x, indices)]
    return gather(x, dim, indices)


@rule("index_select")
def index_select(x: Symbol, dim: int, index: Symbol) -> Symbol:
    if index.rank != 1 or index.axis is not None:
        raise Unfusable("indexes with a tensor that has a batch axis or several axes")
    return take_along_dim(x, reshape(index, with_size((1,) * x.rank, x.dim(dim), -1)), dim)


@rule("scatter_add")
def scatter_add(x: Symbol, dim: int, index: Symbol, src: Symbol) -> Symbol:
    def formula(base: Value, places: Value, values: Value) -> Value:
        return base + values.scatter(_check_index(index, places, base.shape[-1]), base.shape[-1])

    require_floats(x)
    return along_axis(formula, dim, x, index, src)


@rule("scatter")
def scatter(x: Symbol, dim: int, index: Symbol, src: Operand | None = None, *, value: Any = None) -> Symbol:
    source = value if src is None else src

    def formula(base: Value, places: Value, values: Value | None = None) -> Value:
        width = base.shape[-1]
        written = base.graph.const(1, places.shape).scatter(_check_index(index, places, width), width)
        if values is None:
            return written.where(source.value if isinstance(source, Symbol) else source, base)
        if places.node.op is not Op.ARGSORT and places.shape[-1] > 1:
            # As in PyTorch, the last of several writes to one place stays, and all get its gradient.
            values = _is_written_again(x, places).where(values - values.apply(Op.DETACH), values)
        return written.where(values.scatter(places, width), base)

    return along_axis(
        formula, dim, x, index, *([source] if isinstance(source, Symbol) and source.rank else [])
    )


def _is_written_again(like: Symbol, places: Value) -> Value:
    *leading, count = places.shape
    order = like.builder.positions(count)
    same = places.reshape((*leading, count, 1)).apply(Op.EQ, places.reshape((*leading, 1, count)))
    later = order.reshape((count, 1)).apply(Op.LT, order)
    return (same * later).max([len(leading) + 1]).reshape(places.shape)


@rule("one_hot")
def one_hot(x: Symbol, num_classes: int) -> Symbol:
    _check_index(x, x.value, num_classes)
    return pointwise(lambda a, b: a.apply(Op.EQ, b), unsqueeze(x, -1), positions(x, num_classes))


def backwards(like: Symbol, value: Value) -> Value:
    """The value with its last axis reversed."""
    width = value.shape[-1]
    return value.gather((width - 1 - like.builder.positions(width)).broadcast(value.shape))


@rule("flip")
def flip(x: Symbol, *axes: Any, dims: Sequence[int] = ()) -> Symbol:
    for dim in sizes_of(*axes) or dims:
        x = along_axis(lambda value, like=x: backwards(like, value), dim, x)
    return x


def _by_diagonal(x: Symbol, rows: int, columns: int, relation: Callable[[Value], Value]) -> Symbol:
    """A (rows, columns) mask, from how far each element is above the diagonal."""
    row, column = unsqueeze(positions(x, rows), 1), positions(x, columns)
    return pointwise(lambda i, j: relation(j - i), row, column, dtype=torch.bool)


@rule("tril")
def tril(x: Symbol, diagonal: int = 0) -> Symbol:
    return where(_by_diagonal(x, x.shape[-2], x.shape[-1], lambda gap: gap.apply(Op.LE, diagonal)), x, False)


@rule("triu")
def triu(x: Symbol, diagonal: int = 0) -> Symbol:
    return where(_by_diagonal(x, x.shape[-2], x.shape[-1], lambda gap: gap.apply(Op.LT, diagonal)), False, x)


@rule("diag_embed")
def diag_embed(x: Symbol) -> Symbol:
    eye = _by_diagonal(x, x.shape[-1], x.shape[-1], lambda gap: gap.apply(Op.EQ, 0))
    return where(eye, unsqueeze(x, -1), False)


@rule("diagonal", view=True)
def diagonal(x: Symbol, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Symbol:
    dims = [x.dim(dim1), x.dim(dim2)]
    matrices = x.permuted([dim for dim in range(x.rank) if dim not in dims] + dims)
    rows, columns = matrices.shape[-2:]
    start = offset if offset > 0 else -offset * columns
    length = min(rows, columns - offset) if offset > 0 else min(rows + offset, columns)
    if length < 1:
        raise Unfusable("takes an empty slice")
    return sliced(
        flatten(matrices, -2), -1, slice(start, start + (length - 1) * (columns + 1) + 1, columns + 1)
    )


@rule("__getitem__", view=True)
def getitem(x: Symbol, index: tuple[Any, ...]) -> Symbol:
    lists = [item for item in index if isinstance(item, tuple)]
    if any(isinstance(item, bool) for item in (*index, *sum(lists, ()))):
        raise Unfusable("indexes with a mask")
    picks = [item for item in index if isinstance(item, (tuple, Symbol, int))]
    if len(picks) > 1 and not all(isinstance(item, int) for item in picks):
        raise Unfusable("indexes several axes with lists or tensors")
    skipped = x.rank - sum(item is not None and item is not ... for item in index)
    dim = 0
    for item in index:
        if isinstance(item, int):
            x = select(x, dim, item)
            continue
        if item is None:
            x = unsqueeze(x, dim)
        elif isinstance(item, tuple):
            x = cat([narrow(x, dim, position, 1) for position in item], dim)
        elif isinstance(item, Symbol):
            x = index_select(x, dim, item)
        elif item is not ...:
            x = sliced(x, dim, item)
        dim += skipped if item is ... else 1
    return x


@rule("__setitem__")
def setitem(x: Symbol, index: tuple[Any, ...], source: Operand) -> Symbol:
    mask = index[0]
    if isinstance(mask, Symbol):
        if len(index) > 1 or mask.shape != x.shape or (isinstance(source, Symbol) and source.rank):
            raise Unfusable("assigns through a tensor of indices, or more than one number through a mask")
        return where(mask, full_like(x, source), x)
    if any(item is not ... and type(item) not in (int, slice) for item in index):
        raise Unfusable("assigns through an index that is not of integers and slices")
    target = getitem(x, index)
    piece = copy(target, source) if isinstance(source, Symbol) and source.rank else full_like(target, source)
    if ... in index:
        at = index.index(...)
        index = (*index[:at], *[slice(None)] * (x.rank + 1 - len(index)), *index[at + 1 :])
    return _spliced(x, index, piece)


def _spliced(x: Symbol, index: tuple[int | slice, ...], piece: Symbol, dim: int = 0) -> Symbol:
    """`x`, with `piece` in the place that `index` names from axis `dim` on."""
    if not index:
        return piece
    cut, width = index[0], x.shape[dim]
    if isinstance(cut, int):
        cut, piece = slice(cut % width, cut % width + 1), unsqueeze(piece, dim)
    start, stop, step = cut.indices(width)
    if step != 1:
        raise Unfusable("assigns to a slice with a step")
    before = [sliced(x, dim, slice(start))] if start else []
    after = [sliced(x, dim, slice(stop, None))] if stop < width else []
    middle = _spliced(sliced(x, dim, cut), index[1:], piece, dim + 1)
    return cat([*before, middle, *after], dim) if before or after else middle
