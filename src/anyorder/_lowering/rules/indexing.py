"""Ops that pick and place elements by computed integers. An index out of range fails a check."""

import math

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.axes import Labels, along
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.rules.movement import axis_of, from_last, to_last
from anyorder._lowering.table import rule
from anyorder._lowering.terms import Application

# Shorter lines are overwritten by sums, which a GPU's kernel and a bundle of rows can hold.
_LONGEST_IN_LANES = 32


def _places(site: Site, x: Value, axis: int, index: Value) -> Value:
    return to_last(site.rows.checked_index(index, x.shape[axis] if x.shape else 1), axis)


@rule("gather", axes=along(), may_fail=True)
def gather(site: Site, x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(x, dim)
    return from_last(to_last(x, axis).gather(_places(site, x, axis, index)), axis)


def _counted(x: Value) -> Value:
    return x.cast(DType.INT64) if x.dtype is DType.BOOL else x


@rule("scatter_add", axes=along(), may_fail=True)
def scatter_add(site: Site, x: Value, dim: int, index: Value, src: Value) -> Value:
    axis = axis_of(x, dim)
    base = _counted(to_last(x, axis))
    added = _counted(to_last(src, axis)).scatter(_places(site, x, axis, index), base.shape[-1])
    return from_last(base + added, axis)


@rule("scatter.src", "scatter.value", axes=along(), may_fail=True)
def scatter(
    site: Site, x: Value, dim: int, index: Value, src: Value | None = None, value: float = 0
) -> Value:
    axis = axis_of(x, dim)
    base, places = _counted(to_last(x, axis)), _places(site, x, axis, index)
    if max(base.shape[-1], places.shape[-1]) > _LONGEST_IN_LANES:
        written = (
            site.value_of(value).reshape((1,) * len(places.shape)) if src is None else to_last(src, axis)
        )
        return from_last(base.overwrite(places, _counted(written).broadcast(places.shape)), axis)
    is_written = places.full(1).scatter(places, base.shape[-1]) > 0
    if src is None:
        return from_last(is_written.where(_counted(site.value_of(value)), base), axis)
    values = _counted(to_last(src, axis))
    if places.shape[-1] > 1 and not _are_distinct(places):
        # As in PyTorch, the last of several writes to one place stays, and all get its gradient.
        nothing = (abs(values) < math.inf).where(values - values.detach(), 0) if values.dtype.is_float else 0
        values = _is_written_again(places).where(nothing, values)
    return from_last(is_written.where(values.scatter(places, base.shape[-1]), base), axis)


def _are_distinct(places: Value) -> bool:
    """Along the last axis, since they come from a sort along it."""
    keeps_lines = places.node.op is Op.SLICE or places.node.op is Op.RESHAPE
    if keeps_lines and (places.node.op is Op.SLICE or places.args[0].shape[-1:] == places.shape[-1:]):
        return _are_distinct(places.args[0])
    return places.node.op is Op.ARGSORT


def _is_written_again(places: Value) -> Value:
    order = places.argsort()
    ranked = places.gather(order)
    repeats = ranked.equals(ranked.shift(-1, reverse=True)).cast(DType.INT64)
    return repeats.scatter(order, places.shape[-1]) > 0


def _looked_up(application: Application) -> list[Labels]:
    rank = len(application.operands[1].shape)
    return [[None, "features"], range(rank), [*range(rank), "features"]]


@rule("embedding", axes=_looked_up, lazy=True, costly=True, may_fail=True)
def embedding(site: Site, x: Operand, indices: Operand, padding_idx: int) -> Value:
    (count, width), index = x.shape, site.rows.checked_index(indices.value, x.shape[0])
    if x.is_weight:
        rows = x.as_input(x.shape).take(index)
    else:
        places = index.reshape((1, math.prod(index.shape)))
        rows = x.value.mT.gather(places.broadcast((width, places.shape[1]))).mT.reshape(site.shape)
    if padding_idx < 0:
        return rows
    return index.equals(padding_idx % count).reshape((*index.shape, 1)).where(rows.detach(), rows)
