"""Tells the log how far a native call looks into its arguments. One that is not named here sees all."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict, defaultdict, deque
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

import torch

from anyorder._tracing.purity.errors import natively
from anyorder._tracing.purity.inert import VIEWS

if TYPE_CHECKING:
    from anyorder._tracing.log import Log

_DICTS = (dict, OrderedDict, defaultdict)
_CONTAINERS = frozenset({tuple, list, deque, set, frozenset, *_DICTS, *VIEWS})
# These only store or pass on what they get.
_HOLDING = frozenset(map(id, (MethodType, MappingProxyType, functools.partial, property, slice, callable)))
_STORING = frozenset({"append", "appendleft", "extend", "insert", "__iadd__", "__init__", "__setitem__"})
_LISTING = frozenset(
    {"keys", "values", "items", "copy", "__iter__", "__reversed__", "__getitem__", "__add__", "__mul__"}
)
# Our modules that do nothing with a user's object but call it, under watch.
_ONLY_CALLING = tuple(
    f"anyorder.{name}" for name in ("_functional.scan", "_functional.fuse", "_loops", "_tracing")
)
_OPERATORS = ["add", "sub", "mul", "div", "truediv"]
# These pass a number on as it is, so it can be given at launch, and a new one is not even lowered again.
TAKE_ANY_NUMBER = {
    getattr(owner, name)
    for operator in _OPERATORS
    for name in (operator, f"{operator}_", f"__{operator}__", f"__r{operator}__", f"__i{operator}__")
    for owner in (torch, torch.Tensor)
    if hasattr(owner, name)
}
_TAKE_ANY_NUMBER = frozenset(map(id, TAKE_ANY_NUMBER))


def note_call(log: Log, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    cls = type(function)
    if id(function) in _TAKE_ANY_NUMBER:
        log.examine([arg for arg in args if type(arg) is not float])
    elif id(function) in _HOLDING or (cls is BuiltinFunctionType and function.__name__ == "__new__"):
        _hold(log, args)
    elif (cls is MethodDescriptorType or cls is WrapperDescriptorType) and args:
        _note_method(log, function, args)
    else:
        log.examine(args)
    if kwargs:
        log.examine(kwargs.values())


def note_call_of_ours(log: Log, function: FunctionType, args: tuple[Any, ...]) -> None:
    """It may be a wrapper that holds the user's function. Some of ours read a module's attributes."""
    note_closure(log, function)
    if not function.__globals__["__name__"].startswith(_ONLY_CALLING):
        for arg in args:
            if isinstance(arg, torch.nn.Module):
                log.spoil(f"hands a module to {function.__name__}")


def note_closure(log: Log, function: FunctionType) -> None:
    """For a function that is not interpreted, and may pass on what it closes over."""
    if log.knows(function):
        log.enter(function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                value = log.cell(cell)
                log.examine([value] if type(value) in (tuple, float) else ())


def _note_method(log: Log, method: Any, args: tuple[Any, ...]) -> None:
    cls, name, owner = method.__objclass__, method.__name__, args[0]
    if cls is object and name in ("__hash__", "__repr__"):
        log.look(id, owner)
    elif cls is object or (name == "__get__" and cls in (FunctionType, staticmethod, functools.partial)):
        _hold(log, args)
    elif cls is float and len(args) == 2 and isinstance(args[1], torch.Tensor):
        return  # It leaves the operation to the tensor.
    elif cls not in _CONTAINERS:
        log.examine(args)
    elif name == "__len__":
        log.look(method, owner)
    elif cls in _DICTS and name in ("get", "__contains__") and len(args) > 1:
        natively(log.item, owner, args[1])
    elif name in _STORING:  # The step owns the container.
        _hold(log, args)
    elif name in _LISTING:
        log.open(owner)
        for other in args[1:]:
            log.open(other) if name == "__add__" and isinstance(other, cls) else log.examine([other])
    else:
        log.examine(args)


def _hold(log: Log, args: tuple[Any, ...]) -> None:
    """A driver may find a float in what holds it, and know nothing of registers."""
    for arg in args:
        log.fix(arg)
