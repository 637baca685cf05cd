"""Emits one `Loop` for one row, with explicit vectors along its best axis."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import INSTRUCTIONS, across_lanes, first_lanes, identity, lanes_for
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.folded_sweeps import FoldedSweep
from anyorder._backends.cpu.llvm import Function, Operand, Register, Variable
from anyorder._backends.cpu.program import Loop, Space, View
from anyorder._backends.cpu.sweeps import Sweep
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import CACHE_LINE, Tile, round_up
from anyorder._ir.ops import DType, Node

# These were fitted to timings of narrow steps, both row by row and in bundles.
_FUNCTION_COST, _MASKED_STORE_COST, _COST_OF_A_LOOP = 12, 8, 16
_LEAST_TURNED = 512  # Elements. Fewer would not repay compiling a transposition.


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # One for each of the loop's views.


def _lanes_of(loop: Loop, nodes: Sequence[Node], target: Target) -> int:
    """The narrowest numbers of a loop fill a vector. LLVM gives wider ones two."""
    dtypes = {nodes[index].dtype for index in (*loop.loads, *loop.computes)} - {DType.BOOL} or {DType.BOOL}
    return max(Tile.of(target, dtype).lanes for dtype in dtypes)


def loop_cost(loop: Loop, nodes: Sequence[Node], target: Target) -> int:
    """A rough count of instructions."""
    lanes = _lanes_of(loop, nodes, target)
    *outer_axes, inner = axes = _ordered_axes(loop, lanes)
    functions = sum(nodes[index].op in FUNCTIONS for index in loop.computes)
    one_pass = _cost_of_pass(loop, inner, lanes) + _FUNCTION_COST * functions * -(-inner.size // lanes)
    if (tail := inner.size % lanes) & (tail - 1):
        one_pass += _MASKED_STORE_COST * len(loop.stores)
    passes = math.prod(axis.size for axis in outer_axes) // _folded(axes, lanes)
    return passes * (one_pass + 2) + len(loop.views) + _COST_OF_A_LOOP


def _cost_of_pass(loop: Loop, axis: _Axis, lanes: int) -> int:
    one_by_one = sum(stride > 1 for stride in axis.strides) * axis.size
    across = 6 * axis.strides[len(loop.loads) :].count(0)
    return -(-axis.size // lanes) * (len(loop.computes) + len(axis.strides)) + one_by_one + across


def _ordered_axes(loop: Loop, lanes: int) -> list[_Axis]:
    """The last is the one along which vectors lie."""
    views = loop.views
    axes: list[_Axis] = []
    for position, size in enumerate(loop.shape):
        if size > 1:
            axis = _Axis(size, tuple(view.strides[position] for view in views))
            if axes and axes[-1].strides == tuple(stride * size for stride in axis.strides):
                axis = axis._replace(size=axes.pop().size * size)
            axes.append(axis)
    if _folded(axes, lanes) > 1:
        return axes
    inner = min(
        reversed(axes),
        key=lambda axis: _cost_of_pass(loop, axis, lanes) / axis.size,
        default=_Axis(1, (1,) * len(views)),
    )
    outer = [axis for axis in axes if axis is not inner]
    if loop.is_sweep:
        return [*outer, inner]
    # With summed axes outermost, neighbouring passes do not wait for each other.
    return [*sorted(outer, key=lambda axis: 0 not in axis.strides[len(loop.loads) :]), inner]


def _folded(axes: list[_Axis], lanes: int) -> int:
    """How many lines of the last axis one vector can hold."""
    if len(axes) < 2 or (width := axes[-1].size) != lanes_for(width):
        return 1
    down, across = axes[-2:]
    is_plain = set(zip(down.strides, across.strides, strict=True)) <= {(width, 1), (0, 1), (1, 0), (0, 0)}
    return math.gcd(lanes // width, down.size) if is_plain and width < lanes else 1


def _crossing(
    loop: Loop, outer_axes: list[_Axis], inner: _Axis, lanes: int, target: Target
) -> tuple[_Axis | None, list[int]]:
    """An outer axis along which some views lie that the vectors cut across, and the positions of those."""
    first_store, views = len(loop.loads), loop.views
    strided = [
        n
        for n, view in enumerate(views)
        if inner.strides[n] > 1
        and view.buffer.dtype.is_float
        and Tile.of(target, view.buffer.dtype).lanes == lanes
        and (n < first_store or loop.stores[n - first_store].combine is None)
    ]
    offers = [
        (axis, turned)
        for axis in outer_axes
        if 2 * min(axis.size, inner.size) >= lanes > 2 and math.prod(loop.shape) >= _LEAST_TURNED
        if (turned := [n for n in strided if axis.strides[n] == 1])
    ]
    if not offers or 0 in inner.strides[first_store:]:
        return None, []
    return max(offers, key=lambda offer: len(offer[1]))


def _transpose(target: Array, source: Array, lanes: int) -> None:
    """Of at most `lanes` lines of at most `lanes` numbers."""
    height, width = source.shape
    lines = [source.at(line).read(0, width).widened(lanes) for line in range(height)]
    columns = arithmetic.transposed(lines + [lines[0].like(0)] * (lanes - height))
    for line in range(width):
        target.at(line).write(0, height, columns[line])


class LoopEmitter:
    def __init__(self, function: Function, target: Target, nodes: Sequence[Node], loop: Loop) -> None:
        self.function, self.target, self.nodes, self.loop = function, target, nodes, loop
        self.lanes = _lanes_of(loop, nodes, target)

    def emit(self, address: Callable[[View], Register]) -> None:
        views = self.loop.views
        for store in self.loop.stores:
            if store.combine is not None and store.reset:
                buffer = store.target.buffer
                vector = Tile.of(self.target, buffer.dtype).vector
                size = round_up(buffer.size, min(vector.lanes, lanes_for(buffer.size)))  # Into its padding.
                arithmetic.fill(address(store.target), vector, size, identity(store.combine, vector))
        pointers = list(map(address, views))
        *outer_axes, inner = axes = _ordered_axes(self.loop, self.lanes)
        folded = _folded(axes, self.lanes)
        rows, turned = None, list[int]()  # The outer axis that is worked together with the inner one.
        if not self.loop.prefetches:
            rows, turned = _crossing(self.loop, outer_axes, inner, self.lanes, self.target)
        if (self.loop.is_sweep or folded > 1) and not turned:
            rows = outer_axes[-1] if outer_axes else _Axis(1, (1,) * len(views))
        with contextlib.ExitStack() as nest:
            for axis in outer_axes:
                if axis is not rows:
                    index = nest.enter_context(self.function.loop(0, axis.size))
                    pointers = self._moved(pointers, axis, index)
            if rows is None:
                moving = {n for axis in outer_axes for n, stride in enumerate(axis.strides) if stride}
                self._innermost(inner, pointers, moving)
            elif turned:
                self._in_squares(rows, inner, pointers, turned)
            else:
                planes = [
                    Array(pointer, view._replace(shape=(rows.size, inner.size), strides=tuple(strides)))
                    for pointer, view, *strides in zip(
                        pointers, views, rows.strides, inner.strides, strict=True
                    )
                ]
                setting = self.function, self.target, self.nodes, self.loop
                if folded > 1:
                    is_slow = any(self.nodes[index].op in FUNCTIONS for index in self.loop.computes)
                    is_doubled = is_slow and self.target.registers > 16 and rows.size % (2 * folded) == 0
                    FoldedSweep(*setting, folded << is_doubled, planes).emit(self.lanes)
                else:
                    Sweep(*setting, self.lanes, planes).emit()

    def _in_squares(self, cross: _Axis, inner: _Axis, pointers: list[Register], turned: list[int]) -> None:
        function, views, lanes = self.function, self.loop.views, self.lanes
        squares = {n: function.stack(views[n].buffer.scalar.times(lanes), lanes) for n in turned}
        for top, height in function.runs(cross.size, lanes):
            for left, width in function.runs(inner.size, lanes):
                corner = self._moved(self._moved(pointers, cross, top), inner, left)
                self._square(cross._replace(size=height), inner._replace(size=width), corner, squares)

    def _moved(self, pointers: list[Register], axis: _Axis, index: Register) -> list[Register]:
        steps = [stride * view.itemsize for view, stride in zip(self.loop.views, axis.strides, strict=True)]
        return [
            pointer + index * step if step else pointer for pointer, step in zip(pointers, steps, strict=True)
        ]

    def _square(
        self, cross: _Axis, inner: _Axis, corner: list[Register], squares: dict[int, Register]
    ) -> None:
        """Views that lie along the other axis pass through squares on the stack, turned in registers."""
        views, lanes, first_store = self.loop.views, self.lanes, len(self.loop.loads)

        def turn(n: int, inwards: bool) -> None:
            apart = Array(
                corner[n], views[n]._replace(shape=(inner.size, cross.size), strides=(inner.strides[n], 1))
            )
            own = Array(squares[n], views[n]._replace(shape=(cross.size, inner.size), strides=(lanes, 1)))
            _transpose(*((own, apart) if inwards else (apart, own)), lanes)

        def strides(axis: _Axis, in_square: int) -> _Axis:
            return axis._replace(
                strides=tuple(in_square if n in squares else s for n, s in enumerate(axis.strides))
            )

        for n in filter(first_store.__gt__, squares):
            turn(n, inwards=True)
        with self.function.loop(0, cross.size) as row:
            pointers = self._moved(
                [squares.get(*pair) for pair in enumerate(corner)], strides(cross, lanes), row
            )
            self._vector(strides(inner, 1), pointers, 0, inner.size, set(range(len(views))))
        for n in filter(first_store.__le__, squares):
            turn(n, inwards=False)

    def _innermost(self, axis: _Axis, pointers: list[Register], moving: set[int]) -> None:
        """`moving` has the positions of the views that differ from one pass to the next."""
        loop, lanes, first_store = self.loop, self.lanes, len(self.loop.loads)
        tail = axis.size % lanes
        whole = axis.size - tail
        # Stores that combine along this axis collect in a register.
        collecting = {
            number: store.combine
            for number, store in enumerate(loop.stores)
            if store.combine is not None and axis.strides[first_store + number] == 0
        }
        scalars = [store.target.buffer.scalar for store in loop.stores]
        partials: dict[int, list[Register]] = {number: [] for number in collecting}
        if whole:
            running = {
                n: Variable(self.function.const(identity(op, scalars[n]), scalars[n].times(lanes)))
                for n, op in collecting.items()
            }
            with self.function.loop(0, whole, lanes) as start:
                for number, value in self._vector(axis, pointers, start, lanes, moving).items():
                    running[number].set(INSTRUCTIONS[collecting[number]](running[number].get(), value))
            for number, variable in running.items():
                partials[number].append(variable.get())
        if tail:
            for number, value in self._vector(axis, pointers, whole, tail, moving).items():
                if tail < value.type.lanes:
                    mask = first_lanes(self.function, tail, value.type.lanes)
                    value = mask.select(value, identity(collecting[number], value.type))
                partials[number].append(value)
        for number, combine in collecting.items():
            pointer = pointers[first_store + number]
            total = pointer.load(scalars[number])
            for partial in partials[number]:
                total = INSTRUCTIONS[combine](total, across_lanes(partial, combine))
            pointer.store(total)

    def _vector(
        self, axis: _Axis, pointers: list[Register], start: Operand, count: int, moving: set[int]
    ) -> dict[int, Register]:
        """The body for `count` elements. Returns the values of the stores that collect, by their number."""
        loop, lanes = self.loop, lanes_for(count)
        lines = (
            Array(pointer, view._replace(shape=(axis.size,), strides=(stride,)))
            for view, pointer, stride in zip(loop.views, pointers, axis.strides, strict=True)
        )
        values = {
            index: arithmetic.from_memory(line.read(start, count))
            for index, line in zip(loop.loads, lines, strict=False)
        }
        arithmetic.compute(self.function, self.target, lanes, self.nodes, loop.computes, values)
        collected = {}
        for number, (store, line) in enumerate(zip(loop.stores, lines, strict=True)):
            value = arithmetic.to_memory(values[store.node])
            if line.view.strides == (0,):
                collected[number] = value
                continue
            if store.combine is not None:
                value = INSTRUCTIONS[store.combine](line.read(start, count), value)
            may_spill = len(loop.loads) + number not in moving and _ends_in_padding(line.view, lanes - count)
            line.write(start, lanes if may_spill else count, value)
        return collected


def _ends_in_padding(line: View, spill: int) -> bool:
    """An unmasked store is quicker to read back, and is safe if what spills over belongs to nothing."""
    buffer = line.buffer
    fits = buffer.bytes + spill * line.itemsize <= round_up(buffer.bytes, CACHE_LINE)
    is_last = line.strides == (1,) and line.offset + line.shape[0] == buffer.size
    return buffer.space is not Space.TENSOR and is_last and fits
