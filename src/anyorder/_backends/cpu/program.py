"""A scan lowered for the CPU: loops over features and matrix products, which read and write buffers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from anyorder._ir.ops import Op, Shape
from anyorder._ir.scan import Scan
from anyorder._transforms.schedule import Phase


class Space(Enum):
    TENSOR = auto()  # An operand or a result. The others are in the workspace.
    SCRATCH = auto()  # One copy for each task, reused by each row.
    STEP = auto()  # One for each row, reused by each step.
    BLOCK = auto()  # One for each row and each step of a block of time.
    NEXT = auto()  # The next step's copy of a BLOCK buffer, where a carry is written.
    TOTAL = auto()  # One for each task, kept for the whole launch.
    PACKED = auto()  # A matrix in panels, shared by the tasks.


@dataclass(eq=False)
class Buffer:
    size: int  # In elements, as are all sizes and offsets in a program.
    space: Space = Space.SCRATCH
    start: int = 0  # Within its space. For a tensor, its position among the operands and then the results.


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, offset: int = 0) -> View:
        return cls(buffer, shape, dense_strides(shape), offset)

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def broadcast(self, shape: Shape) -> View:
        strides = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return View(self.buffer, shape, tuple(strides), self.offset)

    def transpose(self, axes: Shape) -> View:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return View(self.buffer, shape, strides, self.offset)

    def slice(self, shape: Shape, axis: int, start: int, step: int = 1) -> View:
        strides = tuple(stride * step if i == axis else stride for i, stride in enumerate(self.strides))
        return View(self.buffer, shape, strides, self.offset + start * self.strides[axis])

    def reshape(self, shape: Shape) -> View | None:
        """None if that needs a copy."""
        if self.is_dense:
            return View.dense(self.buffer, shape, self.offset)
        long_axes = [
            (size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1
        ]
        if [size for size in shape if size > 1] != [size for size, _ in long_axes]:
            return None
        strides = (stride for _, stride in long_axes)
        return View(
            self.buffer, shape, tuple(next(strides) if size > 1 else 0 for size in shape), self.offset
        )


class Store(NamedTuple):
    node: int
    target: View
    combine: Op | None = None  # ADD or MAXIMUM, to accumulate into the target.
    reset: bool = False  # Whether the loop first fills the target's buffer with the identity of `combine`.


@dataclass
class Loop:
    """One pass over a shape: it loads, computes elementwise nodes in order, and stores."""

    shape: Shape
    loads: dict[int, View] = field(default_factory=dict)
    computes: list[int] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def views(self) -> list[View]:
        return [*self.loads.values(), *(store.target for store in self.stores)]


class LastAxisOp(NamedTuple):
    """A sort, gather, scatter or recurrence. Its views are dense."""

    node: int
    args: list[View]
    target: View

    @property
    def views(self) -> list[View]:
        return [*self.args, self.target]


class Matrix(NamedTuple):
    """An operand that is packed before the loop, as `heads` matrices of `depth` by `width`."""

    operand: int
    transposed: bool
    heads: int
    depth: int
    width: int
    packed: Buffer


class MatMul(NamedTuple):
    x: View
    matrix: Matrix
    target: View

    @property
    def views(self) -> list[View]:
        return [self.x, self.target]


class Outer(NamedTuple):
    left: View
    right: View
    heads: int
    total: Buffer  # Its rows are padded to whole vectors.
    result: int
    is_first: bool  # The first product into a total overwrites it in the first block.

    @property
    def views(self) -> list[View]:
        return [self.left, self.right]


@dataclass
class Stage:
    """Work on one row at a time, then products over all the rows at once."""

    phase: Phase
    row_work: list[Loop | LastAxisOp] = field(default_factory=list)
    products: list[MatMul | Outer] = field(default_factory=list)


class Total(NamedTuple):
    """Plain terms go to `recent`, which is added to `earlier` after each block, to keep rounding small."""

    result: int
    shape: Shape
    outers: Buffer | None
    recent: Buffer | None
    earlier: Buffer | None


@dataclass
class Program:
    scan: Scan
    stages: list[Stage]
    carries: dict[int, Buffer]
    matrices: list[Matrix]
    totals: list[Total]
    sizes: dict[Space, int]  # Of one copy of each space of the workspace.


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
