"""The ways to run one scan. Each is lowered when a launch first weighs it, and compiled when one takes it."""

import ctypes
import functools
import math
from collections.abc import Callable

from anyorder._backends import forks
from anyorder._backends.cpu.driver import kernel_module
from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.limits import check_limits
from anyorder._backends.cpu.lowering import lower
from anyorder._backends.cpu.program import Program, Space
from anyorder._backends.cpu.runtime import load_runtime
from anyorder._backends.cpu.split import Split, split_launch
from anyorder._backends.cpu.target import MachineCode, Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._backends.kernel import Extent, Unsupported
from anyorder._ir.limits import MOST_COMPILED_OPS
from anyorder._ir.ops import DType
from anyorder._ir.scan import Scan
from anyorder._transforms.bundles import bundle
from anyorder._transforms.schedule import schedule
from anyorder._transforms.slices import push_slices

Entry = Callable[[object, bytes], None]
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)

# A bundle of a larger value would not stay in the L1 cache.
_LARGEST_BUNDLED_VALUE = 512
# Costs are rough, so another variant must promise this much to be worth compiling.
_LEAST_GAIN = 1.3
# A tiny body waits on memory, where many rows that lie apart would push one another out of the cache.
_ROWS_APART = 4


class Variant:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self._target = program, target
        self._code: MachineCode | None = None
        self.matrices = {matrix.operand for matrix in program.matrices}
        views = [view for stage in program.stages for work in stage.row_work for view in work.views]
        # Packing takes any strides. Loops need each value dense.
        self.only_packed = self.matrices - {v.buffer.start for v in views if v.buffer.space is Space.TENSOR}

    def entry(self) -> Entry:
        """An exception between two of llvmlite's calls could leave its lock held, or free an object twice."""
        if self._code is None:
            with forks.compiling:
                off_main_thread(self._compile)
        return self._entry

    def _compile(self) -> None:
        if self._code is None:
            module = kernel_module(self.program, self._target, functools.partial(load_runtime, self._target))
            code = MachineCode(self._target, module)
            self._entry: Entry = _ENTRY(code.address("run"))
            self._code = code


class Variants:
    def __init__(self, scan: Scan, target: Target) -> None:
        self.scan, self.target = push_slices(scan), target
        self._bundled: dict[int, Variant | None] = {}
        self._plain = Variant(lower(schedule(self.scan), target), target)

    def cheapest(self, extent: Extent, threads: int, rows_apart: bool) -> tuple[Variant, Split]:
        cost, split = split_launch(self._plain.program, self.target, extent, threads)
        other = self._in_bundles(extent.batch, rows_apart)
        if other is not None:
            other_cost, other_split = split_launch(other.program, self.target, extent, threads)
            if other_cost * _LEAST_GAIN < cost:
                return other, other_split
        return self._plain, split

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
            fits = scan is not None and _is_within_limits(scan)
            self._bundled[rows] = (
                Variant(lower(schedule(scan), self.target, rows), self.target) if scan and fits else None
            )
        return self._bundled[rows]


def _is_within_limits(scan: Scan) -> bool:
    try:
        check_limits(scan)
    except Unsupported:
        return False
    return len(scan.nodes) <= MOST_COMPILED_OPS
