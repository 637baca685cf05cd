"""Emits one `Loop` for one row, with explicit vectors along its best axis."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import IDENTITY, INSTRUCTIONS, across_lanes, first_lanes, lanes_for
from anyorder._backends.cpu.llvm import Function, Operand, Register, Variable
from anyorder._backends.cpu.program import Buffer, Loop, Space, Store, View, round_up
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # One for each of the loop's views.


class LoopEmitter:
    def __init__(
        self,
        function: Function,
        target: Target,
        tile: Tile,
        nodes: Sequence[Node],
        address: Callable[[Buffer], Register],
    ) -> None:
        self.function, self.target, self.tile, self.nodes, self.address = (
            function,
            target,
            tile,
            nodes,
            address,
        )

    def emit(self, loop: Loop) -> None:
        views, itemsize = loop.views, self.tile.itemsize
        for store in loop.stores:
            if store.combine is not None and store.reset:
                buffer = store.target.buffer
                arithmetic.fill(self.address(buffer), self.tile.vector, buffer.size, IDENTITY[store.combine])
        pointers = [self.address(view.buffer) + view.offset * itemsize for view in views]
        *outer_axes, inner = self._order_axes(loop)
        with contextlib.ExitStack() as nest:
            for axis in outer_axes:
                index = nest.enter_context(self.function.loop(0, axis.size))
                pointers = [
                    pointer + index * (stride * itemsize) if stride else pointer
                    for pointer, stride in zip(pointers, axis.strides, strict=True)
                ]
            self._innermost(loop, inner, pointers, is_whole_loop=not outer_axes)

    def _order_axes(self, loop: Loop) -> list[_Axis]:
        views = loop.views
        axes: list[_Axis] = []
        for position, size in enumerate(loop.shape):
            if size > 1:
                axis = _Axis(size, tuple(view.strides[position] for view in views))
                if axes and axes[-1].strides == tuple(stride * size for stride in axis.strides):
                    axis = axis._replace(size=axes.pop().size * size)
                axes.append(axis)

        def cost_per_element(axis: _Axis) -> float:
            vectors = -(-axis.size // self.tile.lanes)
            one_by_one = sum(stride > 1 for stride in axis.strides) * axis.size
            across = 6 * axis.strides[len(loop.loads) :].count(0)
            return (vectors * (len(loop.computes) + len(views)) + one_by_one + across) / axis.size

        inner = min(reversed(axes), key=cost_per_element, default=_Axis(1, (1,) * len(views)))
        outer = [axis for axis in axes if axis is not inner]
        # With summed axes outermost, neighbouring passes do not wait for each other.
        return [*sorted(outer, key=lambda axis: 0 not in axis.strides[len(loop.loads) :]), inner]

    def _innermost(self, loop: Loop, axis: _Axis, pointers: list[Register], is_whole_loop: bool) -> None:
        tile, first_store = self.tile, len(loop.loads)
        tail = axis.size % tile.lanes
        whole = axis.size - tail
        # Stores that combine along this axis collect in a register.
        collecting = {
            number: store.combine
            for number, store in enumerate(loop.stores)
            if store.combine is not None and axis.strides[first_store + number] == 0
        }
        partials: dict[int, list[Register]] = {number: [] for number in collecting}
        if whole:
            running = {
                n: Variable(self.function.const(IDENTITY[op], tile.vector)) for n, op in collecting.items()
            }
            with self.function.loop(0, whole, tile.lanes) as start:
                for number, value in self._vector(loop, axis, pointers, start, tile.lanes, False).items():
                    running[number].set(INSTRUCTIONS[collecting[number]](running[number].get(), value))
            for number, variable in running.items():
                partials[number].append(variable.get())
        if tail:
            for number, value in self._vector(loop, axis, pointers, whole, tail, is_whole_loop).items():
                if tail < value.type.lanes:
                    mask = first_lanes(self.function, tail, value.type.lanes)
                    value = mask.select(value, IDENTITY[collecting[number]])
                partials[number].append(value)
        for number, combine in collecting.items():
            pointer = pointers[first_store + number]
            total = pointer.load(tile.scalar)
            for partial in partials[number]:
                total = INSTRUCTIONS[combine](total, across_lanes(partial, combine))
            pointer.store(total)

    def _vector(
        self, loop: Loop, axis: _Axis, pointers: list[Register], start: Operand, count: int, is_last: bool
    ) -> dict[int, Register]:
        """The body for `count` elements. Returns the values of the stores that collect, by their number."""
        type, itemsize = self.tile.scalar.times(lanes_for(count)), self.tile.itemsize
        places = iter(zip(pointers, axis.strides, strict=True))

        def read(view: View, pointer: Register, stride: int) -> Register:
            # The workspace ends in a spare vector, so reading past a value there is safe, and needs no mask.
            padded = stride == 1 and view.buffer.space is not Space.TENSOR
            return arithmetic.load(pointer, type, type.lanes if padded else count, stride * itemsize)

        def write(store: Store, pointer: Register, stride: int, value: Register) -> None:
            if store.combine is not None:
                value = INSTRUCTIONS[store.combine](read(store.target, pointer, stride), value)
            padded = (
                is_last and stride == 1 and self._ends_in_padding(store.target, axis.size, type.lanes - count)
            )
            arithmetic.store(pointer, value, type.lanes if padded else count, stride * itemsize)

        values = {}
        for (index, view), (pointer, stride) in zip(loop.loads.items(), places, strict=False):
            values[index] = read(view, pointer + start * (stride * itemsize), stride)
        arithmetic.compute(self.function, self.target, type, self.nodes, loop.computes, values)
        collected = {}
        for number, (store, (pointer, stride)) in enumerate(zip(loop.stores, places, strict=True)):
            if stride == 0:
                collected[number] = values[store.node]
            else:
                write(store, pointer + start * (stride * itemsize), stride, values[store.node])
        return collected

    def _ends_in_padding(self, view: View, size: int, spill: int) -> bool:
        """An unmasked store is quicker to read back, and is safe if what spills over belongs to nothing."""
        buffer = view.buffer
        fits = buffer.size + spill <= round_up(buffer.size, self.tile.lanes)
        return buffer.space is not Space.TENSOR and view.offset + size == buffer.size and fits
