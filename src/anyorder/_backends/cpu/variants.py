"""The ways to run one scan. Each is lowered when a launch first weighs it, and compiled when one takes it."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from anyorder._backends import forks
from anyorder._backends.cpu.driver import kernel_module
from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.limits import check_limits
from anyorder._backends.cpu.lowering import lower
from anyorder._backends.cpu.prefetching import first_uses
from anyorder._backends.cpu.program import Space
from anyorder._backends.cpu.runtime import load_runtime
from anyorder._backends.cpu.split import (
    LARGEST_CACHED_ROW,
    Split,
    bytes_of_a_row,
    cost_of_row_work,
    split_launch,
)
from anyorder._backends.cpu.target import MachineCode, Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._backends.kernel import Extent, Unsupported
from anyorder._ir.limits import MOST_COMPILED_OPS
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Scan
from anyorder._transforms.bundles import bundle
from anyorder._transforms.parts import Independence, independence, one_part
from anyorder._transforms.schedule import schedule
from anyorder._transforms.slices import push_slices
from anyorder._transforms.sweeps import for_sweeps

Entry = Callable[[object, bytes], None]
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)

# A bundle of a larger value would not stay in the L1 cache.
_LARGEST_BUNDLED_VALUE = 512
# Costs are rough, so another variant must promise this much to be worth compiling.
_LEAST_GAIN = 1.15
_LEAST_COST = 20_000  # A shorter launch spends longer in Python than in its kernel.
# A tiny body waits on memory, where many rows that lie apart would push one another out of the cache.
_ROWS_APART = 4
_MOST_PARTS = 256


class Parts(NamedTuple):
    """A launch takes each part of an independent axis as a group."""

    number: int
    # For each operand and result, counted from the end. Each part has its own copy of a result with none.
    axes: list[int | None]
    shares: set[int]  # The positions of the results whose copies are to be summed. Other copies are equal.
    wholes: list[Shape]  # For each operand and result, the shape that it is cut from.


class Variant:
    def __init__(self, scan: Scan, target: Target, bundle: int = 1, parts: Parts | None = None) -> None:
        self.program = program = lower(schedule(scan), target, bundle, parts.wholes if parts else ())
        program.row_cost = cost_of_row_work(program, target)
        program.streamed_bytes = sum(size for _, size in first_uses(program).values())
        self.parts, self.target = parts, target
        self._code: MachineCode | None = None
        self.matrices = {matrix.operand for matrix in program.matrices}
        views = [view for stage in program.stages for work in stage.row_work for view in work.views]
        # Packing takes any strides. Loops need each value dense.
        self.only_packed = self.matrices - {v.buffer.start for v in views if v.buffer.space is Space.TENSOR}

    def own_extent(self, extent: Extent) -> Extent:
        return extent._replace(groups=self.parts.number) if self.parts else extent

    def entry(self) -> Entry:
        """An exception between two of llvmlite's calls could leave its lock held, or free an object twice."""
        if self._code is None:
            with forks.compiling:
                off_main_thread(self._compile)
        return self._entry

    def _compile(self) -> None:
        if self._code is None:
            module = kernel_module(self.program, self.target, functools.partial(load_runtime, self.target))
            code = MachineCode(self.target, module)
            self._entry: Entry = _ENTRY(code.address("run"))
            self._code = code


class Variants:
    def __init__(self, scan: Scan, target: Target) -> None:
        self.scan, self.target = for_sweeps(push_slices(scan)), target
        self._plain = Variant(self.scan, target)
        self._bundled: dict[int, Variant | None] = {}
        self._parted: dict[int, Variant] = {}
        self._independence = independence(self.scan)

    def cheapest(self, extent: Extent, threads: int, rows_apart: bool) -> tuple[Variant, Split]:
        cost, split = split_launch(self._plain.program, self.target, extent, threads)
        if cost < _LEAST_COST:
            return self._plain, split
        offers: list[tuple[float, Variant, Split]] = [(cost, self._plain, split)]
        for other in (self._in_bundles(extent.batch, rows_apart), self._in_parts(extent, threads)):
            if other is not None:
                cost, split = split_launch(other.program, self.target, other.own_extent(extent), threads)
                offers.append((cost * _LEAST_GAIN, other, split))
        return min(offers, key=lambda offer: offer[0])[1:]

    def _in_parts(self, extent: Extent, threads: int) -> Variant | None:
        """Enough parts for each to stay in the cache, and for threads that too few rows would leave idle."""
        found = self._independence
        if found is None or extent.groups is not None:
            return None
        tasks = threads if extent.batch < 2 * threads and extent.batch % threads else 1
        fewest = -(-bytes_of_a_row(self._plain.program) // LARGEST_CACHED_ROW)
        numbers = [n for n in range(1, min(found.size, _MOST_PARTS) + 1) if found.size % n == 0]
        number = min([n for n in numbers if n >= fewest] or numbers[-1:], key=lambda n: -(-n // tasks) / n)
        if number > 1 and number not in self._parted:
            self._parted[number] = self._cut(found, number)
        return self._parted.get(number)

    def _cut(self, found: Independence, number: int) -> Variant:
        scan = self.scan
        ports = [*range(len(scan.inputs)), *(result.node for result in scan.results)]
        shares = {position for position, result in enumerate(scan.results) if result.node in found.shares}
        axes = [found.axes[i] - len(scan.nodes[i].shape) if i in found.axes else None for i in ports]
        parts = Parts(number, axes, shares, [scan.nodes[i].shape for i in ports])
        return Variant(one_part(scan, found, number), self.target, parts=parts)

    def _in_bundles(self, batch: int, rows_apart: bool) -> Variant | None:
        nodes = self.scan.nodes
        if batch == 1 or max(math.prod(node.shape) for node in nodes) > _LARGEST_BUNDLED_VALUE:
            return None
        is_single = any(node.dtype is DType.FLOAT32 for node in nodes)
        rows = Tile.of(self.target, DType.FLOAT32 if is_single else DType.FLOAT64).lanes
        rows = min(rows, 1 << batch.bit_length() - 1)
        if rows_apart and self._plain.program.is_tiny:
            rows = min(rows, _ROWS_APART)
        if rows not in self._bundled:
            scan = bundle(self.scan, rows)
            self._bundled[rows] = (
                Variant(scan, self.target, rows) if scan and _is_within_limits(scan) else None
            )
        return self._bundled[rows]


def _is_within_limits(scan: Scan) -> bool:
    try:
        check_limits(scan)
    except Unsupported:
        return False
    return len(scan.nodes) <= MOST_COMPILED_OPS
