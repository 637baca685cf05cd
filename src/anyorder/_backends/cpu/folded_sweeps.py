"""Emits a `Loop` over a tall, narrow matrix, with several of its rows in one vector.

That vector may span two registers, whose instructions then alternate, and hide each other's latency.
"""

from collections.abc import Sequence

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import INSTRUCTIONS, identity
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import Function, Register, Variable
from anyorder._backends.cpu.program import Loop, Store
from anyorder._backends.cpu.sweeps import combined
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import CACHE_LINE
from anyorder._ir.ops import Node, Op


class FoldedSweep:
    """`planes` has a matrix for each of the loop's views. A store with a stride of zero is a reduction."""

    def __init__(
        self,
        function: Function,
        target: Target,
        nodes: Sequence[Node],
        loop: Loop,
        rows: int,
        planes: list[Array],
    ) -> None:
        self.function, self.target, self.nodes, self.loop = function, target, nodes, loop
        (self.height, self.width), self.rows = planes[0].shape, rows
        self.lanes = rows * self.width
        self.loads = dict(zip(loop.loads, planes, strict=False))
        self.stores = list(zip(loop.stores, planes[len(loop.loads) :], strict=False))
        self.ahead = planes[len(loop.loads) + len(loop.stores) :]

    def emit(self, block: int) -> None:
        """The sums of `block` rows are finished together, which takes far fewer shuffles."""
        function, stores = self.function, self.stores
        fixed = {i: self._load(plane, 0) for i, plane in self.loads.items() if not plane.view.strides[0]}
        down = {
            n: Variable(self._nothing(s)) for n, (s, plane) in enumerate(stores) if not plane.view.strides[0]
        }
        waiting = {
            n: function.stack(self._nothing(store).type, block // self.rows)
            for n, (store, plane) in enumerate(stores)
            if plane.view.strides == (1, 0)
        }
        for top, count in function.runs(self.height, block):
            with function.loop(0, count, self.rows) as row:
                values = self._compute(top + row, fixed)
                for number, (store, plane) in enumerate(stores):
                    value = arithmetic.to_memory(values[store.node])
                    if number in down:
                        down[number].set(combined(self.nodes, self.loop, store, down[number].get(), values))
                    elif number in waiting:
                        (waiting[number] + row * (self.width * value.type.itemsize)).store(value)
                    else:
                        place = plane.at(top + row).pointer
                        if store.combine:
                            value = combined(self.nodes, self.loop, store, place.load(value.type), values)
                        place.store(value)
            for number, slots in waiting.items():
                self._finish_rows(*stores[number], slots, top, count, block)
        for number, total in down.items():
            self._finish_columns(*stores[number], total.get())

    def _compute(self, row: Register, fixed: dict[int, Register]) -> dict[int, Register]:
        for plane in self.ahead:
            for offset in range(0, self.lanes * plane.view.itemsize, CACHE_LINE):
                arithmetic.prefetch(plane.at(row).pointer + offset, locality=2)
        values = fixed | {i: self._load(plane, row) for i, plane in self.loads.items() if i not in fixed}
        arithmetic.compute(self.function, self.target, self.lanes, self.nodes, self.loop.computes, values)
        return values

    def _load(self, plane: Array, row: Register | int) -> Register:
        down, across = plane.view.strides
        numbers = [r * down + c * across for r in range(self.rows) for c in range(self.width)]
        value = plane.at(row).pointer.load(plane.view.buffer.scalar.times(numbers[-1] + 1))
        return arithmetic.from_memory(
            value.splat(self.lanes) if numbers[-1] == 0 else value.shuffle(value, numbers)
        )

    def _finish_rows(
        self, store: Store, plane: Array, slots: Register, top: Register, count: int, lanes: int
    ) -> None:
        """Each round combines neighbours, and makes one vector of two."""
        combine, type = INSTRUCTIONS[store.combine or Op.ADD], plane.view.buffer.scalar.times(lanes)
        filled = -(-count * self.width // lanes)
        vectors = [(slots + n * lanes * type.itemsize).load(type) for n in range(filled)]
        vectors += [vectors[0]] * (self.width - filled)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [combine(*[x.shuffle(y, range(at, 2 * lanes, 2)) for at in (0, 1)]) for x, y in pairs]
        line = plane.mT.at(0)
        line.write(top, count, combine(line.read(top, count).widened(lanes), vectors[0]))

    def _finish_columns(self, store: Store, plane: Array, total: Register) -> None:
        combine, width = INSTRUCTIONS[store.combine or Op.ADD], self.width if plane.view.strides[1] else 1
        while (half := total.type.lanes // 2) >= width:
            total = combine(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        plane.pointer.store(combine(plane.pointer.load(total.type), total))

    def _nothing(self, store: Store) -> Register:
        type = store.target.buffer.scalar.times(self.lanes)
        return self.function.const(identity(store.combine or Op.ADD, type), type)
