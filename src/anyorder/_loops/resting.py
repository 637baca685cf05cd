"""Lets code with no loop that gains run as written, since looking for loops at each call slows it.

An entry to fused code rests once two calls with like arguments have met no such loop. It looks again at every
32nd call, in case a callee has changed, and never rests after it has met one. Nothing rests under a
checkpoint, whose second run must do what the first did.
"""

import threading
from types import FunctionType
from typing import Any

import torch

from anyorder._bridge import explain
from anyorder._bridge.choice import forced_backend
from anyorder._torch import checkpoint_region

_FIRST_LOOKS = 2
_LOOKS_EVERY = 32  # Looking adds about a third to a call of a small model, and so 1% in all.
_MOST_KINDS = 64


class _Thread(threading.local):
    loops_met = 0
    is_resting = False


thread = _Thread()


def note_loop() -> None:
    """Whatever launches a loop, or may do so later, calls this. Its callers then stay awake."""
    thread.loops_met += 1


class Rest:
    """What one entry has learnt from its calls."""

    def __init__(self) -> None:
        self.has_met_loop = False
        self._calls: dict[tuple[Any, ...], int] = {}

    def is_due(self, owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Counts a call, and says whether it may run as written."""
        if self.has_met_loop or explain.recorders.get() or forced_backend() is not None:
            return False
        mode = (torch.is_grad_enabled(), getattr(owner, "training", None) is True)
        kind = (*mode, *kwargs, *map(_kind_of, args), *map(_kind_of, kwargs.values()))
        calls = self._calls.get(kind, 0)
        if not calls and len(self._calls) >= _MOST_KINDS:
            self._calls.clear()
        self._calls[kind] = calls + 1
        return calls >= _FIRST_LOOKS and calls % _LOOKS_EVERY > 0 and checkpoint_region()[0] is None


def _kind_of(value: Any) -> Any:
    """What a branch that leads to a loop may well test. It keeps no object alive."""
    cls = type(value)
    if cls is torch.Tensor:
        return value.numel().bit_length()
    if cls is int:
        return value.bit_length()
    if cls is bool or (cls is str and len(value) < 32):
        return value
    return id(value.__code__ if cls is FunctionType else cls)
