"""Emits the ops that work along the last axis, for one row: sort, gather, scatter and linear recurrence."""

import math
from collections.abc import Callable

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.llvm import Function, Register, Variable
from anyorder._backends.cpu.program import Buffer, LastAxisOp
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node, Op


def emit_last_axis_op(
    function: Function, tile: Tile, node: Node, work: LastAxisOp, address: Callable[[Buffer], Register]
) -> None:
    with function.loop(0, math.prod(node.shape[:-1])) as line:
        lines = [
            _Line(
                address(view.buffer) + (line * view.shape[-1] + view.offset) * tile.itemsize,
                view.shape[-1],
                tile,
            )
            for view in work.views
        ]
        _EMITTERS[node.op](function, node, *lines)


class _Line:
    """A dense run of numbers."""

    def __init__(self, pointer: Register, size: int, tile: Tile) -> None:
        self.pointer, self.size, self.tile = pointer, size, tile

    def __getitem__(self, index: Register) -> Register:
        return (self.pointer + index * self.tile.itemsize).load(self.tile.scalar)

    def __setitem__(self, index: Register, value: Register) -> None:
        (self.pointer + index * self.tile.itemsize).store(value)

    def position(self, number: Register) -> Register:
        """An index inside this line, whatever the number is: padding may hold anything."""
        return (number > 0).select(number, 0).at_most(2.0**40).cast("fptosi", "i64").at_most(self.size - 1)


def _argsort(function: Function, node: Node, x: _Line, target: _Line) -> None:
    """Counts, for each element, those that come before it. That is quadratic, but has no branch."""
    tile = x.tile
    integer = f"i{tile.scalar.bits}"

    def key(value: Register) -> Register:
        """Integers in the order of the floats, with both zeros equal, and NaN last."""
        bits = (value + 0.0).cast("bitcast", integer)
        largest = (1 << (tile.scalar.bits - 1)) - 1
        return value.differs(value).select(bits.like(largest), (bits < 0).select(bits ^ largest, bits))

    for start, stop, count in _runs(x.size, tile.lanes):
        with function.loop(start, stop, count) as first:
            type = tile.scalar.times(arithmetic.lanes_for(count))
            own = key(arithmetic.load(x.pointer + first * tile.itemsize, type, count, tile.itemsize))
            lanes = function.vector([function.const(k, own.type.times(1)) for k in range(count)], type.lanes)
            places = _narrowed(first, integer).splat(type.lanes) + lanes
            rank = Variable(own.like(0))
            with function.loop(0, x.size) as index:
                other = key(x[index]).splat(type.lanes)
                is_earlier = _narrowed(index, integer).splat(type.lanes) < places
                rank.set(
                    rank.get() + ((other < own) | (other.equals(own) & is_earlier)).cast("zext", integer)
                )
            for lane in range(count):
                place = rank.get().lane(lane)
                place = place if integer == "i64" else place.cast("zext", "i64")
                target[place] = (first + lane).cast("sitofp", tile.scalar.scalar)


def _runs(size: int, lanes: int) -> list[tuple[int, int, int]]:
    whole = size - size % lanes
    return [run for run in ((0, whole, lanes), (whole, size, size - whole)) if run[0] < run[1]]


def _narrowed(index: Register, integer: str) -> Register:
    return index if integer == "i64" else index.cast("trunc", integer)


def _gather(function: Function, node: Node, x: _Line, indices: _Line, target: _Line) -> None:
    with function.loop(0, target.size) as index:
        target[index] = x[x.position(indices[index])]


def _scatter(function: Function, node: Node, x: _Line, indices: _Line, target: _Line) -> None:
    arithmetic.fill(target.pointer, target.tile.vector, target.size, 0)
    with function.loop(0, x.size) as index:
        place = target.position(indices[index])
        target[place] = target[place] + x[index]


def _recur(function: Function, node: Node, factors: _Line, addends: _Line, target: _Line) -> None:
    last = target.size - 1
    first = function.const(last if node.attrs[0] else 0)
    state = Variable(addends[first])
    target[first] = state.get()
    with function.loop(1, target.size) as count:
        index = last - count if node.attrs[0] else count
        state.set(factors[index] * state.get() + addends[index])
        target[index] = state.get()


_EMITTERS: dict[Op, Callable[..., None]] = {
    Op.ARGSORT: _argsort,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.RECUR: _recur,
}
