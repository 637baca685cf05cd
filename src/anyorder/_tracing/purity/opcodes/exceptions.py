"""`raise`, `try` and `with`. Python 3.10 keeps a stack of blocks, and three values for each exception."""

from typing import Any

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.calls import apply, bind_member, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, always, by_number, opcode
from anyorder._tracing.purity.errors import throw
from anyorder._tracing.purity.frames import Frame

_OLD = VERSION < (3, 11)
_CONTEXT_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def _instance(frame: Frame, error: Any) -> BaseException:
    if issubclass(type(error), type) and issubclass(error, BaseException):
        error = apply(frame.watcher, error, ())
    if not isinstance(error, BaseException):
        throw(TypeError("exceptions must derive from BaseException"))
    if frame.watcher.log.knows(error):
        frame.watcher.log.spoil("raises an exception that it did not make")
    if not isinstance(error, (Exception, GeneratorExit)):
        raise Unfusable(f"raises {type(error).__name__}")
    return error


def _being_handled(frame: Frame | None) -> BaseException | None:
    while frame is not None and frame.handled is None:
        frame = frame.caller
    return None if frame is None else frame.handled


@opcode("RAISE_VARARGS", by_number)
def raise_(frame: Frame, count: int) -> None:
    handled = _being_handled(frame)
    if count == 0:
        throw(RuntimeError("No active exception to reraise") if handled is None else handled)
    raised, *causes = frame.pop(count)
    error = _instance(frame, raised)
    for cause in causes:
        error.__cause__ = None if cause is None else _instance(frame, cause)
    if handled is not None and handled is not error:
        error.__context__ = handled
    throw(error)


@opcode("RERAISE", always(-2 if _OLD else -1))
def raise_again(frame: Frame, slot: int) -> None:
    throw(frame.stack[slot])


@opcode("PUSH_EXC_INFO")
def begin_handling(frame: Frame, _: None) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


@opcode("POP_EXCEPT")
def end_handling(frame: Frame, _: None) -> None:
    if _OLD:
        end_block(frame, None)
    frame.handled = frame.pop(3)[1] if _OLD else frame.stack.pop()


def _matches(cls: type, expected: Any) -> bool:
    options = expected if isinstance(expected, tuple) else (expected,)
    if not all(isinstance(option, type) and issubclass(option, BaseException) for option in options):
        throw(TypeError("catching classes that do not inherit from BaseException is not allowed"))
    return any(option in cls.__mro__ for option in options)


@opcode("CHECK_EXC_MATCH")
def check_match(frame: Frame, _: None) -> None:
    frame.watcher.log.examine(frame.stack[-1:])
    frame.stack[-1] = _matches(type(frame.stack[-2]), frame.stack[-1])


@opcode("JUMP_IF_NOT_EXC_MATCH")
def jump_unless_match(frame: Frame, target: int) -> int | None:
    frame.watcher.log.examine(frame.stack[-1:])
    return None if _matches(*frame.pop(2)) else target


@opcode("SETUP_FINALLY", when=_OLD)
def begin_block(frame: Frame, target: int) -> None:
    frame.blocks += ((target, len(frame.stack)),)


@opcode("POP_BLOCK", when=_OLD)
def end_block(frame: Frame, _: None) -> None:
    frame.blocks = frame.blocks[:-1]


def _context_method(frame: Frame, context: Any, name: str) -> Any:
    member = frame.watcher.classes[type(context)][name]
    if member is MISSING:
        throw(TypeError(f"{type(context).__name__!r} object is not a context manager"))
    return bind_member(frame.watcher, member, context, type(context))


@opcode("BEFORE_WITH", always(None))
@opcode("SETUP_WITH", when=_OLD)
def enter(frame: Frame, target: int | None) -> None:
    context = frame.stack[-1]
    frame.stack[-1] = _context_method(frame, context, "__exit__")
    entered = call_special(frame.watcher, context, "__enter__")
    if target is not None:
        begin_block(frame, target)
    frame.stack.append(entered)


@opcode("LOAD_SPECIAL", lambda instruction, _: _CONTEXT_METHODS[instruction.arg or 0])
def load_context_method(frame: Frame, name: str) -> None:
    frame.stack[-1:] = _context_method(frame, frame.stack[-1], name), MISSING


@opcode("WITH_EXCEPT_START", always(-7 if _OLD else -4 if VERSION < (3, 14) else -5))
def exit_with_exception(frame: Frame, slot: int) -> None:
    error = frame.stack[-2 if _OLD else -1]
    frame.stack.append(apply(frame.watcher, frame.stack[slot], (type(error), error, error.__traceback__)))
