"""Tells the user of a slow path, once."""

import functools
import os
import sys
import warnings

import torch

from anyorder._backends.kernel import FallbackWarning

_INSIDE = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)


def warn_once(message: str) -> None:
    """Once for each way in which the filters treat the message, so that a filter set later is honoured.

    Python's own memory would not do: it is for each calling line, and any `catch_warnings` wipes it.
    """
    _warn(message, _treatment(message))


def forget_warnings() -> None:
    _warn.cache_clear()


def _treatment(message: str) -> tuple[object, ...]:
    """The filters that may decide what becomes of the message."""
    deciding = []
    for action, text, category, module, line in warnings.filters:
        if issubclass(FallbackWarning, category) and (text is None or text.match(message)):
            deciding.append((action, module, line))
            if module is None and not line:
                break
    return tuple(deciding)


@functools.lru_cache(maxsize=1024)  # A call that raises is not remembered, so an error comes every time.
def _warn(message: str, treatment: tuple[object, ...]) -> None:
    """Points at the first caller outside this package and PyTorch."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
