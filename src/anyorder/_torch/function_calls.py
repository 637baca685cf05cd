"""Shows the arguments that each `autograd.Function` is applied to. PyTorch has no hook for that."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction, Function

_Show = Callable[[list[Any]], None]
# Given a Function and the context of its call, if any, this returns what is to be shown the arguments.
_Observer = Callable[[Any, Any], _Show | None]

_observer: ContextVar[_Observer | None] = ContextVar("observer_of_functions", default=None)
_lock = threading.Lock()
_observers: list[_Observer] = []


@contextlib.contextmanager
def observing_functions(observer: _Observer) -> Iterator[None]:
    """`apply` may be bound already, or built in. But it makes a context just before it calls `forward`."""
    with _lock:
        if not _observers:
            BackwardCFunction.__init__ = _await_forward  # type: ignore[method-assign, assignment]
        _observers.append(observer)
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
        with _lock:
            _observers.remove(observer)
            if not _observers:
                del BackwardCFunction.__init__


def observer_of(function: Any, context: Any) -> _Show | None:
    """The Functions that it applies itself are not observed."""
    observer = _observer.get()
    show = None if observer is None or function is None else observer(function, context)

    def unobserved(args: list[Any]) -> None:
        token = _observer.set(None)
        try:
            show(args)  # type: ignore[misc]
        finally:
            _observer.reset(token)

    return None if show is None else unobserved


def _await_forward(context: Any) -> None:
    function: Any = getattr(context, "_forward_cls", None)
    show, tracer = observer_of(function, context), sys.gettrace()
    if show is None:
        return

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if frame.f_code is not getattr(function.forward, "__code__", frame.f_code):
            return None
        sys.settrace(tracer)
        names, rest, _, values = inspect.getargvalues(frame)
        args = [*(values[name] for name in names[: frame.f_code.co_argcount]), *values.get(rest or "", ())]
        show(args[function.setup_context is Function.setup_context :])
        return tracer and tracer(frame, event, argument)

    sys.settrace(on_call)
