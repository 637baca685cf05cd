"""Emits one row's loops and last-axis ops, in place or as functions of their own."""

from collections.abc import Callable, Sequence

from anyorder._backends.cpu.last_axis import emit_last_axis_op
from anyorder._backends.cpu.llvm import POINTER, Function, Register
from anyorder._backends.cpu.loops import LoopEmitter
from anyorder._backends.cpu.places import GroupTask
from anyorder._backends.cpu.program import Buffer, LastAxisOp, Loop, Space
from anyorder._backends.cpu.target import Target

# LLVM's time grows faster than the number of loops in a function, so a large program is cut into several.
_MOST_LOOPS_IN_PLACE = 48
_LOOPS_PER_FUNCTION = 6

Work = Sequence[Loop | LastAxisOp]
# A tensor, by its position, or a space of the workspace.
Base = int | Space


def emit_row_work(task: GroupTask, target: Target, work: Work, start_of: Callable[[Base], Register]) -> None:
    if sum(len(stage.row_work) for stage in task.program.stages) <= _MOST_LOOPS_IN_PLACE:
        _emit(task.function, task, target, work, start_of)
        return
    module = task.function.module
    for first in range(0, len(work), _LOOPS_PER_FUNCTION):
        part = work[first : first + _LOOPS_PER_FUNCTION]
        bases = list(dict.fromkeys(_base(view.buffer) for each in part for view in each.views))
        callee = module.function(f"part_{len(module.functions)}", [POINTER] * len(bases), "noinline")
        _emit(callee, task, target, part, dict(zip(bases, callee.parameters, strict=True)).__getitem__)
        task.function.call(callee.name, list(map(start_of, bases)))


def _base(buffer: Buffer) -> Base:
    return buffer.start if buffer.space is Space.TENSOR else buffer.space


def _emit(
    function: Function, task: GroupTask, target: Target, work: Work, start_of: Callable[[Base], Register]
) -> None:
    tile, nodes = task.tile, task.program.scan.nodes

    def address(buffer: Buffer) -> Register:
        return start_of(_base(buffer)) + (0 if buffer.space is Space.TENSOR else buffer.start * tile.itemsize)

    loops = LoopEmitter(function, target, tile, nodes, address)
    for each in work:
        if isinstance(each, Loop):
            loops.emit(each)
        else:
            emit_last_axis_op(function, tile, nodes[each.node], each, address)
