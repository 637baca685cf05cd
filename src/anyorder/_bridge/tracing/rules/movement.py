"""Ops that move elements without computing: reshaping, transposing, cutting, joining and repeating."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from anyorder._bridge.tracing.rules.broadcasting import batch_axis, promoted, row_of, sharing_batch
from anyorder._bridge.tracing.symbols import (
    ANY_BATCH,
    FOLDS_ROWS,
    MIXES_ROWS,
    Folded,
    Operand,
    Symbol,
    Unfusable,
    inserted,
    without,
)
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import broadcast_shapes
from anyorder._ir.ops import Shape, with_size


def sizes_of(*args: Any) -> Shape:
    """Sizes or axes, given one by one or as a tuple."""
    return args[0] if len(args) == 1 and isinstance(args[0], tuple) else args


@rule("reshape", "view", view=True)
def reshape(x: Symbol, *sizes: Any, shape: Shape = (), size: Shape = ()) -> Symbol:
    x, shape = x.apart if isinstance(x, Folded) else x, sizes_of(*sizes) or shape or size
    if shape.count(-1) == 1 and 0 not in shape:
        shape = with_size(shape, shape.index(-1), math.prod(x.shape) // -math.prod(shape))
    if x.axis is None:
        return x.holding(x.value.reshape(shape))
    batch, before = x.shape[x.axis], math.prod(x.shape[: x.axis])
    places = [axis for axis, size in enumerate(shape) if size == batch and math.prod(shape[:axis]) == before]
    if not places and batch > 1:
        if before > 1 or shape[0] % batch or batch == ANY_BATCH:
            raise Unfusable(FOLDS_ROWS)
        return Folded(reshape(x, (batch, shape[0] // batch, *shape[1:])))
    axis = x.axis if x.axis in places else places[0] if places else None
    return Symbol(x.builder, x.value.reshape(without(shape, axis)), axis, x.dtype)


@rule("reshape_as", "view_as", view=True)
def reshape_as(x: Symbol, other: Symbol) -> Symbol:
    return reshape(x, other.shape)


@rule("flatten", view=True)
def flatten(x: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    start, stop = x.dim(start_dim), x.dim(end_dim) + 1
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@rule("unflatten", view=True)
def unflatten(x: Symbol, dim: int, sizes: Shape) -> Symbol:
    dim = x.dim(dim)
    return reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


@rule("unsqueeze", view=True)
def unsqueeze(x: Symbol, dim: int) -> Symbol:
    dim = x.dim(dim, extra=1)
    axis = None if x.axis is None else x.axis + (dim <= x.axis)
    return Symbol(x.builder, x.value.reshape(without(inserted(x.shape, dim, 1), axis)), axis, x.dtype)


@rule("squeeze", view=True)
def squeeze(x: Symbol, dim: int | Sequence[int] | None = None) -> Symbol:
    named = range(x.rank) if dim is None else [x.dim(each) for each in sizes_of(dim)]
    kept = [each for each, size in enumerate(x.shape) if size > 1 or each not in named]
    axis = kept.index(x.axis) if x.axis in kept else None
    return Symbol(x.builder, x.value.reshape([x.shape[k] for k in kept if k != x.axis]), axis, x.dtype)


@rule("permute", view=True)
def permute(x: Symbol, *order: Any, dims: Sequence[int] = ()) -> Symbol:
    dims = [x.dim(dim) for dim in sizes_of(*order) or dims]
    if sorted(dims) != list(range(x.rank)):
        raise Unfusable("permutes with an axis missing")
    return x.permuted(dims)


@rule("transpose", "swapaxes", "swapdims", view=True)
def transpose(x: Symbol, dim0: int, dim1: int) -> Symbol:
    order = list(range(x.rank))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permuted(order)


@rule("t", view=True)
def transpose_matrix(x: Symbol) -> Symbol:
    return x if x.rank < 2 else permute(x, 1, 0)


@rule("movedim", "moveaxis", view=True)
def movedim(x: Symbol, source: int | Sequence[int], destination: int | Sequence[int]) -> Symbol:
    moved = dict(zip(map(x.dim, sizes_of(destination)), map(x.dim, sizes_of(source)), strict=True))
    others = [dim for dim in range(x.rank) if dim not in moved.values()]
    return permute(x, *[moved[dim] if dim in moved else others.pop(0) for dim in range(x.rank)])


def sliced(x: Symbol, dim: int, cut: slice) -> Symbol:
    start, stop, step = cut.indices(x.shape[dim])
    if (start, stop, step) == (0, x.shape[dim], 1):
        return x
    if start >= stop:
        raise Unfusable("takes an empty slice")
    x, (axis,) = x.along(dim)
    return x.holding(x.value.slice(axis, start, stop, step))


@rule("narrow", view=True)
def narrow(x: Symbol, dim: int, start: int, length: int) -> Symbol:
    start += x.shape[dim] if start < 0 else 0
    if start < 0 or start + length > x.shape[dim]:
        raise Unfusable("indexes out of range")
    return sliced(x, dim, slice(start, start + length))


@rule("select", view=True)
def select(x: Symbol, dim: int, index: int) -> Symbol:
    return squeeze(narrow(x, dim, index, 1), dim)


@rule("split", "split_with_sizes", view=True)
def split(x: Symbol, split_size: int | Sequence[int], dim: int = 0) -> tuple[Symbol, ...]:
    width = x.shape[dim]
    edges = (
        [*range(0, width, split_size), width] if isinstance(split_size, int) else [0, *accumulate(split_size)]
    )
    if edges[-1] != width:
        raise Unfusable("splits into sizes that do not add up")
    return tensor_split(x, edges[1:-1], dim)


@rule("tensor_split", view=True)
def tensor_split(x: Symbol, sections: int | Sequence[int], dim: int = 0) -> tuple[Symbol, ...]:
    if isinstance(sections, int):
        size, longer = divmod(x.shape[dim], sections)
        sections = [piece * size + min(piece, longer) for piece in range(1, sections)]
    return tuple(
        [sliced(x, dim, slice(a, b)) for a, b in zip([0, *sections], [*sections, None], strict=True)]
    )


@rule("chunk", "unsafe_chunk", view=True)
def chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    return split(x, -(-x.shape[dim] // chunks), dim)


@rule("unbind", view=True)
def unbind(x: Symbol, dim: int = 0) -> tuple[Symbol, ...]:
    return tuple([select(x, dim, index) for index in range(x.shape[dim])])


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    first = tensors[0]
    dim = first.dim(dim)
    shape = with_size(first.shape, dim, sum([piece.shape[dim] for piece in tensors]))
    if any(with_size(piece.shape, dim, shape[dim]) != shape for piece in tensors):
        raise Unfusable("joins tensors whose shapes differ")
    axis = batch_axis(tensors, shape)
    rows = [piece.per_row(axis) for piece in tensors]
    joined = first.builder.graph.join(rows, dim - (axis is not None and dim > axis))
    return Symbol(first.builder, joined, axis, promoted(tensors))


@rule("stack")
def stack(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    if len({piece.shape for piece in tensors}) > 1:
        raise Unfusable("stacks tensors whose shapes differ")
    return cat([unsqueeze(x, dim) for x in sharing_batch(*tensors)], dim)


@rule("hstack")
def hstack(tensors: Sequence[Symbol]) -> Symbol:
    return cat(tensors, min(1, tensors[0].rank - 1))


def broadcast(x: Symbol, shape: Shape, axis: int | None) -> Symbol:
    if broadcast_shapes([x.shape, shape]) != shape:
        raise Unfusable("expands an axis that is longer than one")
    return Symbol(x.builder, row_of(x, len(shape), axis).broadcast(without(shape, axis)), axis, x.dtype)


@rule("expand", "broadcast_to", view=True)
def expand(x: Symbol, *sizes: Any, size: Shape = ()) -> Symbol:
    size = sizes_of(*sizes) or size
    shape = tuple([x.shape[dim - len(size)] if n == -1 else n for dim, n in enumerate(size)])
    return broadcast(x, shape, batch_axis([x], shape))


@rule("expand_as", view=True)
def expand_as(x: Symbol, other: Symbol) -> Symbol:
    return broadcast(x, other.shape, batch_axis([other, x], other.shape))


def _copies(x: Symbol, dim: int, count: int, interleaved: bool) -> Symbol:
    if count == 1:
        return x
    x, (axis,) = x.along(dim)
    shape, new = x.value.shape, axis + interleaved
    copies = x.value.reshape(inserted(shape, new, 1)).broadcast(inserted(shape, new, count))
    return x.holding(copies.reshape(with_size(shape, axis, shape[axis] * count)))


@rule("repeat")
def repeat(x: Symbol, *sizes: Any, repeats: Shape = ()) -> Symbol:
    counts = sizes_of(*sizes) or repeats
    while x.rank < len(counts):
        x = unsqueeze(x, 0)
    for dim, count in zip(range(x.rank), counts, strict=True):
        x = _copies(x, dim, count, interleaved=False)
    return x


@rule("tile")
def tile(x: Symbol, *sizes: Any, dims: Shape = ()) -> Symbol:
    counts = sizes_of(*sizes) or dims
    return repeat(x, (1,) * (x.rank - len(counts)) + counts)


@rule("repeat_interleave")
def repeat_interleave(x: Symbol, repeats: int, dim: int | None = None) -> Symbol:
    return _copies(flatten(x) if dim is None else x, dim or 0, repeats, interleaved=True)


@rule("roll")
def roll(x: Symbol, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Symbol:
    if dims is None:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    for shift, dim in zip(sizes_of(shifts), sizes_of(dims), strict=True):
        if shift % x.shape[dim]:
            x = cat(tensor_split(x, [-shift % x.shape[dim]], dim)[::-1], dim)
    return x


@rule("F.pad")
def pad(x: Symbol, pad: Sequence[int], mode: str = "constant", value: Operand | None = None) -> Symbol:
    if mode not in ("constant", "circular") or min(pad) < 0:
        raise Unfusable(f"pads in {mode} mode, or by a negative amount")
    fill = value.value if isinstance(value, Symbol) else x.builder.graph.const(value or 0)
    for pair, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.dim(-1 - pair)
        if dim == x.axis and (before or after):
            raise Unfusable(MIXES_ROWS)
        edges = [
            narrow(x, dim, start, size)
            if mode == "circular"
            else x.holding(fill.broadcast(without(with_size(x.shape, dim, size), x.axis)))
            for start, size in ((-before, before), (0, after))
            if size
        ]
        x = cat([edges[0], x, *edges[1:]] if before else [x, *edges], dim)
    return x
