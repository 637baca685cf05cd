"""A bug of ours, or a PyTorch that we do not know, costs speed and does not stop the user's program."""

import functools
import os
import signal
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from anyorder import _torch

P = ParamSpec("P")
T = TypeVar("T")

# Why nothing can be recorded, if so.
UNKNOWN_TORCH = (
    f"{_torch.what_is_missing()} (to fuse loops again, upgrade anyorder)" if _torch.missing else None
)

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# These can arise anywhere, and say nothing of the code that they interrupt.
_NEVER_FAULTS = (Warning, MemoryError, torch.OutOfMemoryError, TimeoutError)


class Fault(Exception):
    """A bug of ours. No handler in the step sees it."""


def fault_in_words(error: Exception) -> str:
    """Completes "the step ..." for an exception that the compiler did not expect, and asks for a report.

    The caller goes on by a slower route. This raises `error` instead if it is none of the compiler's doing,
    or if ANYORDER_RAISE_FAULTS is set.
    """
    cause = error.__cause__ if isinstance(error, Fault) and isinstance(error.__cause__, Exception) else error
    if _is_an_interruption(cause):
        raise cause from None
    if os.environ.get("ANYORDER_RAISE_FAULTS"):
        raise error
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
    ours = [f" in {os.path.basename(file)}:{line}" for file, line in places if file.startswith(_PACKAGE)]
    # The error's own text may differ at each call, and the warning would then come at each.
    return (
        f"meets a bug in anyorder, {type(cause).__name__}{''.join(ours[-1:])} (please report it, with the "
        "output of `python -m anyorder` and the traceback that ANYORDER_RAISE_FAULTS=1 gives)"
    )


def never_fails(function: Callable[P, T]) -> Callable[P, T]:
    """For a pass that accepts every scan, so that any exception from it is a `Fault`."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise Fault(f"anyorder failed in {function.__name__}: {error!r}") from error

    return checked


def _is_an_interruption(error: Exception) -> bool:
    """A signal handler, such as a timeout's, raises its exception in whatever code is running."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, _NEVER_FAULTS) or any(frame.f_code in handlers for frame, _ in frames)
