"""How generated code finds its tensors.

A kernel is `void run(plan, pointers)`. The plan is a head of sizes, then a `Layout` for each operand and each
result. It depends only on shapes, strides and the number of threads, so launches reuse it. The pointers are
the workspace's, then each operand's and result's.
"""

from enum import IntEnum
from typing import NamedTuple

from anyorder._backends.cpu.llvm import POINTER, Register


class Reading(IntEnum):
    """How products read a matrix. A short call would spend longer packing it than multiplying by it."""

    PACKED = 0
    IN_PLACE = 1  # Its rows are contiguous and at least a vector long, so they serve as panels.
    BY_DOTS = 2  # Its columns are, so each result is a dot product.


class Layout(NamedTuple):
    """In bytes. A reversed scan starts at the last step and has a negative `step`, so both share a kernel."""

    offset: int = 0
    group: int = 0
    step: int = 0  # For a matrix: from row to row.
    row: int = 0  # For a matrix: from column to column.
    head: int = 0
    reading: int = Reading.PACKED
    transposed_reading: int = Reading.PACKED


class Frame:
    """Reads a task's context, which starts with the plan and the pointers."""

    def __init__(self, context: Register, head: tuple[str, ...]) -> None:
        self.plan, self.pointers = context.load(POINTER), (context + 8).load(POINTER)
        self._head = head

    def size(self, name: str) -> Register:
        return (self.plan + 8 * self._head.index(name)).load()

    def stride(self, tensor: int, name: str) -> Register:
        position = len(self._head) + tensor * len(Layout._fields) + Layout._fields.index(name)
        return (self.plan + 8 * position).load()

    def workspace(self) -> Register:
        return self.pointers.load(POINTER)

    def start(self, tensor: int, group: Register) -> Register:
        offset = self.stride(tensor, "offset") + group * self.stride(tensor, "group")
        return (self.pointers + 8 * (1 + tensor)).load(POINTER) + offset
