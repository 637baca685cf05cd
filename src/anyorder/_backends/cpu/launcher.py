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
from anyorder._backends.cpu.program import Program, Space, dense_strides
from anyorder._backends.cpu.scalar_scan import ScalarSplit
from anyorder._backends.cpu.split import Split, is_long, split_launch, with_reading
from anyorder._backends.cpu.target import MachineCode, Target
from anyorder._backends.cpu.threads import thread_count
from anyorder._backends.cpu.tiles import STORED
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Role, Scan

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_MOST_PLANS = 64


class _Plan(NamedTuple):
    text: bytes
    workspace_bytes: int
    allocators: list[Callable[[], Tensor]]  # One for each result.
    is_long: bool


class CpuKernel:
    """`program` is None for the kernel of a scalar scan."""

    def __init__(self, scan: Scan, program: Program | None, code: MachineCode, target: Target) -> None:
        self._scan, self._program, self._code, self._target = scan, program, code, target
        self._run = _RUN(code.address("run"))
        self._pack_pointers = struct.Struct(f"{1 + len(scan.inputs) + len(scan.results)}Q").pack
        largest_carry = max((math.prod(scan.inputs[carry].shape) for carry in scan.carries), default=0)
        self._zeros = ctypes.create_string_buffer(largest_carry * 8)
        # By sizes and strides: a plan, or the operands that must be copied first.
        self._plans: dict[object, _Plan | list[int]] = {}
        # Packing takes any strides. Loops need each value dense.
        self._matrices = {matrix.operand for matrix in program.matrices} if program else set()
        views = (
            [v for stage in program.stages for work in stage.row_work for v in work.views] if program else []
        )
        self._only_packed = self._matrices - {v.buffer.start for v in views if v.buffer.space is Space.TENSOR}

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        threads = thread_count()
        key = (extent, threads, *[operand if operand is None else operand.stride() for operand in operands])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            scattered = [i for i, operand in enumerate(operands) if not self._is_readable(i, operand)]
            plan = self._plans[key] = scattered or self._plan(operands, extent, threads)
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
            self._run(plan.text, self._pack_pointers(workspace.address, *pointers))
        return results

    def _run_interruptibly(self, plan: _Plan, pointers: list[int], tensors: Sequence[Tensor | None]) -> None:
        text = ctypes.create_string_buffer(plan.text)

        def run(kept_alive: object = tensors) -> None:
            workspace = memory.Block.allocate(plan.workspace_bytes)
            self._run(text, self._pack_pointers(workspace.address, *pointers))

        off_main_thread(run, lambda: struct.pack_into("q", text, 8 * Split._fields.index("is_cancelled"), 1))

    def _is_readable(self, index: int, operand: Tensor | None) -> bool:
        shape = self._scan.inputs[index].shape
        if operand is None or index in self._only_packed:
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

    def _plan(self, operands: Sequence[Tensor | None], extent: Extent, threads: int) -> _Plan:
        scan = self._scan
        shapes = [extent.group_axis + shape for shape in scan.result_shapes(extent.steps, extent.batch)]
        results = [(shape, dense_strides(shape)) for shape in shapes]
        layouts = [
            Layout()
            if operand is None
            else self._layout(role, dtype, operand.stride(), extent, index in self._matrices)
            for index, ((role, _, dtype), operand) in enumerate(zip(scan.inputs, operands, strict=True))
        ]
        sequences = [
            layout for layout, port in zip(layouts, scan.inputs, strict=True) if port.role is Role.SEQUENCE
        ]
        if self._program is None:
            full = next((layout for layout in sequences if layout.step and layout.row), Layout())
            time_is_innermost = abs(full.step) < full.row
            if (
                time_is_innermost
            ):  # Results follow the operand, so that a scan along the last axis copies nothing.
                results = [
                    (shape, (*strides[:-2], 1, extent.steps) if role is Role.SEQUENCE else strides)
                    for (shape, strides), (role, _) in zip(results, scan.results, strict=True)
                ]
            adjacent = not time_is_innermost and all(
                layout.row == STORED[scan.nodes[0].dtype].itemsize for layout in sequences
            )
            head: tuple[int, ...] = ScalarSplit.of(scan, extent, threads, adjacent)
            workspace_bytes = 0
        else:
            head = split = split_launch(self._program, self._target, extent, threads)
            workspace_bytes = split.group_tasks * split.group_bytes
            for matrix in self._program.matrices:
                layouts[matrix.operand] = with_reading(layouts[matrix.operand], matrix, self._target, extent)
        allocators = []
        for (role, _), dtype, (shape, strides) in zip(scan.results, scan.result_dtypes, results, strict=True):
            layouts.append(self._layout(role, dtype, strides, extent, False))
            allocators.append(memory.allocator(shape, strides, TORCH_DTYPES[dtype]))
        numbers = [*head, *(number for layout in layouts for number in layout)]
        takes_long = self._program is not None and is_long(self._program, self._target, extent)
        return _Plan(struct.pack(f"{len(numbers)}q", *numbers), workspace_bytes, allocators, takes_long)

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
