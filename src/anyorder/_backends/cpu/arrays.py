"""A view together with its address in generated code, which routines index as they would an array."""

from __future__ import annotations

from typing import NamedTuple

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.program import Space, View


class Array(NamedTuple):
    pointer: Register  # To the first element.
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def mT(self) -> Array:
        return Array(self.pointer, self.view.transpose((1, 0)))

    def at(self, *indices: Operand) -> Array:
        """Indexes the first axes."""
        pointer, view, rank = self.pointer, self.view, len(indices)
        for index, stride in zip(indices, view.strides, strict=False):
            pointer += index * (stride * view.itemsize)
        return Array(pointer, view._replace(shape=view.shape[rank:], strides=view.strides[rank:]))

    def get(self, *indices: Operand) -> Register:
        return self.at(*indices).pointer.load(self.view.buffer.scalar)

    def set(self, value: Register, *indices: Operand) -> None:
        self.at(*indices).pointer.store(value)

    def read(self, start: Operand, count: int) -> Register:
        """Elements of a line, in the first lanes. The other lanes may hold anything."""
        view, (stride,) = self.view, self.view.strides
        type = view.buffer.scalar.times(arithmetic.lanes_for(count))
        # The workspace ends in a spare vector, so reading past a value there is safe, and needs no mask.
        padded = stride == 1 and view.buffer.space is not Space.TENSOR
        return arithmetic.load(
            self.at(start).pointer, type, type.lanes if padded else count, stride * view.itemsize
        )

    def read_with_zeros(self, start: Operand, count: int) -> Register:
        value = self.read(start, count)
        if count == value.type.lanes:
            return value
        return arithmetic.first_lanes(value.function, count, value.type.lanes).select(value, 0)

    def write(self, start: Operand, count: int, value: Register) -> None:
        arithmetic.store(self.at(start).pointer, value, count, self.view.strides[0] * self.view.itemsize)
