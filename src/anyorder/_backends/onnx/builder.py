"""Makes ONNX nodes, and keeps each value's dtype and shape beside it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from anyorder._ir.ops import DType, with_size

# A size that is known only at run time is a vector of one integer. -1 is whatever a reshape leaves over.
Size = Any
Sizes = tuple[Size, ...]

ONNX_DTYPES = {dtype: ir.DataType.from_numpy(np.dtype(dtype.value)) for dtype in DType}


class Builder:
    def __init__(self, prefix: str) -> None:
        """Names start with `prefix`, since those in a loop's body must differ from all that are around it."""
        self.nodes: list[ir.Node] = []
        self._scope = self.nodes
        self._names = (f"{prefix}_{number}" for number in itertools.count())
        self._free_shapes: dict[Sizes, ir.Value] = {}

    def add(self, op: str, inputs: Sequence[Any], dtype: DType, shape: Sizes, **attributes: Any) -> Array:
        """An input is an array, a bare value, or a list of sizes or axes."""
        return self.add_many(op, inputs, [dtype], shape, **attributes)[0]

    def add_many(
        self, op: str, inputs: Sequence[Any], dtypes: Sequence[DType], shape: Sizes, **attributes: Any
    ) -> list[Array]:
        results = [self._fresh(dtype, shape) for dtype in dtypes]
        self._scope.append(self._node(op, inputs, results, attributes))
        return results

    def constant(self, numbers: Any, dtype: DType) -> Array:
        with np.errstate(over="ignore"):
            array = np.array(numbers, dtype.value)
        return self.add("Constant", [], dtype, array.shape, value=ir.tensor(array))

    def number(self, number: float, dtype: DType, rank: int) -> Array:
        """It has axes, since the exporter's optimiser would take a bare 1e-9 for zero, and drop it."""
        return self.constant(np.full((1,) * rank, number), dtype)

    def positions(self, count: int) -> Array:
        return self.constant(range(count), DType.INT64)

    def size(self, given: int | ir.Value) -> Size:
        return given if isinstance(given, int) else self.add("Reshape", [given, [1]], DType.INT64, (1,)).value

    def loop(
        self,
        count: Size,
        carries: Sequence[Array],
        step: Callable[[Array, list[Array]], tuple[Sequence[Array], Sequence[Array]]],
        reverse: bool = False,
    ) -> tuple[list[Array], list[Array]]:
        """`step` takes its position and the carries, and gives the next carries and some values to stack.

        Loop serves where Scan would not: with no sequence to read, and with no steps.
        """
        trips = self.add("Reshape", [[count], []], DType.INT64, ())
        last = trips - 1 if reverse else None
        around, self._scope = self._scope, []
        trip, going_on = self._fresh(DType.INT64, ()), self._fresh(DType.BOOL, ())
        entering = [self._fresh(carry.dtype, carry.shape) for carry in carries]
        leaving, kept = step(trip if last is None else last - trip, entering)
        leaving = [new.expand(old.shape) for new, old in zip(leaving, carries, strict=True)]
        body = ir.Graph(
            [x.value for x in (trip, going_on, *entering)],
            [x.apply("Identity").value for x in (going_on, *leaving, *kept)],
            nodes=self._scope,
            name=next(self._names),
        )
        self._scope = around
        finals = [self._fresh(carry.dtype, carry.shape) for carry in carries]
        stacks = [self._fresh(x.dtype, (-1,) * (1 + len(x.shape))) for x in kept]
        inputs = [trips, self.constant(True, DType.BOOL), *carries]
        self._scope.append(self._node("Loop", inputs, finals + stacks, {"body": body}))
        # After no steps, a runtime can only guess the sizes.
        stacks = [stack.reshape((count, *x.shape)) for stack, x in zip(stacks, kept, strict=True)]
        return finals, [stack.flip(0) for stack in stacks] if reverse else stacks

    def _fresh(self, dtype: DType, shape: Sizes) -> Array:
        known = ir.Shape([size if isinstance(size, int) and size >= 0 else None for size in shape])
        value = ir.Value(name=next(self._names), type=ir.TensorType(ONNX_DTYPES[dtype]), shape=known)
        return Array(self, value, dtype, shape)

    def _node(
        self, op: str, inputs: Sequence[Any], results: Sequence[Array], attributes: dict[str, Any]
    ) -> ir.Node:
        values = [
            x.value if isinstance(x, Array) else x if isinstance(x, ir.Value) else self._vector(tuple(x))
            for x in inputs
        ]
        return ir.node(op, values, attributes, outputs=[x.value for x in results], name=next(self._names))

    def _vector(self, sizes: Sizes) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, DType.INT64).value
        if sizes not in self._free_shapes:  # It is made once, outside every loop.
            inner, self._scope = self._scope, self.nodes
            pieces = [[size] if isinstance(size, int) else size for size in sizes]
            self._free_shapes[sizes] = self.add("Concat", pieces, DType.INT64, (len(sizes),), axis=0).value
            self._scope = inner
        return self._free_shapes[sizes]


def broadcast(*shapes: Sizes) -> Sizes:
    columns = itertools.zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1)
    return tuple([next((size for size in column if size != 1), 1) for column in columns])[::-1]


