"""Ops that move elements without computing."""

from collections.abc import Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, with_size
from anyorder._lowering.axes import Labels, along, axes_named, broadcasting
from anyorder._lowering.rows import Site
from anyorder._lowering.table import rule
from anyorder._lowering.terms import Application
from anyorder._transforms.rules import spread


@rule("view.default", axes=None)
def view(site: Site, x: Value, size: Sequence[int]) -> Value:
    return x


@rule("expand", axes=broadcasting)
def expand(site: Site, x: Value, size: Sequence[int]) -> Value:
    return x.broadcast(site.shape)


def _permuted(application: Application) -> list[Labels]:
    rank = len(application.operands[0].shape)
    return [range(rank), [dim % rank for dim in application.arguments["dims"]]]


@rule("permute", axes=_permuted)
def permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return x.transpose([dim % len(dims) for dim in dims])


@rule("slice.Tensor", axes=along())
def sliced(site: Site, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return x.slice(dim % len(x.shape), *slice(start, end, step).indices(x.shape[dim]))


@rule("slice_scatter", axes=along())
def put_slice(
    site: Site, x: Value, src: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, width = dim % len(x.shape), x.shape[dim]
    start, middle = slice(start, end, step).indices(width)[0], spread(src.cast(x.dtype), axis, step)
    end = start + middle.shape[axis]
    if middle.shape != src.shape:
        marks = site.graph.const(1, with_size((1,) * len(x.shape), axis, src.shape[axis]), DType.BOOL)
        middle = spread(marks, axis, step).where(middle, x.slice(axis, start, end))
    before = [x.slice(axis, 0, start)] if start else []
    after = [x.slice(axis, end, width)] if end < width else []
    return site.graph.join([*before, middle, *after], axis)


@rule("cat", axes=along())
def cat(site: Site, x: Sequence[Value], dim: int) -> Value:
    return site.graph.join([site.value_of(piece) for piece in x], dim % len(site.shape))


def to_last(x: Value, axis: int) -> Value:
    rank = len(x.shape)
    return x.transpose([*range(axis), *range(axis + 1, rank), axis]) if rank else x.reshape((1,))


def from_last(x: Value, axis: int) -> Value:
    last = len(x.shape) - 1
    return x.transpose([*range(axis), last, *range(axis, last)])


def axis_of(x: Value, dim: int) -> int:
    return dim % max(1, len(x.shape))


def backwards(site: Site, x: Value) -> Value:
    """The value with its last axis reversed."""
    width = x.shape[-1]
    return x.gather((width - 1 - site.rows.positions(width)).broadcast(x.shape))


@rule("flip", axes=along("dims"))
def flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_named(dims, len(x.shape)) if dims else ():
        x = from_last(backwards(site, to_last(x, axis)), axis)
    return x
