"""Emits the ops that work along the last axis, for one line of their result."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import clamped
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import Function, Register, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node


def argsort(function: Function, target: Target, node: Node, x: Array, out: Array) -> None:
    """Counts, for each element, those that come before it. That is quadratic, but has no branch."""
    (size,), tile = x.shape, Tile.of(target, x.view.buffer.dtype)
    integer = f"i{tile.scalar.bits}"
    for first, count in function.runs(size, tile.lanes):
        own = _key(x.read(first, count))
        lanes = own.type.lanes
        offsets = function.vector([function.const(k, own.type.times(1)) for k in range(count)], lanes)
        places = _narrowed(first, integer).splat(lanes) + offsets
        rank = Variable(own.like(0))
        with function.loop(0, size) as index:
            other = _key(x.get(index)).splat(lanes)
            is_earlier = _narrowed(index, integer).splat(lanes) < places
            rank.set(rank.get() + ((other < own) | (other.equals(own) & is_earlier)).cast("zext", integer))
        for lane in range(count):
            place = rank.get().lane(lane)
            out.set(first + lane, place if integer == "i64" else place.cast("zext", "i64"))


def _key(value: Register) -> Register:
    """Integers in the order of the numbers, with both zeros equal, and NaN last."""
    if not value.type.is_float:
        return value
    bits = value.cast("bitcast", f"i{value.type.bits}")
    largest = (1 << (value.type.bits - 1)) - 1
    return value.differs(value).select(bits.like(largest), (bits < 0).select(-(bits & largest), bits))


def _narrowed(index: Register, integer: str) -> Register:
    return index if integer == "i64" else index.cast("trunc", integer)


def gather(function: Function, target: Target, node: Node, x: Array, indices: Array, out: Array) -> None:
    with function.loop(0, out.shape[0]) as index:
        out.set(x.get(clamped(indices.get(index), x.shape[0])), index)


def scatter(function: Function, target: Target, node: Node, x: Array, indices: Array, out: Array) -> None:
    arithmetic.fill(out.pointer, Tile.of(target, node.dtype).vector, out.shape[0], 0)
    with function.loop(0, x.shape[0]) as index:
        place = clamped(indices.get(index), out.shape[0])
        out.set(out.get(place) + x.get(index), place)


def recur(function: Function, target: Target, node: Node, factors: Array, addends: Array, out: Array) -> None:
    last = out.shape[0] - 1
    first = last if node.attrs[0] else 0
    state = Variable(addends.get(first))
    out.set(state.get(), first)
    with function.loop(1, last + 1) as count:
        index = last - count if node.attrs[0] else count
        state.set(factors.get(index) * state.get() + addends.get(index))
        out.set(state.get(), index)


def take(function: Function, target: Target, node: Node, table: Array, index: Array, out: Array) -> None:
    row = table.at(clamped(index.get(), table.shape[0]))
    arithmetic.copy(out.pointer, row.pointer, Tile.of(target, node.dtype).vector, out.shape[0])
