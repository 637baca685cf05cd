"""Emits a `Loop` over a large matrix, a strip of columns at a time, with its sums in registers."""

import functools
from collections.abc import Callable, Sequence

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arithmetic import INSTRUCTIONS, across_lanes, first_lanes, identity, lanes_for
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.llvm import Function, Register, Variable
from anyorder._backends.cpu.program import Loop, Store
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import CACHE_LINE
from anyorder._ir.ops import Node, Op

_MOST_VECTORS = 8
_MOST_UNROLLED_OPS = 200
_OPS_OF_A_FUNCTION = 24
_SPARE_REGISTERS = 8

_Piece = tuple[Register, int]  # The first column of a vector, and how many it holds.


class Sweep:
    """`planes` has a matrix for each of the loop's views. A store with a stride of zero is a reduction."""

    def __init__(
        self,
        function: Function,
        target: Target,
        nodes: Sequence[Node],
        loop: Loop,
        lanes: int,
        planes: list[Array],
    ) -> None:
        self.function, self.target, self.nodes, self.loop = function, target, nodes, loop
        self._combined = functools.partial(combined, nodes, loop)
        self.height, self.width = planes[0].shape
        self.lanes = min(lanes, lanes_for(self.width))
        self.loads = dict(zip(loop.loads, planes, strict=False))
        self.stores = dict(enumerate(planes[len(loop.loads) :][: len(loop.stores)]))
        self.ahead = planes[len(loop.loads) + len(loop.stores) :]
        steps = {number: plane.view.strides for number, plane in self.stores.items()}
        self.of_columns = [number for number, (down, across) in steps.items() if across and not down]
        self.of_rows = [number for number, (down, across) in steps.items() if down and not across]
        self.of_all = [number for number, (down, across) in steps.items() if not down and not across]

    def emit(self) -> None:
        ops = sum(_OPS_OF_A_FUNCTION if self.nodes[i].op in FUNCTIONS else 1 for i in self.loop.computes)
        most = min(
            _MOST_VECTORS,
            _MOST_UNROLLED_OPS // (ops + len(self.loop.views)),
            self.target.registers // 2 // max(1, len(self.of_columns)),
        )
        vectors = -(-self.width // self.lanes)
        vectors = -(-vectors // -(-vectors // max(most, 1)))  # Strips of about one width.
        for left, columns in self.function.runs(self.width, vectors * self.lanes):
            self._strip([(left + at, min(self.lanes, columns - at)) for at in range(0, columns, self.lanes)])

    def _strip(self, pieces: list[_Piece]) -> None:
        function, lanes, stores = self.function, self.lanes, self.loop.stores
        columns = {n: [Variable(self._nothing(stores[n])) for _ in pieces] for n in self.of_columns}
        totals = {n: Variable(self._nothing(stores[n])) for n in self.of_all}
        # The lanes of each row's sum are added for many rows at once, which takes far fewer shuffles.
        waiting = {n: function.stack(self._nothing(stores[n]).type, lanes) for n in self.of_rows}
        fixed = self._kept_in_registers(pieces)
        block = lanes if waiting else self.height
        with function.loop(0, self.height, block) as top:
            is_even = self.height % block == 0
            with function.loop(0, block if is_even else (self.height - top).at_most(block)) as row:
                for number, value in self._row(top + row, pieces, fixed, columns).items():
                    if number in waiting:
                        (waiting[number] + row * (lanes * value.type.itemsize)).store(value)
                    else:
                        totals[number].set(_combine(stores[number])(totals[number].get(), value))
            if is_even:
                self._finish_rows(waiting, top, block)
            else:
                with function.when(top + block <= self.height):
                    self._finish_rows(waiting, top, block)
                with function.when(top + block > self.height):
                    self._finish_rows(waiting, top, self.height % block)
        for number, sums in columns.items():
            for piece, total in zip(pieces, sums, strict=True):
                self._add(stores[number], self.stores[number].at(0), piece, total.get())
        for number, total in totals.items():
            plane, store = self.stores[number], stores[number]
            plane.set(_combine(store)(plane.get(), across_lanes(total.get(), store.combine or Op.ADD)))

    def _kept_in_registers(self, pieces: list[_Piece]) -> list[dict[int, Register]]:
        """For each piece, values that are the same in every row."""
        room = (self.target.registers - _SPARE_REGISTERS) // len(pieces) - len(self.of_columns)
        same = {index: plane for index, plane in self.loads.items() if not plane.view.strides[0]}
        scalars = {
            index: self._load(plane.at(0), pieces[0]) for index, plane in same.items() if _is_flat(plane)
        }
        lines = [index for index in same if index not in scalars][: max(room, 0)]
        return [
            scalars | {index: self._load(same[index].at(0), piece) for index in lines} for piece in pieces
        ]

    def _row(
        self,
        row: Register,
        pieces: list[_Piece],
        fixed: list[dict[int, Register]],
        columns: dict[int, list[Variable]],
    ) -> dict[int, Register]:
        """Returns a vector for each store that reduces along the row."""
        lines = {index: plane.at(row) for index, plane in self.loads.items() if index not in fixed[0]}
        scalars = {index: self._load(line, pieces[0]) for index, line in lines.items() if _is_flat(line)}
        along: dict[int, Register] = {}
        for at, piece in enumerate(pieces):
            for plane in self.ahead:
                if at * self.lanes * plane.view.itemsize % CACHE_LINE == 0:
                    arithmetic.prefetch(plane.at(row, piece[0]).pointer, locality=2)
            values = scalars | fixed[at]
            values |= {index: self._load(line, piece) for index, line in lines.items() if index not in values}
            arithmetic.compute(self.function, self.target, self.lanes, self.nodes, self.loop.computes, values)
            for number, store in enumerate(self.loop.stores):
                value, line = arithmetic.to_memory(values[store.node]), self.stores[number].at(row)
                if number in columns:
                    columns[number][at].set(self._combined(store, columns[number][at].get(), values))
                elif not _is_flat(line):
                    total = self._combined(store, self._read(line, piece), values) if store.combine else value
                    line.write(*piece, total)
                elif piece[1] < self.lanes:
                    value = first_lanes(self.function, piece[1], self.lanes).select(
                        value, self._nothing(store)
                    )
                    along[number] = _combine(store)(along[number], value) if at else value
                else:
                    along[number] = self._combined(store, along[number], values) if at else value
        return along

    def _finish_rows(self, waiting: dict[int, Register], top: Register, count: int) -> None:
        for number, slots in waiting.items():
            store = self.loop.stores[number]
            type = self._nothing(store).type
            vectors = [(slots + row * type.lanes * type.itemsize).load(type) for row in range(count)]
            totals = arithmetic.across_each(vectors, store.combine or Op.ADD).widened(self.lanes)
            self._add(store, self.stores[number].mT.at(0), (top, count), totals)

    def _add(self, store: Store, line: Array, piece: _Piece, value: Register) -> None:
        line.write(*piece, _combine(store)(self._read(line, piece), value))

    def _read(self, line: Array, piece: _Piece) -> Register:
        return line.read(0, self.lanes) if _is_flat(line) else line.read(*piece).widened(self.lanes)

    def _load(self, line: Array, piece: _Piece) -> Register:
        return arithmetic.from_memory(self._read(line, piece))

    def _nothing(self, store: Store) -> Register:
        type = store.target.buffer.scalar.times(self.lanes)
        return self.function.const(identity(store.combine or Op.ADD, type), type)


def combined(
    nodes: Sequence[Node], loop: Loop, store: Store, total: Register, values: dict[int, Register]
) -> Register:
    """A sum of products is a matrix product, and so may round once for each term."""
    node = nodes[store.node]
    if store.combine is Op.ADD and node.op is Op.MUL and node.dtype.is_float and store.node not in loop.loads:
        return values[node.args[0]].multiply_add(values[node.args[1]], total)
    return _combine(store)(total, arithmetic.to_memory(values[store.node]))


def _is_flat(array: Array) -> bool:
    return not array.view.strides[-1]


def _combine(store: Store) -> Callable[..., Register]:
    return INSTRUCTIONS[store.combine or Op.ADD]
