"""Emits the work of one stage on one row, in place or as functions of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyorder._backends.cpu.arithmetic import fill
from anyorder._backends.cpu.llvm import Function, Register
from anyorder._backends.cpu.loops import LoopEmitter
from anyorder._backends.cpu.places import GroupTask
from anyorder._backends.cpu.program import (
    Buffer,
    Clear,
    Loop,
    Program,
    Routine,
    RowWork,
    Space,
    Transfer,
    View,
)
from anyorder._backends.cpu.routines import emit_routine
from anyorder._backends.cpu.staging import emit_staging

# LLVM's time grows faster than the number of loops in a function, so a large program is cut into several.
_MOST_LOOPS_IN_PLACE = 48
_LOOPS_PER_FUNCTION = 6


class RowStep(NamedTuple):
    tensor: int


@dataclass(frozen=True)
class NextStep:
    tensor: int


# What addresses are made from: a tensor's position, a space of the workspace, or a step between rows.
Base = int | Space | RowStep | NextStep
# Stack memory that stands for some buffers of the workspace, by their space and start.
Slots = Mapping[tuple[Space, int], Register]


def is_in_place(program: Program) -> bool:
    return sum(len(stage.row_work) for stage in program.stages) <= _MOST_LOOPS_IN_PLACE


def emit_row_work(
    task: GroupTask, work: Sequence[RowWork], value_of: Callable[[Base], Register], slots: Slots
) -> None:
    if is_in_place(task.program):
        _emit(task.function, task, work, value_of, slots)
        return
    module = task.function.module
    for first in range(0, len(work), _LOOPS_PER_FUNCTION):
        part = work[first : first + _LOOPS_PER_FUNCTION]
        bases = list(dict.fromkeys(base for each in part for base in _bases(each)))
        args = list(map(value_of, bases))
        callee = module.function(f"part_{len(module.functions)}", [arg.type for arg in args], "noinline")
        _emit(callee, task, part, dict(zip(bases, callee.parameters, strict=True)).__getitem__, {})
        task.function.call(callee.name, args)


def _bases(work: RowWork) -> list[Base]:
    bases = [_base(view.buffer) for view in work.views]
    return [*bases, work.tensor, RowStep(work.tensor)] if isinstance(work, Transfer) else bases


def _base(buffer: Buffer) -> Base:
    if buffer.space is Space.AHEAD:
        return NextStep(buffer.start)
    return buffer.start if buffer.space is Space.TENSOR else buffer.space


def _emit(
    function: Function,
    task: GroupTask,
    work: Sequence[RowWork],
    value_of: Callable[[Base], Register],
    slots: Slots,
) -> None:
    program, nodes = task.program, task.program.scan.nodes

    def address(view: View) -> Register:
        buffer, offset = view.buffer, view.offset * view.itemsize
        if slot := slots.get((buffer.space, buffer.start)):
            return slot + offset
        base = _base(buffer)
        return value_of(base) + (offset + (buffer.start if isinstance(base, Space) else 0))

    for each in work:
        if isinstance(each, Loop):
            LoopEmitter(function, task.target, nodes, each).emit(address)
        elif isinstance(each, Routine):
            emit_routine(function, task.target, nodes[each.node], each, address)
        elif isinstance(each, Clear):
            view = each.target
            fill(address(view), task.tile(view.buffer).vector, math.prod(view.shape), 0)
        else:
            tensor, view = each
            places = address(view), value_of(tensor), value_of(RowStep(tensor))
            emit_staging(view.buffer, program.bundle, *places, inwards=tensor < program.operands)
