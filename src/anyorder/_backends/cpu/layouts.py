"""Where each tensor of a launch lies, as its variant of the kernel will see it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from anyorder._backends.cpu import memory
from anyorder._backends.cpu.frame import Layout
from anyorder._backends.cpu.program import dense_strides
from anyorder._backends.cpu.split import with_reading
from anyorder._backends.cpu.tiles import STORED
from anyorder._backends.cpu.variants import Variant
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Role, Scan

Merge = Callable[[Tensor], Tensor]


class Output(NamedTuple):
    layout: Layout
    allocate: Callable[[], Tensor]
    merge: Merge | None  # If each part writes a copy of its own.


def has_rows_apart(scan: Scan, operands: Sequence[Tensor | None]) -> bool:
    """Whether steps lie closer together than rows, in the first sequence that varies with both."""
    for position in scan.positions[Role.SEQUENCE]:
        operand, rank = operands[position], len(scan.inputs[position].shape)
        step, row = (0, 0) if operand is None else operand.stride()[-rank - 2 :][:2]
        if step and row:
            return step < row
    return False


class Layouts:
    def __init__(self, scan: Scan, variant: Variant, extent: Extent) -> None:
        self._scan, self._variant, self._extent = scan, variant, variant.own_extent(extent)

    def of_operand(self, index: int, operand: Tensor | None) -> Layout:
        if operand is None:
            return Layout()
        (role, _, dtype), variant = self._scan.inputs[index], self._variant
        group, *steps = self._in_bytes(dtype, self._with_parts(index, operand.shape, operand.stride()))
        if index not in variant.matrices:
            return self._layout(role, group, *steps)
        layout = Layout(0, group, steps[-2], steps[-1], steps[0])
        for matrix in variant.program.matrices:
            if matrix.operand == index:
                layout = with_reading(layout, matrix, variant.target, self._extent)
        return layout

    def of_results(self, rows_apart: bool, rows_first: int) -> list[Output]:
        scan, extent, parts, outputs = self._scan, self._extent, self._variant.parts, []
        # Results of single numbers follow the operand, so that a scan along the last axis copies nothing.
        is_turned = rows_apart and not any(node.shape for node in scan.nodes)
        for position, shape in enumerate(scan.result_shapes(extent.steps, extent.batch)):
            role, dtype = scan.results[position].role, scan.result_dtypes[position]
            tensor = len(scan.inputs) + position
            is_cut = parts is not None and parts.axes[tensor] is not None
            shape = shape if is_cut else extent.group_axis + shape
            strides = dense_strides(shape)
            if is_turned and role is Role.SEQUENCE:
                strides = (*strides[:-2], 1, extent.steps)
            elif position < rows_first and role is Role.SEQUENCE and (is_cut or not extent.group_axis):
                strides = (strides[1], strides[1] * extent.steps, *strides[2:])
            steps = self._in_bytes(dtype, self._with_parts(tensor, shape, strides) if is_cut else strides)
            merge = (
                None if not parts or is_cut else _sum_of_copies if position in parts.shares else _first_copy
            )
            allocate = memory.allocator(shape, strides, TORCH_DTYPES[dtype])
            outputs.append(Output(self._layout(role, *steps), allocate, merge))
        return outputs

    def _with_parts(self, tensor: int, shape: Sequence[int], strides: Shape) -> Shape:
        """The strides, after the one from part to part if the launch has parts."""
        parts = self._variant.parts
        if parts is None:
            return strides
        axis = parts.axes[tensor]
        return (0 if axis is None else strides[axis] * shape[axis] // parts.number, *strides)

    def _in_bytes(self, dtype: DType, strides: Shape) -> list[int]:
        """The first is from group to group."""
        return [0] * (self._extent.groups is None) + [stride * STORED[dtype].itemsize for stride in strides]

    def _layout(self, role: Role, group: int, *steps: int) -> Layout:
        if role is not Role.SEQUENCE:
            return Layout(0, group, 0, 0 if role is Role.INVARIANT else steps[0])
        if self._scan.reverse:
            return Layout((self._extent.steps - 1) * steps[0], group, -steps[0], steps[1])
        return Layout(0, group, steps[0], steps[1])


def _sum_of_copies(copies: Tensor) -> Tensor:
    return copies.sum(0)


def _first_copy(copies: Tensor) -> Tensor:
    return copies[0].clone()
