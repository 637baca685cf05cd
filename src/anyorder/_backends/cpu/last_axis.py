"""Emits the ops that work along the last axis, for one line of their result."""

from collections.abc import Callable

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import clamped
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import INT, Function, Operand, Register, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node

Emit = Callable[[Register, Register], None]

_RUN = 8  # Indices that are checked at once.
_LEAST_RUNS = 8  # A shorter line does not repay the longer code.


def gather(function: Function, target: Target, node: Node, x: Array, indices: Array, out: Array) -> None:
    def in_run(start: Register, places: Register) -> None:
        """A flip, and a sort in descending order, read a line backwards. Such a run is one load."""
        lowest, backwards = indices.get(start + (_RUN - 1)), range(_RUN)[::-1]
        is_other = places.differs(lowest.splat(_RUN) + function.literal(backwards, INT)).any()
        with function.when(~is_other):
            run = x.read(lowest, _RUN)
            out.write(start, _RUN, run.shuffle(run, backwards))
        with function.when(is_other):
            _unrolled(indices, start, move)

    def move(position: Register, place: Register) -> None:
        out.set(x.get(place), position)

    _for_each_index(function, indices, x.shape[0], move, in_run)


def scatter(function: Function, target: Target, node: Node, x: Array, indices: Array, out: Array) -> None:
    arithmetic.fill(out.pointer, Tile.of(target, node.dtype).vector, out.shape[0], 0)
    _for_each_index(
        function, indices, out.shape[0], lambda at, place: out.set(out.get(place) + x.get(at), place)
    )


def overwrite(
    function: Function, target: Target, node: Node, x: Array, indices: Array, values: Array, out: Array
) -> None:
    arithmetic.copy(out.pointer, x.pointer, Tile.of(target, node.dtype).vector, out.shape[0])
    _for_each_index(function, indices, out.shape[0], lambda at, place: out.set(values.get(at), place))


def _for_each_index(
    function: Function, indices: Array, size: int, move: Emit, in_run: Emit | None = None
) -> None:
    """Calls `move(position, index)` in order. `in_run(start, indices)` may take a run that is in range."""

    def clamping(start: Operand, stop: Operand) -> None:
        with function.loop(start, stop) as position:
            move(position, clamped(indices.get(position), size))

    (count,) = indices.shape
    whole = 0 if count < _LEAST_RUNS * _RUN else count - count % _RUN
    if whole:
        with function.loop(0, whole, _RUN) as start:
            places = indices.read(start, _RUN)
            strays = places.compare("uge", size).any()
            with function.when(~strays):
                if in_run is None:
                    _unrolled(indices, start, move)
                else:
                    in_run(start, places)
            with function.when(strays):
                clamping(start, start + _RUN)
    if whole < count:
        clamping(whole, count)


def _unrolled(indices: Array, start: Register, move: Emit) -> None:
    for offset in range(_RUN):
        move(start + offset, indices.get(start + offset))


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
