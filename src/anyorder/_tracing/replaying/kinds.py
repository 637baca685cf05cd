"""What the log needs to know of Python's classes: what can change, what holds what, what is safe to keep."""

import enum
import functools
import hashlib
import marshal
import math
import operator
import re
import sys
from collections import OrderedDict, deque, namedtuple
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    TracebackType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch

from anyorder import _torch
from anyorder._tracing.purity.inert import ATOMS, VIEWS

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags on a class.

VALUES = ATOMS | {torch.Size}  # These are compared, and not followed.
# Two of one of these classes that are equal are the same in every way. For floats, think of -0.0 and NaN.
EXACTLY_EQUAL = frozenset({int, str, bytes, torch.Size, torch.device})
SINGLETONS = frozenset({type(None), bool, type(...), type(NotImplemented), torch.dtype, torch.layout})
IN_BULK = frozenset({type(None), bool, int, float, str})
COLLECTIONS: tuple[Any, ...] = (OrderedDict, dict, tuple, list, deque, set, frozenset, *VIEWS[::-1])
DESCRIPTORS = frozenset(
    {
        *(GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType),
        *(WrapperDescriptorType, ClassMethodDescriptorType),
    }
)
# Native code reads what these hold, which never changes. They hold no tensor, so an entry may keep them.
SEALED = (
    *(np.dtype, np.ufunc, re.Pattern, UnionType, GenericAlias, int, float, str, enum.Enum),
    *(type(vars(namedtuple("Pair", "first"))["first"]), type(np.concatenate)),
)
# The fields of objects that never change, and that the watcher's rules take apart directly.
PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    MethodWrapperType: ("__self__", "__name__", "__objclass__"),
    BuiltinFunctionType: ("__self__", "__qualname__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    torch.Generator: ("device",),
    super: ("__self__", "__thisclass__"),
    **dict.fromkeys(DESCRIPTORS, ("__objclass__", "__name__")),
}
GETTERS = (operator.itemgetter, operator.attrgetter)
# One of these that no read gave was made during the step, from things that the log has seen.
MADE_IN_PASSING: tuple[Any, ...] = (
    *(tuple, frozenset, *VIEWS, *PARTS, *SEALED, *GETTERS, np.ndarray, re.Match, MappingProxyType),
    *(BaseException, TracebackType, CodeType),
)
CALLABLES = (FunctionType, *PARTS, *GETTERS)


def is_built_in(cls: type) -> bool:
    """Whether nobody can set its attributes."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


def is_permanent(cls: type) -> bool:
    """Whether an entry may keep it. A class that a function defines may hold a model."""
    if is_built_in(cls):
        return True
    module = cls.__module__
    package = module.partition(".")[0] if type(module) is str else ""
    is_library = package in ("torch", "anyorder", "numpy") or package in sys.stdlib_module_names
    return is_library and getattr(sys.modules.get(module), "__dict__", {}).get(cls.__name__) is cls


def is_stand_in(cls: type) -> bool:
    """Whether its instances exist only while a step is recorded, as a proxy does."""
    module = cls.__module__
    is_ours = type(module) is str and module.startswith(("anyorder._tracing", "anyorder._loops"))
    return is_ours and not any(
        vars(base).keys() & {"__call__", "outlives_a_recording"} for base in cls.__mro__
    )


def are_same(value: Any, other: Any) -> bool:
    """Of two values of one class."""
    if type(value) is float:
        return value.hex() == other.hex() if value == 0 or math.isnan(value) else bool(value == other)
    if isinstance(value, np.generic):
        return bool(value.tobytes() == other.tobytes())
    return value is other or repr(value) == repr(other)


def in_bulk(base: Any, items: Any) -> bytes:
    """Unlike `==`, this tells 1 from 1.0 and True. Later formats depend on reference counts."""
    return marshal.dumps([*base.__iter__(items)], 2)


def digest_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, hashlib.blake2b(array.tobytes()).digest()


def autocasts() -> Any:
    return _torch.is_any_autocast_enabled() and [
        (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES
    ]


_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def modes() -> tuple[Any, ...] | None:
    """The state of this thread that a recording depends on. None under a tracer, or a mode of another's."""
    interposed = _torch.interposed()
    if interposed is None:
        return None
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocasts(),
        interposed,
    )
