"""Sorting, the largest and smallest along an axis, and running sums. Ties go to the lower index."""

import math
from collections.abc import Callable

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType
from anyorder._lowering.axes import along
from anyorder._lowering.rows import Site
from anyorder._lowering.rules.movement import axis_of, backwards, from_last, to_last
from anyorder._lowering.table import rule


def _keys(x: Value) -> Value:
    return x.cast(DType.INT64) if x.dtype is DType.BOOL else x


@rule("sort.default", "sort.stable", axes=along())
def sort(
    site: Site, x: Value, dim: int, descending: bool, stable: bool | None = None, count: int | None = None
) -> list[Value]:
    axis = axis_of(x, dim)
    keys = _keys(to_last(x, axis))
    last, width = len(keys.shape) - 1, keys.shape[-1]
    # The order is cut at once, which lets a backend select where it would have sorted.
    if descending:  # Negated keys would leave NaN last. Reversing twice puts it first, with ties in order.
        largest = backwards(site, keys).argsort().slice(last, width - (count or width), width)
        order = width - 1 - backwards(site, largest)
    else:
        order = keys.argsort().slice(last, 0, count or width)
    order = site.rows.as_index(order, width)
    return [from_last(keys.gather(order), axis), from_last(order, axis)]


@rule("topk", axes=along())
def topk(site: Site, x: Value, k: int, dim: int, largest: bool, sorted: bool) -> list[Value]:
    if not sorted:  # The order is then PyTorch's own affair, and a step could come to depend on it.
        raise site.refuse("with sorted=False")
    return sort(site, x, dim, largest, count=k)


def _extreme(largest: bool, with_values: bool) -> Callable[..., list[Value]]:
    """Unlike amax, these give the whole gradient to the first of several that tie."""

    def restate(site: Site, x: Value, dim: int | None) -> list[Value]:
        axis = 0 if dim is None else axis_of(x, dim)
        line = _keys(x.reshape((math.prod(x.shape),)) if dim is None else to_last(x, axis))
        keys = line if largest else -line if line.dtype.is_float else ~line
        last, width = [len(keys.shape) - 1], keys.shape[-1]
        is_extreme = keys.equals(keys.max(last)) | keys.differs(keys)
        first = site.rows.as_index(-is_extreme.where(-site.rows.positions(width), 1 - width).max(last), width)
        return [from_last(part, axis) for part in ([line.gather(first), first] if with_values else [first])]

    return restate


for _name, _largest in (("max", True), ("min", False)):
    rule(f"{_name}.dim", axes=along())(_extreme(_largest, with_values=True))
    rule(f"arg{_name}", axes=along())(_extreme(_largest, with_values=False))


@rule("recur", axes=along())
def recur(site: Site, x: Value, addend: Value, dim: int, reverse: bool) -> Value:
    axis = axis_of(x, dim)
    return from_last(
        to_last(site.value_of(x), axis).recur(to_last(site.value_of(addend), axis), reverse), axis
    )
