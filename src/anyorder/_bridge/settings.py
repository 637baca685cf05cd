"""Sets a context variable for a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

import torch

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def setting_for_backward_too(variable: ContextVar[T], value: T) -> Iterator[None]:
    """An accelerator's backward would run on a thread of its own, which sees no variable of this one."""
    with setting(variable, value), torch.autograd.set_multithreading_enabled(False):
        yield
