"""Lets Ctrl-C through while native code runs. Python raises it only on the main thread, between bytecodes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1  # On Windows, a wait with no timeout cannot be interrupted.


def off_main_thread(work: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
    """If a signal's handler raises meanwhile, calls `cancel` and lets the work end before passing that on.

    The work itself is never interrupted. A second signal abandons it, so it must own all that it uses.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: Future[T] = Future()

    def attempt() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        try:
            threading.Thread(target=attempt, name="anyorder").start()
        except RuntimeError:  # The system has no thread to spare, or Python is shutting down.
            attempt()
        while not wait([outcome], _POLL_SECONDS).done:
            pass
    except BaseException:
        if not outcome.cancel():
            cancel()
            wait([outcome])
        raise
    return outcome.result()
