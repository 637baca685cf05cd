"""Calls a compiled kernel on tensors."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from anyorder._backends.cpu import memory
from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.layouts import Layouts, Merge, has_rows_apart
from anyorder._backends.cpu.program import dense_strides
from anyorder._backends.cpu.split import Split, is_long
from anyorder._backends.cpu.threads import thread_count
from anyorder._backends.cpu.variants import Entry, Variant, Variants
from anyorder._backends.kernel import Extent, Prepared
from anyorder._ir.scan import Scan

_MOST_PLANS = 64


class _Plan(NamedTuple):
    variant: Variant  # It owns the machine code.
    extent: Extent
    threads: int
    run: Entry
    text: bytes
    workspace_bytes: int
    allocators: list[Callable[[], Tensor]]  # One for each result.
    is_long: bool
    merges: list[tuple[int, Merge]]  # By the position of a result.


class CpuKernel:
    def __init__(self, scan: Scan, variants: Variants) -> None:
        self._scan, self._variants = scan, variants
        self._pack_pointers = struct.Struct(f"{1 + len(scan.inputs) + len(scan.results)}Q").pack
        largest_carry = max((math.prod(scan.inputs[carry].shape) for carry in scan.carries), default=0)
        self._zeros = ctypes.create_string_buffer(largest_carry * 8)
        self._zeros_address = ctypes.addressof(self._zeros)
        # By sizes and strides: a plan, or the operands that must be copied first.
        self._plans: dict[object, _Plan | list[int]] = {}

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        plan = self._plan_for(operands, extent)
        if isinstance(plan, list):
            return self(
                [self._gathered(i, x) if x is not None and i in plan else x for i, x in enumerate(operands)],
                extent,
            )
        return self._run(plan, operands)

    def prepared(self, operands: Sequence[Tensor | None], extent: Extent) -> Prepared | None:
        plan = self._plan_for(operands, extent)
        return None if isinstance(plan, list) else functools.partial(self._run, plan)

    def _plan_for(self, operands: Sequence[Tensor | None], extent: Extent) -> _Plan | list[int]:
        threads = thread_count()
        key = (extent, threads, *[operand if operand is None else operand.stride() for operand in operands])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(operands, extent, threads)
        return plan

    def _run(self, plan: _Plan, operands: Sequence[Tensor | None]) -> list[Tensor]:
        if plan.threads != thread_count():
            return self(operands, plan.extent)
        zeros, results = self._zeros_address, [allocate() for allocate in plan.allocators]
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
        source = operand.detach()[once]
        shape = tuple(source.shape)
        return (
            memory.allocator(shape, dense_strides(shape), source.dtype)().copy_(source).expand(operand.shape)
        )

    def _plan(self, operands: Sequence[Tensor | None], extent: Extent, threads: int) -> _Plan | list[int]:
        rows_apart = has_rows_apart(self._scan, operands)
        variant, split = self._variants.cheapest(extent, threads, rows_apart)
        scattered = [
            index
            for index, operand in enumerate(operands)
            if index not in variant.only_packed and not self._is_readable(index, operand)
        ]
        if scattered:
            return scattered
        places = Layouts(self._scan, variant, extent)
        outputs = places.of_results(rows_apart)
        layouts = [places.of_operand(*pair) for pair in enumerate(operands)] + [out.layout for out in outputs]
        numbers = [*split, *(number for layout in layouts for number in layout)]
        return _Plan(
            variant,
            extent,
            threads,
            variant.entry(),
            struct.pack(f"{len(numbers)}q", *numbers),
            split.group_tasks * split.group_bytes,
            [output.allocate for output in outputs],
            is_long(variant.program, variant.target, variant.own_extent(extent)),
            [(position, output.merge) for position, output in enumerate(outputs) if output.merge],
        )
