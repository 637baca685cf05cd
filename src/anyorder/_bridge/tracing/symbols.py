"""What the rules work on: a tensor of the step, as one row's IR value and the place of its batch axis."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch

from anyorder._ir.graph import Graph, Value
from anyorder._ir.limits import MOST_POSITIONS
from anyorder._ir.ops import Op, Shape
from anyorder._ir.signatures import VIEWS
from anyorder._ir.scan import Role


class Unfusable(Exception):
    """The step does something that a scan's body cannot express. The message completes "the step ..."."""


MIXES_ROWS = "mixes batch rows"
FOLDS_ROWS = "reshapes the batch axis together with others"
# The batch size of a trace that serves for any: a prime that no width will equal, or be mistaken for.
ANY_BATCH = 1_000_000_007
# Integers are held as floats. This leaves as much room again for counting steps before float32 would round.
LARGEST_INTEGER = 2**23


class Kind(str, Enum):
    """Where a tensor of the step comes from."""

    CARRY = "carry"
    SEQUENCE = "sequence"
    ROW = "row"
    CAPTURED = "captured"  # A weight or a constant of each row: only its use tells which.
    NUMBER = "number"  # A Python number, given at each launch.
    COMPUTED = "computed"


class Spec(NamedTuple):
    """All that a rule may know about a tensor. `shape` includes the batch axis, which is at `axis`."""

    shape: Shape
    axis: int | None
    dtype: torch.dtype
    kind: Kind


class Context(NamedTuple):
    """What is the same for every op of a step."""

    batch: int
    dtype: torch.dtype  # The state's.
    default_dtype: torch.dtype
    autocast: torch.dtype | None  # That of matrix products, where autocast is on.


class Port(NamedTuple):
    """How to get one operand of the launch."""

    origin: int | str  # A slot of the tape, or the name of a tensor that is made for the launch.
    permutation: tuple[int, ...] | None = None
    shape: Shape | None = None  # After the permutation.


