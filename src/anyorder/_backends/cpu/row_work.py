"""Emits one row's loops and routines, in place or as functions of their own."""

from collections.abc import Callable, Sequence

from anyorder._backends.cpu.llvm import POINTER, Function, Register
from anyorder._backends.cpu.loops import LoopEmitter
from anyorder._backends.cpu.places import GroupTask
from anyorder._backends.cpu.program import Buffer, Loop, Routine, Space, View
from anyorder._backends.cpu.routines import emit_routine

# LLVM's time grows faster than the number of loops in a function, so a large program is cut into several.
_MOST_LOOPS_IN_PLACE = 48
_LOOPS_PER_FUNCTION = 6

Work = Sequence[Loop | Routine]
# A tensor, by its position, or a space of the workspace.
Base = int | Space


def emit_row_work(task: GroupTask, work: Work, start_of: Callable[[Base], Register]) -> None:
    if sum(len(stage.row_work) for stage in task.program.stages) <= _MOST_LOOPS_IN_PLACE:
        _emit(task.function, task, work, start_of)
        return
    module = task.function.module
    for first in range(0, len(work), _LOOPS_PER_FUNCTION):
        part = work[first : first + _LOOPS_PER_FUNCTION]
        bases = list(dict.fromkeys(_base(view.buffer) for each in part for view in each.views))
        callee = module.function(f"part_{len(module.functions)}", [POINTER] * len(bases), "noinline")
        _emit(callee, task, part, dict(zip(bases, callee.parameters, strict=True)).__getitem__)
        task.function.call(callee.name, list(map(start_of, bases)))


def _base(buffer: Buffer) -> Base:
    return buffer.start if buffer.space is Space.TENSOR else buffer.space


def _emit(function: Function, task: GroupTask, work: Work, start_of: Callable[[Base], Register]) -> None:
    nodes = task.program.scan.nodes

    def address(view: View) -> Register:
        start = 0 if view.buffer.space is Space.TENSOR else view.buffer.start
        return start_of(_base(view.buffer)) + (start + view.offset * view.itemsize)

    for each in work:
        if isinstance(each, Loop):
            LoopEmitter(function, task.target, nodes, each).emit(address)
        else:
            emit_routine(function, task.target, nodes[each.node], each, address)
