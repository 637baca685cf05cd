"""Joins the watcher, which sees a step's Python, to the recorder, which sees its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from anyorder._ir.limits import MOST_RECORDED_OPS
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.rules.creation import require
from anyorder._torch import function_applied_by
from anyorder._tracing.differentiating import gradients
from anyorder._tracing.differentiating.functions import apply_function
from anyorder._tracing.differentiating.state import AutogradState
from anyorder._tracing.log import Log
from anyorder._tracing.purity import Watcher
from anyorder._tracing.recording.recorder import Recorder, as_one_call, check_no_foreign_mode
from anyorder._tracing.recording.respelling import ANSWERS


class _Local(threading.local):
    host: Host | None = None  # Looking for a missing attribute would slow each call of a cell.


_local = _Local()


class Host:
    """One recorded run of a step."""

    def __init__(self, recorder: Recorder, watcher: type[Watcher] = Watcher) -> None:
        self.recorder, self.is_traced = recorder, recorder.is_traced
        self.log = recorder.log = Log()
        recorder.allowance = MOST_RECORDED_OPS  # A Function's backward is recorded again at each backward.
        self.watcher, self.autograd = watcher(self), AutogradState()
        recorder.locate, self.watcher.starts = self.watcher.position, recorder.starts

    @staticmethod
    def current() -> Host | None:
        """That of the step in which this thread is running."""
        return _local.host

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        check_no_foreign_mode()
        had_gradients, _local.host = torch.is_grad_enabled(), self
        try:
            with self.recorder:
                yield
            self.recorder.check_kept(self.watcher.stores.deferred_values())
            if torch.is_grad_enabled() != had_gradients:
                raise Unfusable(
                    "switches gradients off or on, and does not switch them back",
                    "switch them in a with block",
                )
        finally:
            torch.set_grad_enabled(had_gradients)  # A refusal skips the step's `with` blocks.
            _local.host, self.recorder.is_open = None, False

    def close(self) -> None:
        """Breaks the cycles, so that the step's tensors are freed as soon as the user drops them."""
        self.watcher.close()
        self.recorder.close()
        self.log.close()

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        """The containers in which a step gets its tensors are made for it, so it may change them."""
        self._adopt(args)
        return self.watcher.call(function, args)

    def intercept(self, function: Any) -> Callable[..., Any] | None:
        if type(function) is FunctionType:
            replacement = gradients.replacement_for(function, self.log)
            return replacement and functools.partial(replacement, self)
        applied = function_applied_by(function)
        return None if applied is None else functools.partial(apply_function, self, applied)

    def assume(self, value: Tensor, truth: bool) -> None:
        if value.numel() != 1:
            raise Unfusable("tests the truth of more than one value")
        as_one_call(_assumption, value, truth)

    def _adopt(self, tree: Any) -> None:
        if isinstance(tree, (tuple, list)):
            members: Any = tree
        elif isinstance(tree, dict):
            members = tree.values()
        elif dataclasses.is_dataclass(tree):
            members = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
        else:
            return
        self.watcher.adopt(tree)
        for member in members:
            self._adopt(member)


def _assumption(value: Tensor, truth: bool) -> None:
    require(value if truth else value.logical_not(), "a condition for raising an error is met")


def _in_current_step(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(Host.current(), *args, **kwargs)


ANSWERS[Tensor.requires_grad.__get__] = _in_current_step(gradients.requires_grad)  # type: ignore[attr-defined]
ANSWERS[Tensor.requires_grad.__set__] = _in_current_step(gradients.set_requires_grad)  # type: ignore[attr-defined]
ANSWERS[Tensor.requires_grad_] = _in_current_step(gradients.require_grad)
