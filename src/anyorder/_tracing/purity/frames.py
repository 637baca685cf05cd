"""Runs one call of a Python function, an instruction at a time."""

from __future__ import annotations

from collections.abc import Generator
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.binding import bind
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, Program
from anyorder._tracing.purity.errors import throw, too_deep

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

# What a handler returns to leave the frame, with the value on top of the stack.
RETURN, YIELD = -1, -2
# A watched call takes up to eight real frames, of the thousand that Python allows.
_MOST_DEPTH = 100
_HAS_BLOCKS = VERSION < (3, 11)


class Frame:
    __slots__ = (
        *("blocks", "caller", "function", "handled", "index", "keywords"),
        *("program", "stack", "suspended", "variables", "watcher"),
    )

    def __init__(
        self, watcher: Watcher, function: FunctionType, program: Program, variables: list[Any]
    ) -> None:
        self.watcher, self.function, self.program, self.variables = watcher, function, program, variables
        self.stack: list[Any] = []
        self.index = -1
        self.suspended = False
        self.keywords: tuple[str, ...] = ()
        self.handled: BaseException | None = None
        self.caller: Frame | None = None
        # Python 3.10 only: a handler and its stack depth, or None and the depth within an active handler.
        self.blocks: tuple[tuple[int | None, int], ...] = ()

    def pop(self, count: int) -> list[Any]:
        stack = self.stack
        start = len(stack) - count
        values = stack[start:]
        del stack[start:]
        return values

    def run(self, thrown: BaseException | None = None) -> Any:
        """Goes on to the next `return` or `yield`."""
        watcher, steps = self.watcher, self.program.steps
        if watcher.depth >= _MOST_DEPTH:
            raise too_deep()
        self.caller, watcher.frame = watcher.frame, self
        watcher.depth += 1
        index = self.index + 1
        try:
            while True:
                try:
                    if thrown is not None:
                        throw(thrown)
                    while True:
                        self.index = index
                        handler, argument = steps[index]
                        target = handler(self, argument)
                        if target is None:
                            index += 1
                        elif target > index:
                            index = target
                        elif target < 0:
                            self.suspended = target == YIELD
                            return self.stack.pop()
                        else:
                            watcher.spend(index + 1 - target)
                            index = target
                except BaseException as error:
                    thrown, self.suspended = None, False
                    watcher.screen(error)
                    target = self._unwind_blocks(error) if _HAS_BLOCKS else self._unwind(error)
                    if target is None:
                        raise
                    index = target
        finally:
            watcher.frame, self.caller = self.caller, None
            watcher.depth -= 1

    def _unwind(self, error: BaseException) -> int | None:
        catch = self.program.catches[self.index]
        if catch is None:
            return None
        self.stack[catch.depth :] = [self.index, error] if catch.pushes_position else [error]
        return catch.target

    def _unwind_blocks(self, error: BaseException) -> int | None:
        while self.blocks:
            (target, depth), self.blocks = self.blocks[-1], self.blocks[:-1]
            if target is None:
                self.handled = self.stack[depth + 1]
                continue
            self.blocks += ((None, depth),)
            self.stack[depth:] = [None, self.handled, None, error.__traceback__, error, type(error)]
            self.handled = error
            return target
        return None

    def enclosing_handlers(self) -> list[str]:
        """The first opcode of each `except`, `finally` or `with` that an exception raised here would meet."""
        names, catches = self.program.names, self.program.catches
        found = [names[target] for target, _ in self.blocks if target is not None]
        catch = catches[self.index]
        while catch is not None:
            if names[catch.target] == "PUSH_EXC_INFO":
                found.append(names[catch.target + 1])
            catch = catches[catch.target]
        return found


def interpret(
    watcher: Watcher, function: FunctionType, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    watcher.spend(len(program.steps))
    watcher.log.enter(function)
    variables = (
        [*args] if len(args) == program.arity and not kwargs else bind(watcher, function, args, kwargs)
    )
    variables += [MISSING] * (program.own_variables - len(variables))
    if _HAS_BLOCKS:
        for index in range(program.code.co_nlocals, program.own_variables):
            variables[index] = new_cell(watcher, variables[program.variables.index(program.variables[index])])
    if function.__closure__:
        variables += function.__closure__
    frame = Frame(watcher, function, program, variables)
    if program.is_generator:
        if VERSION >= (3, 15):  # A generator expression takes its iterator before it becomes a generator.
            frame.run()
        watcher.generators.append(frame)
        return watcher.adopt(_generate(frame))
    return frame.run()


def new_cell(watcher: Watcher, value: Any) -> CellType:
    return watcher.adopt(CellType() if value is MISSING else CellType(value))


def _generate(frame: Frame) -> Generator[Any, Any, Any]:
    """A real generator, so that native code can advance it, and the step cannot tell it from its own."""
    value = frame.run()
    while frame.suspended:
        thrown = None
        try:
            frame.stack.append((yield value))
        except BaseException as error:
            if frame.watcher.frame is None:  # The run is over, and this is being collected.
                raise
            thrown = error
        if thrown is not None and _is_delegating(frame):
            raise Unfusable("interrupts a generator that is inside `yield from`", "run it to its end")
        value = frame.run(thrown)
    return value


def _is_delegating(frame: Frame) -> bool:
    names = frame.program.names
    return names[frame.index - 1] == "SEND" or names[frame.index + 1] == "YIELD_FROM"
