"""Calls a compiled kernel on tensors."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from anyorder._backends.cpu import memory
from anyorder._backends.cpu.frame import Layout
from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.program import dense_strides
from anyorder._backends.cpu.split import Split, is_long, with_reading
from anyorder._backends.cpu.threads import thread_count
from anyorder._backends.cpu.tiles import STORED
from anyorder._backends.cpu.variants import Entry, Variant, Variants
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Role, Scan

_MOST_PLANS = 64


class _Plan(NamedTuple):
    run: Entry
    text: bytes
    workspace_bytes: int
    allocators: list[Callable[[], Tensor]]  # One for each result.
    is_long: bool


class CpuKernel:
    def __init__(self, scan: Scan, variants: Variants) -> None:
        self._scan, self._variants = scan, variants
        self._pack_pointers = struct.Struct(f"{1 + len(scan.inputs) + len(scan.results)}Q").pack
        largest_carry = max((math.prod(scan.inputs[carry].shape) for carry in scan.carries), default=0)
        self._zeros = ctypes.create_string_buffer(largest_carry * 8)
        # By sizes and strides: a plan, or the operands that must be copied first.
        self._plans: dict[object, _Plan | list[int]] = {}

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        threads = thread_count()
        key = (extent, threads, *[operand if operand is None else operand.stride() for operand in operands])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(operands, extent, threads)
        if isinstance(plan, list):
            return self(
                [self._gathered(i, x) if x is not None and i in plan else x for i, x in enumerate(operands)],
                extent,
            )
        zeros = ctypes.addressof(self._zeros)
        results = [allocate() for allocate in plan.allocators]
        pointers = [zeros if tensor is None else tensor.data_ptr() for tensor in (*operands, *results)]
        if plan.is_long:
            self._run_interruptibly(plan, pointers, (*operands, *results))
        else:
            workspace = memory.workspace(plan.workspace_bytes)
            plan.run(plan.text, self._pack_pointers(workspace.address, *pointers))
        return results

    def _run_interruptibly(self, plan: _Plan, pointers: list[int], tensors: Sequence[Tensor | None]) -> None:
        text = ctypes.create_string_buffer(plan.text)

        def run(kept_alive: object = tensors) -> None:
            workspace = memory.Block.allocate(plan.workspace_bytes)
            plan.run(text, self._pack_pointers(workspace.address, *pointers))

        off_main_thread(run, lambda: struct.pack_into("q", text, 8 * Split._fields.index("is_cancelled"), 1))

    def _is_readable(self, index: int, operand: Tensor | None) -> bool:
        shape = self._scan.inputs[index].shape
        if operand is None:
            return True
        strides = zip(
            shape, operand.stride()[operand.dim() - len(shape) :], dense_strides(shape), strict=True
        )
        return all(size == 1 or actual == dense for size, actual, dense in strides)

    def _gathered(self, index: int, operand: Tensor) -> Tensor:
        """A copy in which each value is dense. An axis that only repeats is not copied out."""
        leading = operand.stride()[: operand.dim() - len(self._scan.inputs[index].shape)]
        once = tuple(slice(0, 1 if stride == 0 else None) for stride in leading)
        return operand.detach()[once].contiguous().expand(operand.shape)

    def _plan(self, operands: Sequence[Tensor | None], extent: Extent, threads: int) -> _Plan | list[int]:
        scan, target = self._scan, self._variants.target
        rows_apart = self._has_rows_apart(operands)
        variant, split = self._variants.cheapest(extent, threads, rows_apart)
        scattered = [
            index
            for index, operand in enumerate(operands)
            if index not in variant.only_packed and not self._is_readable(index, operand)
        ]
        if scattered:
            return scattered
        layouts = self._operand_layouts(operands, extent, variant)
        # Results of single numbers follow the operand, so that a scan along the last axis copies nothing.
        is_turned = rows_apart and not any(node.shape for node in scan.nodes)
        allocators = []
        shapes = scan.result_shapes(extent.steps, extent.batch)
        for (role, _), dtype, shape in zip(scan.results, scan.result_dtypes, shapes, strict=True):
            strides = dense_strides(extent.group_axis + shape)
            if is_turned and role is Role.SEQUENCE:
                strides = (*strides[:-2], 1, extent.steps)
            layouts.append(self._layout(role, dtype, strides, extent, False))
            allocators.append(memory.allocator(extent.group_axis + shape, strides, TORCH_DTYPES[dtype]))
        numbers = [*split, *(number for layout in layouts for number in layout)]
        text, workspace_bytes = (
            struct.pack(f"{len(numbers)}q", *numbers),
            split.group_tasks * split.group_bytes,
        )
        return _Plan(
            variant.entry(), text, workspace_bytes, allocators, is_long(variant.program, target, extent)
        )

    def _operand_layouts(
        self, operands: Sequence[Tensor | None], extent: Extent, variant: Variant
    ) -> list[Layout]:
        layouts = [
            Layout()
            if operand is None
            else self._layout(role, dtype, operand.stride(), extent, index in variant.matrices)
            for index, ((role, _, dtype), operand) in enumerate(zip(self._scan.inputs, operands, strict=True))
        ]
        for matrix in variant.program.matrices:
            layouts[matrix.operand] = with_reading(
                layouts[matrix.operand], matrix, self._variants.target, extent
            )
        return layouts

    def _has_rows_apart(self, operands: Sequence[Tensor | None]) -> bool:
        """Whether steps lie closer together than rows, in the first sequence that varies with both."""
        for position in self._scan.positions[Role.SEQUENCE]:
            operand, rank = operands[position], len(self._scan.inputs[position].shape)
            step, row = (0, 0) if operand is None else operand.stride()[-rank - 2 :][:2]
            if step and row:
                return step < row
        return False

    def _layout(self, role: Role, dtype: DType, strides: Shape, extent: Extent, is_matrix: bool) -> Layout:
        steps = [stride * STORED[dtype].itemsize for stride in strides]
        group = 0 if extent.groups is None else steps.pop(0)
        if is_matrix:
            return Layout(0, group, steps[-2], steps[-1], steps[0])
        if role is not Role.SEQUENCE:
            return Layout(0, group, 0, 0 if role is Role.INVARIANT else steps[0])
        if self._scan.reverse:
            return Layout((extent.steps - 1) * steps[0], group, -steps[0], steps[1])
        return Layout(0, group, steps[0], steps[1])
