"""A scan lowered for the CPU: loops over features and matrix products, which read and write buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from anyorder._backends.cpu.llvm import Type
from anyorder._backends.cpu.tiles import STORED
from anyorder._ir.ops import DType, Op, Shape, with_size
from anyorder._ir.scan import Scan
from anyorder._transforms.schedule import Phase

_FEW_OPS = 24


class Space(Enum):
    TENSOR = auto()  # An operand or a result. The others are in the workspace.
    AHEAD = auto()  # The next step of a sequence, which is only ever prefetched.
    SCRATCH = auto()  # One copy for each task, reused by each row.
    STEP = auto()  # One for each row, reused by each step.
    BLOCK = auto()  # One for each row and each step of a block of time.
    NEXT = auto()  # The next step's copy of a BLOCK buffer, where a carry is written.
    TOTAL = auto()  # One for each task, kept for the whole launch.
    PACKED = auto()  # A matrix in panels, shared by the tasks.


@dataclass(eq=False)
class Buffer:
    size: int  # In elements, as are the strides and offsets of views.
    dtype: DType
    space: Space = Space.SCRATCH
    # In bytes, within its space. For a tensor, its position among the operands and then the results.
    start: int = 0

    @property
    def scalar(self) -> Type:
        return STORED[self.dtype]

    @property
    def bytes(self) -> int:
        return self.size * self.scalar.itemsize


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, offset: int = 0) -> View:
        return cls(buffer, shape, dense_strides(shape), offset)

    @property
    def itemsize(self) -> int:
        return self.buffer.scalar.itemsize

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


def side_by_side(pieces: list[View], axis: int) -> View | None:
    """The pieces joined with no copy, as the overlapping taps of a window can be."""
    first, size = pieces[0], pieces[0].shape[axis]
    gap = pieces[-1 if len(pieces) == 1 else 1].offset - first.offset
    stride = gap if size == 1 else first.strides[axis]
    if any(
        piece != first._replace(offset=first.offset + n * size * stride) for n, piece in enumerate(pieces)
    ):
        return None
    shape, strides = with_size(first.shape, axis, size * len(pieces)), with_size(first.strides, axis, stride)
    return View(first.buffer, shape, strides, first.offset) if stride >= 0 and strides[-1] == 1 else None


def line_axes(views: Sequence[View], first: int = 0) -> list[tuple[int, Shape]]:
    """The size and each view's stride, for the axes from `first` up to the last, merged where they can be."""
    axes: list[tuple[int, Shape]] = []
    for axis, size in enumerate(views[0].shape[:-1]):
        if axis >= first and size > 1:
            strides = tuple(view.strides[axis] for view in views)
            if axes and axes[-1][1] == tuple(stride * size for stride in strides):
                size *= axes.pop()[0]
            axes.append((size, strides))
    return axes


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
    is_sweep: bool = False  # Over a large matrix.
    prefetches: list[View] = field(default_factory=list)

    @property
    def views(self) -> list[View]:
        return [*self.loads.values(), *(store.target for store in self.stores), *self.prefetches]


class Routine(NamedTuple):
    """An op on one row's lines or matrices, which has code of its own."""

    node: int
    args: list[View]
    target: View
    scratch: list[View]

    @property
    def views(self) -> list[View]:
        return [*self.args, self.target, *self.scratch]


class Transfer(NamedTuple):
    """Reads an operand into a bundle's buffer, or writes a result from it."""

    tensor: int
    staged: View

    @property
    def views(self) -> list[View]:
        return [self.staged]


class Clear(NamedTuple):
    """Fills a dense view with zeros."""

    target: View

    @property
    def views(self) -> list[View]:
        return [self.target]


RowWork = Loop | Routine | Transfer | Clear


class Matrix(NamedTuple):
    """An operand that is packed before the loop, as `heads` matrices of `depth` by `width`."""

    operand: int
    transposed: bool
    heads: int
    depth: int
    width: int
    packed: Buffer
    lines: int  # How many each of them multiplies for one row, in its largest product.


class MatMul(NamedTuple):
    x: View
    matrix: Matrix
    target: View
    accumulates: bool = False
    may_spill: bool = True  # Whether its last vector may run past the end of each line.

    @property
    def views(self) -> list[View]:
        return [self.x, self.target]


class Sums(NamedTuple):
    """Where one task adds up the OUTER and PUT terms of a total. The first task uses the result itself."""

    buffer: Buffer
    result: int
    is_cleared: bool  # Otherwise the first product overwrites it in the first block.


class Outer(NamedTuple):
    left: View
    right: View
    heads: int
    sums: Sums
    is_first: bool

    @property
    def views(self) -> list[View]:
        return [self.left, self.right]


class Put(NamedTuple):
    x: View
    places: View
    sums: Sums

    @property
    def views(self) -> list[View]:
        return [self.x, self.places]


@dataclass
class Stage:
    """Work on one row at a time, then products over all the rows at once."""

    phase: Phase
    row_work: list[RowWork] = field(default_factory=list)
    products: list[MatMul | Outer | Put] = field(default_factory=list)


class Total(NamedTuple):
    """Plain terms go to `recent`, which is added to `earlier` after each block, to keep rounding small."""

    result: int
    shape: Shape
    sums: Sums | None
    recent: Buffer | None
    earlier: Buffer | None

    @property
    def buffers(self) -> list[Buffer]:
        return [part for part in (self.sums.buffer if self.sums else None, self.recent, self.earlier) if part]


@dataclass
class Program:
    scan: Scan
    stages: list[Stage]
    carries: dict[int, Buffer]
    matrices: list[Matrix]
    totals: list[Total]
    sizes: dict[Space, int]  # In bytes, of one copy of each space of the workspace.
    bundle: int  # How many rows of the batch make one row of the program.
    staged: list[Transfer]  # The constants and the totals of a bundle's rows.
    counts: (
        Buffer | None
    )  # Which rows of a bundle count in totals. It is the scan's last input, and has no tensor.
    row_cost: int = 0  # Of all the row work, for one row at one step. Every new plan asks for it.
    streamed_bytes: int = 0  # Of all the sequences, for one row at one step.

    @property
    def is_tiny(self) -> bool:
        """A few ops on single numbers. Going from row to row at each step would cost more than they do."""
        nodes = self.scan.nodes
        return len(nodes) <= _FEW_OPS and all(math.prod(node.shape) <= self.bundle for node in nodes)

    @property
    def operands(self) -> int:
        return len(self.scan.inputs) - (self.bundle > 1)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