class Builder:
    """A body under construction, and where its inputs come from."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.graph = Graph()
        self.ports: list[Port] = []
        # For slots that are used as indices, the number that all their values must stay under.
        self.index_limits: dict[int, int] = {}
        self._inputs: dict[tuple[Port, Role, Shape], Value] = {}
        self._known_indices: dict[int, int] = {}

    def new_input(self, port: Port, role: Role, shape: Shape) -> Value:
        self.ports.append(port)
        return self.graph.input(role, shape)

    def input(self, port: Port, role: Role, shape: Shape) -> Value:
        """One input, however often it is asked for."""
        key = (port, role, shape)
        if key not in self._inputs:
            self._inputs[key] = self.new_input(*key)
        return self._inputs[key]

    def leaf(self, slot: int, spec: Spec) -> Symbol:
        shape, axis, dtype, kind = spec
        if 0 in shape:
            raise Unfusable("uses an empty tensor")
        if kind is Kind.CAPTURED:
            return Captured(self, slot, shape, dtype, tuple(range(len(shape))))
        if kind is Kind.NUMBER:
            return Number(self, slot, (), dtype, ())
        if axis is not None and shape[axis] != self.context.batch:
            apart = (self.context.batch, shape[0] // self.context.batch, *shape[1:])
            return Folded(self.leaf(slot, spec._replace(shape=apart)))
        role = Role.ROW if kind is Kind.COMPUTED else Role(kind.value)
        return Symbol(self, self.input(Port(slot), role, without(shape, axis)), axis, dtype)

    def positions(self, width: int) -> Value:
        """0, 1, ... up to `width`."""
        return self.input(Port("positions"), Role.INVARIANT, (width,))

    def as_index(self, value: Value, width: int) -> Value:
        """Notes that a value is, by its construction, a position along an axis of this width."""
        if width > MOST_POSITIONS:
            raise Unfusable(f"finds positions along an axis of more than {MOST_POSITIONS:,}")
        self._known_indices[value.index] = width
        return value

    def check_index(self, index: Value, width: int) -> None:
        """PyTorch raises on an index out of range. A kernel cannot, so the range must be known first."""
        if self._known_indices.get(index.index, width + 1) <= width:
            return
        node = index.node
        if node.op in VIEWS or node.op is Op.JOIN:
            for arg in index.args:
                self.check_index(arg, width)
            return
        if node.op is Op.INPUT and self.graph.roles[node.attrs[0]] is not Role.CARRY:
            slot = self.ports[node.attrs[0]].origin
            if isinstance(slot, int):
                self.index_limits[slot] = min(width, self.index_limits.get(slot, width))
                return
        raise Unfusable("computes indices that may be out of range")


class Symbol:
    """A tensor of the step. One with no batch axis is the same for all rows, or there is only one row."""

    kind = Kind.COMPUTED

    def __init__(self, builder: Builder, value: Value, axis: int | None, dtype: torch.dtype) -> None:
        self.builder, self._value, self.axis, self.dtype = builder, value, axis, dtype
        self.shape = value.shape if axis is None else inserted(value.shape, axis, builder.context.batch)

    @property
    def value(self) -> Value:
        return self._value

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.axis, self.dtype, self.kind)

    def holding(self, value: Value, dtype: torch.dtype | None = None) -> Symbol:
        """Another value, with the batch axis in the same place."""
        return Symbol(self.builder, value, self.axis, dtype or self.dtype)

    def dim(self, dim: int, extra: int = 0) -> int:
        """A `dim` argument, counted from the front. `extra` is the number of axes that the op adds."""
        rank = self.rank + extra
        if not -rank <= dim < rank:
            raise Unfusable(f"names axis {dim} of a tensor that has {rank}")
        return dim % rank

    def along(self, *dims: int) -> tuple[Symbol, list[int]]:
        """This tensor, and the axes of its value that `dims` name. None of them may be the batch."""
        dims = tuple([self.dim(dim) for dim in dims])
        if self.axis in dims:
            return Symbol(self.builder, self.per_row(None), None, self.dtype), list(dims)
        return self, [dim - (self.axis is not None and dim > self.axis) for dim in dims]

    def per_row(self, axis: int | None) -> Value:
        """One row's value, given that the batch lines up with `axis`, or with none of this tensor's axes."""
        if axis == self.axis:
            return self.value
        if (self.axis is None or self.builder.context.batch == 1) and (axis is None or self.shape[axis] == 1):
            return self.value.reshape(without(self.shape, axis))
        raise Unfusable(MIXES_ROWS)

    def permuted(self, order: Sequence[int]) -> Symbol:
        if self.axis is None:
            return self.holding(self.value.transpose(order))
        features = [dim - (dim > self.axis) for dim in order if dim != self.axis]
        return Symbol(self.builder, self.value.transpose(features), list(order).index(self.axis), self.dtype)


class Folded(Symbol):
    """A (B · k, ...) tensor, held as the (B, k, ...) one. It has no value, so no rule can misread it."""

    def __init__(self, apart: Symbol) -> None:
        self.builder, self.apart, self.axis, self.dtype = apart.builder, apart, 0, apart.dtype
        self.shape = (apart.shape[0] * apart.shape[1], *apart.shape[2:])

    @property
    def value(self) -> Value:
        raise Unfusable(FOLDS_ROWS)


class Captured(Symbol):
    """A tensor from outside the step, with its axes in `order`. It becomes an input when it is first used."""

    kind = Kind.CAPTURED

    def __init__(
        self, builder: Builder, slot: int, shape: Shape, dtype: torch.dtype, order: tuple[int, ...]
    ) -> None:
        self.builder, self.slot, self.shape, self.dtype, self.order = builder, slot, shape, dtype, order
        self.axis = None

    @property
    def value(self) -> Value:
        return self.as_input(Role.INVARIANT, self.shape)

    def as_input(self, role: Role, shape: Shape) -> Value:
        """The whole tensor, reshaped before the launch so that the body sees `shape`."""
        whole = shape if role is Role.INVARIANT else (self.shape[0], *shape)
        order = None if list(self.order) == sorted(self.order) else self.order
        return self.builder.input(Port(self.slot, order, None if whole == self.shape else whole), role, shape)

    def per_row(self, axis: int | None) -> Value:
        if axis is None or self.shape[axis] == 1 or self.shape[axis] != self.builder.context.batch:
            return super().per_row(axis)
        rows_first = self.permuted((axis, *without(tuple(range(self.rank)), axis)))
        return rows_first.as_input(Role.ROW, rows_first.shape[1:])

    def permuted(self, order: Sequence[int]) -> Captured:
        shape, order = tuple([self.shape[dim] for dim in order]), tuple([self.order[dim] for dim in order])
        return Captured(self.builder, self.slot, shape, self.dtype, order)


class Number(Captured):
    kind = Kind.NUMBER


Operand = Symbol | float


def without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


def inserted(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:])
