"""Emits a `Routine` for one row: a loop over its leading axes, round the code for one line or matrix."""

import contextlib
import math
from collections.abc import Callable

from anyorder._backends.cpu import last_axis, linear_algebra, sorting
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import Function, Register
from anyorder._backends.cpu.program import Routine, View
from anyorder._backends.cpu.row_products import bmm
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import Node, Op
from anyorder._ir.signatures import INVARIANT_ARGUMENT, ON_MATRICES

# Each takes the function, the target, the node, and an array for each of the routine's views.
_EMITTERS: dict[Op, Callable[..., None]] = {
    Op.ARGSORT: sorting.argsort,
    Op.GATHER: last_axis.gather,
    Op.SCATTER: last_axis.scatter,
    Op.OVERWRITE: last_axis.overwrite,
    Op.RECUR: last_axis.recur,
    Op.TAKE: last_axis.take,
    Op.BMM: bmm,
    Op.SOLVE: linear_algebra.solve,
    Op.CHOLESKY: linear_algebra.cholesky,
    Op.LOGDET: linear_algebra.determinant,
    Op.DETSIGN: linear_algebra.determinant,
}


def emit_routine(
    function: Function, target: Target, node: Node, work: Routine, address: Callable[[View], Register]
) -> None:
    arrays = [Array(address(view), view) for view in work.views]
    with contextlib.ExitStack() as nest:
        leading = node.shape[: -2 if node.op in ON_MATRICES else -1]
        indices = [nest.enter_context(function.loop(0, size)) for size in leading]
        for position in range(len(work.args) + 1):
            if position != INVARIANT_ARGUMENT.get(node.op):
                arrays[position] = arrays[position].at(*indices)
        _EMITTERS[node.op](function, target, node, *arrays)


def routine_cost(node: Node, work: Routine, target: Target) -> int:
    """A rough count of instructions."""
    first, lanes = work.args[0], Tile.of(target, work.args[0].buffer.dtype).lanes
    if node.op is Op.TAKE:
        return 2 * math.prod(node.shape) // lanes + 8 * math.prod(node.shape[:-1])
    if node.op is Op.BMM:
        return math.prod(first.shape) * node.shape[-1] // lanes + math.prod(node.shape) // 4 + 8
    if node.op in ON_MATRICES:
        return math.prod(first.shape) * (8 + 2 * (first.shape[-1] + node.shape[-1]) // lanes)
    if node.op is Op.ARGSORT:
        return math.prod(first.shape) * sorting.sorting_cost(first, work.target, target)
    return 4 * math.prod(work.args[-1].shape) + math.prod(node.shape) // lanes