def _operator(op: str, gives: DType | None = None) -> Callable[[Array, Array | float], Array]:
    return lambda self, other: self.apply(op, other, gives=gives)


@dataclass(frozen=True, eq=False)
class Array:
    """A value in an ONNX graph. Its operators broadcast, and take Python numbers too."""

    builder: Builder
    value: ir.Value
    dtype: DType
    shape: Sizes

    def like(self, other: Array | float) -> Array:
        return other if isinstance(other, Array) else self.builder.number(other, self.dtype, len(self.shape))

    def apply(self, op: str, *others: Array | float, gives: DType | None = None, **attributes: Any) -> Array:
        """An elementwise operator."""
        args = [self, *map(self.like, others)]
        shape = broadcast(*[x.shape for x in args])
        return self.builder.add(op, args, gives or self.dtype, shape, **attributes)

    def into(self, shape: Sizes, op: str, *others: Any, **attributes: Any) -> Array:
        """An operator that keeps the dtype."""
        return self.builder.add(op, [self, *others], self.dtype, shape, **attributes)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__ = _operator("Less", DType.BOOL), _operator("LessOrEqual", DType.BOOL)
    __gt__, equals = _operator("Greater", DType.BOOL), _operator("Equal", DType.BOOL)
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Array:
        return self.apply("Neg")

    def __abs__(self) -> Array:
        return self.apply("Abs")

    def __invert__(self) -> Array:
        return self.apply("Not")

    def __matmul__(self, other: Array) -> Array:
        batch = broadcast(self.shape[:-2], other.shape[:-2])
        return self.into((*batch, self.shape[-2], other.shape[-1]), "MatMul", other)

    def is_nan(self) -> Array:
        return self.apply("IsNaN", gives=DType.BOOL)

    def sign(self) -> Array:
        """Zero at NaN, where ONNX's is not."""
        return (self > 0).cast(self.dtype) - (self < 0).cast(self.dtype)

    def where(self, if_true: Array | float, if_false: Array | float) -> Array:
        """One of the two is an array."""
        model = next(x for x in (if_true, if_false) if isinstance(x, Array))
        if model.dtype is DType.BOOL:  # ONNX Runtime selects only numbers.
            return (self & if_true) | (~self & if_false)
        return self.apply("Where", model.like(if_true), model.like(if_false), gives=model.dtype)

    def clamp(self, low: float, high: float) -> Array:
        return (self < low).where(low, (self > high).where(high, self))

    def cast(self, dtype: DType) -> Array:
        return self if dtype is self.dtype else self.apply("Cast", gives=dtype, to=int(ONNX_DTYPES[dtype]))

    def expand(self, shape: Sizes) -> Array:
        return self if shape == self.shape else self.into(shape, "Expand", shape)

    def reshape(self, shape: Sizes) -> Array:
        return self if shape == self.shape else self.into(shape, "Reshape", shape, allowzero=1)

    def transpose(self, order: Sequence[int]) -> Array:
        return self.into(tuple([self.shape[axis] for axis in order]), "Transpose", perm=list(order))

    def move_axis(self, source: int, target: int) -> Array:
        order = list(range(len(self.shape)))
        order.insert(target % len(order), order.pop(source))
        return self.transpose(order)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Array:
        shape = self._with_size(axis, len(range(start, stop, step)))
        return self.into(shape, "Slice", [start], [stop], [axis], [step])

    def flip(self, axis: int) -> Array:
        return self.into(self.shape, "Slice", [-1], [-(2**63)], [axis], [-1])

    def join(self, others: Sequence[Array], axis: int) -> Array:
        size = sum([x.shape[axis] for x in (self, *others)])
        return self.into(self._with_size(axis, size), "Concat", *others, axis=axis)

    def take(self, index: Array, axis: int) -> Array:
        """The index's axes replace that one."""
        axis %= len(self.shape)
        shape = (*self.shape[:axis], *index.shape, *self.shape[axis + 1 :])
        return self.into(shape, "Gather", index, axis=axis)

    def gather(self, index: Array, axis: int) -> Array:
        return self.into(index.shape, "GatherElements", index, axis=axis)

    def reduce(self, op: str, axes: Sequence[int]) -> Array:
        """The axes stay, with size 1."""
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(self.shape)])
        return self.into(shape, op, axes, keepdims=1)

    def sum(self, axes: Sequence[int]) -> Array:
        if self.dtype.is_float:
            return self.reduce("ReduceSum", axes)
        total = self
        for axis in axes:  # ONNX Runtime's ReduceSum is not exact for large integers, but its MatMul is.
            ones = self.builder.constant(1, self.dtype).expand((self.shape[axis], 1))
            total = (total.move_axis(axis, -1) @ ones).move_axis(-1, axis)
        return total

    def order(self) -> Array:
        """The positions that sort the last axis. Equal numbers keep their order."""
        dtypes = (self.dtype, DType.INT64)
        return self.builder.add_many("TopK", [self, self.shape[-1:]], dtypes, self.shape, largest=0)[1]

    def _with_size(self, axis: int, size: int) -> Sizes:
        return with_size(self.shape, axis % len(self.shape), size)
