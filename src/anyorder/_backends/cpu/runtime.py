"""The routines that all kernels of one dtype share: the product, packing a matrix, and adding up totals."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyorder._backends.cpu.arithmetic import transposed
from anyorder._backends.cpu.llvm import INT, POINTER, Function, Module, Operand, Register, Variable
from anyorder._backends.cpu.products import define_product
from anyorder._backends.cpu.target import MachineCode, Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import DType


class Runtime(NamedTuple):
    """Addresses."""

    product: int
    pack: int
    add_up: int


Runtimes = Callable[[DType], Runtime]


def runtime_module(target: Target, dtype: DType) -> Module:
    module, tile = Module(), Tile.of(target, dtype)
    define_product(module, target, tile)
    _define_pack(module, tile)
    _define_add_up(module, tile)
    return module


# Kernels hold bare addresses, so this code is never unloaded, not even the loser's when two threads race.
_loaded: list[MachineCode] = []


@functools.cache
def load_runtime(target: Target, dtype: DType) -> Runtime:
    code = MachineCode(target, runtime_module(target, dtype))
    _loaded.append(code)
    return Runtime(*map(code.address, Runtime._fields))


def _define_pack(module: Module, tile: Tile) -> None:
    """Copies the panels from `first` to `last` of a matrix with any steps, in bytes, into `Tile`'s layout."""
    function = module.function("pack", [POINTER, POINTER] + [INT] * 7)
    packed, source, depth, width, depth_step, column_step, panel_width, first, last = function.parameters
    lanes, itemsize = tile.lanes, tile.itemsize
    row_bytes = panel_width * itemsize
    with function.loop(first, last) as panel:
        target = packed + panel * depth * row_bytes
        origin = source + panel * panel_width * column_step
        columns = (width - panel * panel_width).at_most(panel_width)
        whole = columns // lanes * lanes
        # The corner that whole vectors have covered.
        done_depth, done_columns = Variable(function.const(0)), Variable(function.const(0))
        with function.when(column_step.equals(itemsize)):
            with function.loop(0, depth) as k, function.loop(0, whole * itemsize, lanes * itemsize) as at:
                (target + (k * row_bytes + at)).store((origin + (k * depth_step + at)).load(tile.vector))
            done_depth.set(depth)
            done_columns.set(whole)
        with function.when(depth_step.equals(itemsize) & column_step.differs(itemsize)):
            done_depth.set(depth // lanes * lanes)
            done_columns.set(whole)
            with function.loop(0, whole, lanes) as column, function.loop(0, done_depth.get(), lanes) as k:
                corner = origin + (column * column_step + k * itemsize)
                square = [(corner + column_step * lane).load(tile.vector) for lane in range(lanes)]
                corner = target + (k * row_bytes + column * itemsize)
                for lane, row in enumerate(transposed(square)):
                    (corner + row_bytes * lane).store(row)
        with function.loop((done_columns.get() < columns).select(0, done_depth.get()), depth) as k:
            row, origin_row = target + k * row_bytes, origin + k * depth_step
            with function.when(whole < columns):
                (row + whole * itemsize).store(function.const(0, tile.vector))
            with function.loop((k < done_depth.get()).select(done_columns.get(), 0), columns) as column:
                (row + column * itemsize).store((origin_row + column * column_step).load(tile.scalar))


def call_add_up(
    function: Function,
    runtime: Runtime,
    result: Register,
    source: Register,
    width: int,
    *,
    accumulate: bool,
    rows: Sequence[Operand],
    copies: Operand,
    copy_step: Operand,
) -> None:
    """Sums `copies` matrices, in order, into a range of rows of another."""
    function.call(
        function.linked(runtime.add_up), [result, source, width, copies, copy_step, accumulate, *rows]
    )


def _define_add_up(module: Module, tile: Tile) -> None:
    function = module.function("add_up", [POINTER, POINTER] + [INT] * 6)
    result, source, width, copies, copy_step, accumulate, first, last = function.parameters
    whole = width // tile.lanes * tile.lanes
    with function.loop(first, last) as row:
        target, origin = (start + row * width * tile.itemsize for start in (result, source))
        for type, start, stop in ((tile.vector, function.const(0), whole), (tile.scalar, whole, width)):
            with function.loop(start * tile.itemsize, stop * tile.itemsize, type.lanes * tile.itemsize) as at:
                total = Variable((origin + at).load(type))
                with function.loop(1, copies) as copy:
                    total.set(total.get() + (origin + (at + copy * copy_step)).load(type))
                with function.when(accumulate.differs(0)):
                    total.set(total.get() + (target + at).load(type))
                (target + at).store(total.get())
