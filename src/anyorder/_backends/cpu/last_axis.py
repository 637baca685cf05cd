"""Emits the ops that work along the last axis, for one line of their result."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import clamped
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import INT, Function, Operand, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node

_LEAST_VECTORS = 4  # In a line that is worth searching for runs.


def gather(function: Function, target: Target, node: Node, x: Array, indices: Array, out: Array) -> None:
    (size,), lanes = x.shape, Tile.of(target, node.dtype).lanes

    def one_by_one(start: Operand, stop: Operand) -> None:
        with function.loop(start, stop) as index:
            out.set(x.get(clamped(indices.get(index), size)), index)

    whole = 0 if min(size, out.shape[0]) < _LEAST_VECTORS * lanes else out.shape[0] // lanes * lanes
    if whole:
        # A flip, and a sort in descending order, read a line backwards. Such a run is one load.
        with function.loop(0, whole, lanes) as start:
            lowest = indices.get(start + (lanes - 1)).at_least(0).at_most(size - lanes)
            backwards = range(lanes)[::-1]
            expected = lowest.splat(lanes) + function.literal(backwards, INT)
            is_other = indices.read(start, lanes).differs(expected).any()
            with function.when(~is_other):
                run = x.read(lowest, lanes)
                out.write(start, lanes, run.shuffle(run, backwards))
            with function.when(is_other):
                one_by_one(start, start + lanes)
    if whole < out.shape[0]:
        one_by_one(whole, out.shape[0])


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
