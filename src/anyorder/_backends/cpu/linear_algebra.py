"""Emits solves, Cholesky factors and determinants of one small matrix, by operations on whole rows.

Each argument is first copied to scratch memory whose rows are padded to whole vectors. An operation on a row
may also change what lies left of the diagonal, which nothing reads afterwards.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from anyorder._backends.cpu.arithmetic import lanes_for
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.elementary.logarithm import log
from anyorder._backends.cpu.llvm import Function, Operand, Register, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile, round_up
from anyorder._ir.ops import Form, Node, Op, Shape


def working_shape(shape: Shape, tile: Tile) -> Shape:
    return shape[-2], round_up(shape[-1], min(tile.lanes, lanes_for(shape[-1])))


class _Rows:
    """A working copy of a matrix."""

    def __init__(self, source: Array, scratch: Array, target: Target) -> None:
        self.function, self.array = source.pointer.function, scratch
        self.size, self.pitch = scratch.shape
        self.lanes = min(Tile.of(target, source.view.buffer.dtype).lanes, self.pitch)
        with self.function.loop(0, self.size) as row:
            for start, count in self.function.runs(source.shape[1], self.lanes):
                scratch.set(source.at(row).read_with_zeros(start, count).widened(self.lanes), row, start)

    @contextlib.contextmanager
    def _vectors(self, column: Operand) -> Iterator[Register]:
        """From the one that holds this column."""
        first = column // self.lanes * self.lanes if self.pitch > self.lanes else 0
        with self.function.loop(first, self.pitch, self.lanes) as start:
            yield start

    def _read(self, row: Register, start: Register) -> Register:
        return self.array.at(row).read(start, self.lanes)

    def swap(self, row: Register, other: Register) -> None:
        with self._vectors(0) as start:
            first, second = self._read(row, start), self._read(other, start)
            self.array.set(second, row, start)
            self.array.set(first, other, start)

    def subtract(self, row: Register, factor: Register, other: Register, column: Operand = 0) -> None:
        with self._vectors(column) as start:
            rest = (-factor).splat(self.lanes).multiply_add(self._read(other, start), self._read(row, start))
            self.array.set(rest, row, start)

    def divide(self, row: Register, divisor: Register, column: Operand = 0) -> None:
        with self._vectors(column) as start:
            self.array.set(self._read(row, start) / divisor.splat(self.lanes), row, start)


def _eliminate(function: Function, square: _Rows, others: Sequence[_Rows] = ()) -> Register:
    """Makes it upper triangular with partial pivoting. Returns the sign of the permutation."""
    a, size = square.array, square.size
    sign = Variable(function.const(1, a.view.buffer.scalar))
    with function.loop(0, size - 1) as k:
        best, largest = Variable(k), Variable(a.get(k, k).intrinsic("fabs"))
        with function.loop(k + 1, size) as row:
            candidate = a.get(row, k).intrinsic("fabs")
            is_better = (candidate > largest.get()) | candidate.differs(candidate)
            best.set(is_better.select(row, best.get()))
            largest.set(is_better.select(candidate, largest.get()))
        for rows in (square, *others):
            rows.swap(k, best.get())
        sign.set(best.get().equals(k).select(sign.get(), -sign.get()))
        pivot = a.get(k, k)
        with function.when(pivot.differs(0)), function.loop(k + 1, size) as row:
            factor = a.get(row, k) / pivot
            square.subtract(row, factor, k, column=k)
            for rows in others:
                rows.subtract(row, factor, k)
    return sign.get()


def solve(
    function: Function, target: Target, node: Node, a: Array, b: Array, out: Array, *scratch: Array
) -> None:
    (form,), x = node.attrs, _Rows(b, scratch[1], target)
    if form == Form.GENERAL:
        _eliminate(function, _Rows(a, scratch[0], target), [x])
        a = scratch[0]
    with function.loop(0, x.size) as count:
        k = count if form == Form.LOWER else x.size - 1 - count
        x.divide(k, a.get(k, k))
        with function.loop(*((k + 1, x.size) if form == Form.LOWER else (0, k))) as row:
            x.subtract(row, a.get(row, k), k)
        for start, length in function.runs(out.shape[1], x.lanes):
            out.at(k).write(start, length, x.array.at(k).read(start, length))


def cholesky(function: Function, target: Target, node: Node, a: Array, out: Array, scratch: Array) -> None:
    """Works on the transpose, so that the factor's columns are rows."""
    rows = _Rows(a.mT, scratch, target)
    has_failed = Variable(function.const(0).differs(0))
    with function.loop(0, rows.size) as k:
        pivot = scratch.get(k, k)
        has_failed.set(has_failed.get() | ~(pivot > 0))
        root = pivot.intrinsic("sqrt")
        rows.divide(k, root, column=k)
        with function.loop(k + 1, rows.size) as row:
            rows.subtract(row, scratch.get(k, row), k, column=row)
        scratch.set(root, k, k)
    with function.loop(0, rows.size) as row, function.loop(0, rows.size) as column:
        value = (column <= row).select(scratch.get(column, row), 0)
        out.set(has_failed.get().select(value.like(math.nan), value), row, column)


def determinant(function: Function, target: Target, node: Node, a: Array, out: Array, scratch: Array) -> None:
    """LOGDET or DETSIGN."""
    sign = _eliminate(function, _Rows(a, scratch, target))
    result = Variable(sign if node.op is Op.DETSIGN else sign.like(0))
    with function.loop(0, a.shape[0]) as k:
        pivot = scratch.get(k, k)
        if node.op is Op.DETSIGN:  # A pivot that is zero or NaN passes itself on.
            result.set(
                result.get() * (pivot > 0).select(pivot.like(1), (pivot < 0).select(pivot.like(-1), pivot))
            )
        else:
            result.set(result.get() + log(target, pivot.intrinsic("fabs")))
    out.set(result.get() + 0.0)  # Never a negative zero.
