"""Branches, loops, `return` and `yield`."""

from typing import Any

from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, always, opcode
from anyorder._tracing.purity.errors import natively
from anyorder._tracing.purity.frames import RETURN, YIELD, Frame
from anyorder._tracing.purity.iteration import iterate, iterator_of
from anyorder._tracing.purity.operators import truth

# From 3.15 on an iterator has a second slot above it, in which CPython may count. Here it stays empty.
_HAS_COUNTER = VERSION >= (3, 15)
_ITERATOR = -2 if _HAS_COUNTER else -1


def _pop_jumps(test: str) -> str:
    return f"POP_JUMP_IF_{test} POP_JUMP_FORWARD_IF_{test} POP_JUMP_BACKWARD_IF_{test}"


def _jumps(frame: Frame, value: Any, target: int, when: bool) -> bool:
    """Whether to take a branch that jumps if `value` has the truth `when`."""
    if type(value) is bool:
        return value is when
    host, program = frame.watcher.host, frame.program
    if host.is_traced(value):
        must_jump = program.only_raises(frame.index + 1)
        if must_jump != program.only_raises(target) and not _may_be_caught(frame):
            host.assume(value, when == must_jump)
            return must_jump
    return truth(frame.watcher, value) is when


def _may_be_caught(frame: Frame | None) -> bool:
    """A `raise` that the user's code catches is a branch like any other, and no check."""
    while frame is not None:
        if not frame.program.is_library and set(frame.enclosing_handlers()) - {"WITH_EXCEPT_START"}:
            return True
        frame = frame.caller
    return False


@opcode("JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE JUMP_BACKWARD_NO_INTERRUPT")
def jump(frame: Frame, target: int) -> int:
    return target


@opcode(_pop_jumps("TRUE"))
def jump_if_true(frame: Frame, target: int) -> int | None:
    return target if _jumps(frame, frame.stack.pop(), target, True) else None


@opcode(_pop_jumps("FALSE"))
def jump_if_false(frame: Frame, target: int) -> int | None:
    return target if _jumps(frame, frame.stack.pop(), target, False) else None


@opcode(_pop_jumps("NONE"))
def jump_if_none(frame: Frame, target: int) -> int | None:
    return target if frame.stack.pop() is None else None


@opcode(_pop_jumps("NOT_NONE"))
def jump_unless_none(frame: Frame, target: int) -> int | None:
    return None if frame.stack.pop() is None else target


@opcode("JUMP_IF_TRUE_OR_POP", lambda instruction, program: (program.index_at(instruction.argval), True))
@opcode("JUMP_IF_FALSE_OR_POP", lambda instruction, program: (program.index_at(instruction.argval), False))
def jump_or_pop(frame: Frame, argument: tuple[int, bool]) -> int | None:
    if _jumps(frame, frame.stack[-1], *argument):
        return argument[0]
    frame.stack.pop()
    return None


def _looping(frame: Frame, iterable: Any) -> Any:
    return frame.watcher.looping(iterate(frame.watcher, iterable))


@opcode("GET_ITER", lambda instruction, _: _HAS_COUNTER and bool(instruction.arg))
@opcode("GET_YIELD_FROM_ITER", always(True))
def begin_loop(frame: Frame, delegates: bool) -> None:
    stack = frame.stack
    stack[-1] = iterator_of(frame.watcher, stack[-1]) if delegates else _looping(frame, stack[-1])
    if _HAS_COUNTER:
        stack.append(MISSING)


@opcode("FOR_ITER")
def advance(frame: Frame, end: int) -> int | None:
    stack = frame.stack
    if not frame.watcher.owns(stack[_ITERATOR]):  # A generator expression may leave GET_ITER to its frame.
        stack[_ITERATOR] = _looping(frame, stack[_ITERATOR])
    stack.append(natively(next, stack[_ITERATOR], MISSING))
    if stack[-1] is not MISSING:
        return None
    if VERSION < (3, 12):  # Later ones have an opcode for this.
        del stack[-2:]
    return end


@opcode("RETURN_VALUE")
def return_value(frame: Frame, _: None) -> int:
    return RETURN


@opcode("RETURN_CONST")
def return_constant(frame: Frame, value: Any) -> int:
    frame.stack.append(value)
    return RETURN


@opcode("RETURN_GENERATOR", when=VERSION >= (3, 15))
def pause_before_first_step(frame: Frame, _: None) -> int:
    frame.stack += None, None  # What it yields, and what the first `next` sends.
    return YIELD


@opcode("YIELD_VALUE")
def yield_value(frame: Frame, _: Any) -> int:
    return YIELD


def _resume(frame: Frame) -> bool:
    """Swaps the value that is sent for what the iterator beneath it yields (True) or returns (False)."""
    watcher, iterator, sent = frame.watcher, frame.stack[_ITERATOR - 1], frame.stack[-1]
    try:
        if sent is None:
            frame.stack[-1] = apply(watcher, next, (iterator,))
        else:
            frame.stack[-1] = apply(watcher, get_attribute(watcher, iterator, "send"), (sent,))
    except StopIteration as stop:
        watcher.screen(stop)
        frame.stack[-1] = stop.value
        return False
    return True


@opcode("SEND")
def send(frame: Frame, end: int) -> int | None:
    if _resume(frame):
        return None
    if VERSION < (3, 12):
        end_delegating(frame, None)
    return end


@opcode("END_SEND")
def end_delegating(frame: Frame, _: None) -> None:
    del frame.stack[_ITERATOR - 1 : -1]


@opcode("YIELD_FROM")
def yield_from(frame: Frame, _: None) -> int | None:
    if _resume(frame):
        frame.index -= 1  # It runs again when the generator is resumed.
        return YIELD
    end_delegating(frame, None)
    return None
