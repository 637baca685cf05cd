"""Making functions, and calling them."""

from types import FunctionType
from typing import Any

from anyorder._tracing.purity.calls import NO_KEYWORDS, apply
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, by_number, opcode
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.purity.iteration import items_of

_DEFAULTS, _KEYWORD_DEFAULTS, _ANNOTATIONS, _CLOSURE, _ANNOTATE = 1, 2, 4, 8, 16
_ATTRIBUTES = {
    _DEFAULTS: "__defaults__",
    _KEYWORD_DEFAULTS: "__kwdefaults__",
    _ANNOTATIONS: "__annotations__",
    _ANNOTATE: "__annotate__",
}
# From 3.11 on a callee takes two slots. The other is empty, or holds the first argument.
_HAS_TWO_SLOTS = VERSION >= (3, 11)


@opcode("CALL CALL_FUNCTION CALL_METHOD", by_number)
def call(frame: Frame, count: int) -> None:
    stack = frame.stack
    start = len(stack) - count - 1
    if _HAS_TWO_SLOTS:
        start -= 1
        if stack[start] is MISSING:
            del stack[start]
        elif stack[start + 1] is MISSING:
            del stack[start + 1]
    kwargs, names = NO_KEYWORDS, frame.keywords
    if names:
        kwargs, frame.keywords = dict(zip(names, frame.pop(len(names)), strict=True)), ()
    stack[start:] = (apply(frame.watcher, stack[start], tuple(stack[start + 1 :]), kwargs),)


@opcode("KW_NAMES", lambda instruction, program: program.code.co_consts[instruction.arg or 0])
def name_keywords(frame: Frame, names: tuple[str, ...]) -> None:
    frame.keywords = names


@opcode("CALL_KW CALL_FUNCTION_KW", by_number)
def call_with_keywords(frame: Frame, count: int) -> None:
    frame.keywords = frame.stack.pop()
    call(frame, count)


@opcode("CALL_FUNCTION_EX", lambda instruction, _: VERSION >= (3, 14) or bool((instruction.arg or 0) & 1))
def call_with_stars(frame: Frame, has_keywords: bool) -> None:
    stack = frame.stack
    kwargs = stack.pop() if has_keywords else MISSING
    args = items_of(frame.watcher, stack.pop())
    if kwargs is not MISSING:
        frame.keywords = tuple(kwargs)
        args += kwargs.values()
    stack += args
    call(frame, len(args))


@opcode("MAKE_FUNCTION", lambda instruction, _: instruction.arg or 0)
def make_function(frame: Frame, flags: int) -> None:
    stack = frame.stack
    qualified_name = stack.pop() if VERSION < (3, 11) else None
    code = stack.pop()
    # From 3.13 on, the next opcode would add the closure. Python code cannot, so it is taken now.
    closure = stack[-1] if code.co_freevars else None
    if flags & _CLOSURE:
        stack.pop()
    function = FunctionType(code, frame.function.__globals__, None, None, closure)
    if qualified_name is not None:
        function.__qualname__ = qualified_name
    stack.append(frame.watcher.adopt(function))
    for flag in (_ANNOTATIONS, _KEYWORD_DEFAULTS, _DEFAULTS):
        if flags & flag:
            set_function_attribute(frame, flag)


@opcode("SET_FUNCTION_ATTRIBUTE", by_number)
def set_function_attribute(frame: Frame, flag: int) -> None:
    value: Any = frame.stack.pop(-2)
    if flag == _ANNOTATIONS:
        value = dict(zip(value[::2], value[1::2], strict=True))
    if flag != _CLOSURE:
        setattr(frame.stack[-1], _ATTRIBUTES[flag], value)
