"""One watched run of a step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._tracing.purity import calls
from anyorder._tracing.purity.classes import Classes
from anyorder._tracing.purity.decoding import Position, place_of
from anyorder._tracing.purity.errors import check_is_the_steps
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.purity.looks import note_call
from anyorder._tracing.purity.ownership import Ownership
from anyorder._tracing.purity.rules import FUNCTIONS, METHODS
from anyorder._tracing.purity.stores import OutsideStores

if TYPE_CHECKING:
    from anyorder._tracing.log import Log

# Under a second's worth, and far more than a step that is worth fusing runs.
_MOST_INSTRUCTIONS = 1_000_000


class Host(Protocol):
    """Whoever records the step's tensor operations."""

    log: Log

    def intercept(self, function: Any) -> Callable[..., Any] | None:
        """What to call, unwatched, in place of this Python function or bound method."""

    def is_traced(self, value: Any) -> bool: ...

    def assume(self, value: Any, truth: bool) -> None:
        """The step raises unless the traced value has this truth."""


class Watcher(Ownership):
    apply = calls.apply
    functions, methods = FUNCTIONS, METHODS

    def __init__(self, host: Host, stores: OutsideStores | None = None) -> None:
        super().__init__()
        self.host, self.intercept, self.log = host, host.intercept, host.log
        self.stores = OutsideStores(host.is_traced, host.log) if stores is None else stores
        self.classes = Classes(host.log.definition)
        # By the address of a list that is another at each step, the object that answers for it.
        self.stand_ins: dict[int, Any] = {}
        self.log.disregard(self._made)
        self.log.disregard(self.stand_ins)
        self.starts: Mapping[int, Any] = {}  # The real values that traced ones are, at the first step.
        # Set if some traced values stand for Python numbers. It gets the first try at each operator.
        self.on_numbers: Callable[..., Any] | None = None
        self.frame: Frame | None = None
        self.depth = 0
        self.generators: list[Frame] = []
        # Native contexts that the step is inside. A refusal skips its `with` blocks, so `call` leaves them.
        self.contexts: list[AbstractContextManager[Any]] = []
        self._is_running = False
        self._allowance = _MOST_INSTRUCTIONS
        self._last_raised: tuple[BaseException, Position] | None = None

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        """Runs `function` under guard. The host may call this again from inside."""
        is_outermost, self._is_running = not self._is_running, True
        try:
            result = self.apply(function, tuple(args), dict(kwargs or {}))
            self.log.examine([result])
            if is_outermost:
                self._check_generators()
            return result
        except Exception as error:
            self.screen(error)
            if not is_outermost:
                raise
            assert self._last_raised is not None
            reason = f"raises {type(error).__name__}"
            raise Unfusable(reason, place=place_of(self._last_raised[1])) from error
        finally:
            if is_outermost:
                self._is_running, self._last_raised = False, None
                self.generators.clear()
                while self.contexts:
                    self.contexts.pop().__exit__(None, None, None)

    def result_of(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.log.spoilt is None:
            note_call(self.log, function, args, kwargs)
        return super().result_of(function, args, kwargs)

    def close(self) -> None:
        """Breaks the cycles. An iterator that the step made may refer to this."""
        del self.host, self.intercept
        self._made.clear()

    def commit(self) -> None:
        """Makes the stores that were deferred."""
        self.stores.commit()

    def stand_in_for(self, value: Any) -> Any:
        return value

    def seen(self, value: Any) -> Any:
        """What native code is to get for a container that may have a stand-in."""
        return value

    def is_same(self, left: Any, right: Any) -> bool:
        return left is right

    def looping(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """What a `for` in the step advances."""
        return iterator

    def position(self) -> Position:
        """In the innermost frame of the user's own code, or else in the outermost."""
        frame = self.frame
        if frame is None:
            return None
        while frame.program.is_library and frame.caller is not None:
            frame = frame.caller
        return frame.program, frame.index

    def check_not_special(self, value: Any, is_special: Callable[[Any], bool], question: str) -> None:
        """A traced value answers as any tensor would. The one that it starts from may know better."""
        if not self.host.is_traced(value) or self.frame is None or self.frame.program.is_library:
            return
        if any(map(is_special, self.starts.values())):
            raise HasEffect(f"asks a tensor of the loop {question}", "pass a flag in xs")

    def spend(self, instructions: int) -> None:
        self._allowance -= instructions
        if self._allowance < 0:
            raise Unfusable("runs too much Python to be watched", "do that work before the loop")

    def screen(self, error: BaseException) -> None:
        """Returns only if the step may handle `error`. Notes where it arose."""
        try:
            check_is_the_steps(error)
        except Unfusable as refusal:
            if refusal.place is None:
                refusal.place = place_of(self.position())
                self._name_the_library_call(refusal)
            raise
        if self._last_raised is None or self._last_raised[0] is not error:
            self._last_raised = error, self.position()

    def _name_the_library_call(self, refusal: Unfusable) -> None:
        """The user wrote `random.uniform`, and does not know what that calls."""
        frame, entry = self.frame, None
        while frame is not None and frame.program.is_library:
            code, package = frame.program.code, frame.program.module.partition(".")[0]
            is_method = "self" in code.co_varnames[:1] + code.co_freevars
            is_function = isinstance(refusal, HasEffect) and not is_method and package != "anyorder"
            if code.co_name[0] not in "_<" and (is_function or package in sys.stdlib_module_names):
                entry = frame.program
            frame = frame.caller
        if entry is not None:
            name = getattr(entry.code, "co_qualname", entry.code.co_name)
            module = entry.module.partition("._")[0]
            refusal.reason = f"calls {module}.{name}, and so {refusal.reason}"
            refusal.args = (refusal.reason,)

    def _check_generators(self) -> None:
        """Python runs the handlers of a generator when it is dropped, and none of these has been."""
        for frame in self.generators:
            if frame.suspended and frame.enclosing_handlers():
                place = place_of((frame.program, frame.index))
                raise Unfusable("leaves a generator inside `try` or `with`", "run it to its end", place)
