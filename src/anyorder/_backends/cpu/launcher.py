"""Calls a compiled kernel on tensors."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


class _Plan(NamedTuple):
    variant: Variant  # It owns the machine code.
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

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        return self._prepared(operands, extent, 0)(operands)

    def prepared(self, operands: Sequence[Tensor | None], extent: Extent, rows_first: int) -> Prepared:
        return self._prepared(operands, extent, rows_first)

    def _prepared(self, operands: Sequence[Tensor | None], extent: Extent, rows_first: int) -> Prepared:
        rows_apart = rows_first > 0 or has_rows_apart(self._scan, operands)
        variant, split = self._variants.cheapest(extent, thread_count(), rows_apart)
        copiers = {
            index: self._copier(index, operand)
            for index, operand in enumerate(operands)
            if operand is not None
            and index not in variant.only_packed
            and not self._is_readable(index, operand)
        }
        if not copiers:
            return self._launcher(self._plan(variant, split, operands, extent, rows_first))

        def copied(operands: Sequence[Any]) -> list[Tensor | None]:
            return [copiers[at](x) if at in copiers else x for at, x in enumerate(operands)]

        launch = self._prepared(copied(operands), extent, rows_first)
        return lambda operands: launch(copied(operands))

    def _launcher(self, plan: _Plan) -> Prepared:
        _, run, text, workspace_bytes, allocators, is_long, merges = plan
        zeros, pack_pointers, take_workspace = self._zeros_address, self._pack_pointers, memory.workspace

        def launch(operands: Sequence[Tensor | None]) -> list[Tensor]:
            results, pointers = [], []
            for operand in operands:
                pointers.append(zeros if operand is None else operand.data_ptr())
            for allocate in allocators:
                results.append(result := allocate())
                pointers.append(result.data_ptr())
            if is_long:
                self._run_interruptibly(plan, pointers, (*operands, *results))
            else:
                workspace = take_workspace(workspace_bytes)
                run(text, pack_pointers(workspace.address, *pointers))
            for position, merge in merges:
                results[position] = merge(results[position])
            return results

        return launch

    def _run_interruptibly(self, plan: _Plan, pointers: list[int], tensors: Sequence[Tensor | None]) -> None:
        text = ctypes.create_string_buffer(plan.text)

        def run(kept_alive: object = tensors) -> None:
            workspace = memory.Block.allocate(plan.workspace_bytes)
            plan.run(text, self._pack_pointers(workspace.address, *pointers))

        off_main_thread(run, lambda: struct.pack_into("q", text, 8 * Split._fields.index("is_cancelled"), 1))

    def _is_readable(self, index: int, operand: Tensor) -> bool:
        shape = self._scan.inputs[index].shape
        strides = zip(
            shape, operand.stride()[operand.dim() - len(shape) :], dense_strides(shape), strict=True
        )
        return all(size == 1 or actual == dense for size, actual, dense in strides)

    def _copier(self, index: int, operand: Tensor) -> Callable[[Tensor], Tensor]:
        """Makes a copy in which each value is dense. An axis that only repeats is not copied out."""
        leading = operand.stride()[: operand.dim() - len(self._scan.inputs[index].shape)]
        whole, strides = tuple(operand.shape), operand.stride()
        once = tuple([1 if axis < len(leading) and not leading[axis] else n for axis, n in enumerate(whole)])
        allocate = memory.allocator(once, dense_strides(once), operand.dtype)
        if once == whole:
            return lambda x: allocate().copy_(x.detach())
        return lambda x: allocate().copy_(x.detach().as_strided(once, strides)).expand(whole)

    def _plan(
        self,
        variant: Variant,
        split: Split,
        operands: Sequence[Tensor | None],
        extent: Extent,
        rows_first: int,
    ) -> _Plan:
        places = Layouts(self._scan, variant, extent)
        outputs = places.of_results(has_rows_apart(self._scan, operands), rows_first)
        layouts = [places.of_operand(*pair) for pair in enumerate(operands)] + [out.layout for out in outputs]
        numbers = [*split, *(number for layout in layouts for number in layout)]
        return _Plan(
            variant,
            variant.entry(),
            struct.pack(f"{len(numbers)}q", *numbers),
            split.group_tasks * split.group_bytes,
            [output.allocate for output in outputs],
            is_long(variant.program, variant.target, variant.own_extent(extent)),
            [(position, output.merge) for position, output in enumerate(outputs) if output.merge],
        )
