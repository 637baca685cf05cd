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
from anyorder._ir.ops import Shape
from anyorder._ir.scan import Role, Scan

_MOST_PLANS = 64


class _Plan(NamedTuple):
    run: Entry
    text: bytes
    workspace_bytes: int
    allocators: list[Callable[[], Tensor]]  # One for each result.
    is_long: bool
    merges: Sequence[tuple[int, Callable[[Tensor], Tensor]]]  # For the results of which each part has a copy.


class CpuKernel:
    def __init__(self, scan: Scan, variants: Variants) -> None:
        self._scan, self._variants = scan, variants
        self._ports = [(role, dtype) for role, _, dtype in scan.inputs]
        self._ports += zip([role for role, _ in scan.results], scan.result_dtypes, strict=True)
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
        for position, merge in plan.merges:
            results[position] = merge(results[position])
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
        extent, parts, layouts, allocators, merges = variant.own_extent(extent), variant.parts, [], [], []
        for index, operand in enumerate(operands):
            strides = (
                None if operand is None else _with_parts(operand.shape, operand.stride(), variant, index)
            )
            layouts.append(self._layout(variant, index, strides, extent))
        for matrix in variant.program.matrices:
            layouts[matrix.operand] = with_reading(layouts[matrix.operand], matrix, target, extent)
        # Results of single numbers follow the operand, so that a scan along the last axis copies nothing.
        is_turned = rows_apart and not any(node.shape for node in scan.nodes)
        for position, shape in enumerate(scan.result_shapes(extent.steps, extent.batch)):
            tensor = len(operands) + position
            is_cut = parts is not None and parts.axes[tensor] is not None
            shape = shape if is_cut else extent.group_axis + shape
            strides = dense_strides(shape)
            if is_turned and scan.results[position].role is Role.SEQUENCE:
                strides = (*strides[:-2], 1, extent.steps)
            if parts and not is_cut:
                merges.append((position, _sum_of_copies if position in parts.shares else _first_copy))
            allocators.append(memory.allocator(shape, strides, TORCH_DTYPES[scan.result_dtypes[position]]))
            strides = _with_parts(shape, strides, variant, tensor) if is_cut else strides
            layouts.append(self._layout(variant, tensor, strides, extent))
        numbers = [*split, *(number for layout in layouts for number in layout)]
        text, takes_long = struct.pack(f"{len(numbers)}q", *numbers), is_long(variant.program, target, extent)
        return _Plan(
            variant.entry(), text, split.group_tasks * split.group_bytes, allocators, takes_long, merges
        )

    def _has_rows_apart(self, operands: Sequence[Tensor | None]) -> bool:
        """Whether steps lie closer together than rows, in the first sequence that varies with both."""
        for position in self._scan.positions[Role.SEQUENCE]:
            operand, rank = operands[position], len(self._scan.inputs[position].shape)
            step, row = (0, 0) if operand is None else operand.stride()[-rank - 2 :][:2]
            if step and row:
                return step < row
        return False

    def _layout(self, variant: Variant, tensor: int, strides: Shape | None, extent: Extent) -> Layout:
        if strides is None:
            return Layout()
        role, dtype = self._ports[tensor]
        steps = [stride * STORED[dtype].itemsize for stride in strides]
        group = 0 if extent.groups is None else steps.pop(0)
        if tensor in variant.matrices:
            return Layout(0, group, steps[-2], steps[-1], steps[0])
        if role is not Role.SEQUENCE:
            return Layout(0, group, 0, 0 if role is Role.INVARIANT else steps[0])
        if self._scan.reverse:
            return Layout((extent.steps - 1) * steps[0], group, -steps[0], steps[1])
        return Layout(0, group, steps[0], steps[1])


def _with_parts(shape: Sequence[int], strides: Shape, variant: Variant, tensor: int) -> Shape:
    """The strides, after the one from part to part if the launch has parts."""
    if variant.parts is None:
        return strides
    axis = variant.parts.axes[tensor]
    return (0 if axis is None else strides[axis] * shape[axis] // variant.parts.number, *strides)


def _sum_of_copies(copies: Tensor) -> Tensor:
    return copies.sum(0)


def _first_copy(copies: Tensor) -> Tensor:
    return copies[0].clone()
