"""Whether native code can be handed a value without reaching, through its special methods, unwatched code."""

from __future__ import annotations

import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, NoneType, NotImplementedType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anyorder import _torch
from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.classes import MISSING, is_ours
from anyorder._tracing.purity.errors import name_of, with_article

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdgFDGSU")
# Immutable, and holding no other object.
ATOMS: frozenset[type] = NUMPY_SCALARS | {
    *(NoneType, EllipsisType, NotImplementedType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
}
_MAPPINGS: tuple[Any, ...] = ({}, OrderedDict())
VIEWS = tuple(
    type(view) for mapping in _MAPPINGS for view in (mapping.keys(), mapping.values(), mapping.items())
)
_COLLECTIONS: tuple[Any, ...] = (tuple, list, set, frozenset, deque, *VIEWS)
_DATA = (*ATOMS, *_COLLECTIONS, dict, slice, np.ndarray, np.dtype, torch.Generator, re.Pattern)
KNOWN = frozenset(
    base
    for cls in (*_DATA, OrderedDict, defaultdict, torch.Size, torch.nn.Parameter, type(np.dtype(float)))
    for base in cls.__mro__
)
# Known to be harmless whatever is asked of them. Our own tensor classes join as they are met.
LEAVES: set[type] = {*ATOMS, torch.Tensor, torch.nn.Parameter, type(torch.FloatTensor)}


def _dunders(names: str) -> frozenset[str]:
    return frozenset(f"__{name}__" for name in names.split())


_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
NUMBER_OPERATORS = _dunders(f"{_ARITHMETIC} r{_ARITHMETIC.replace(' ', ' r')} eq ne lt le gt ge")

# What native code may ask of a value.
COMPARING = _dunders("eq ne lt le gt ge hash index")
PRINTING = _dunders("repr str format iter") | {"keys", "items"}
INDEXING = _dunders("getitem setitem delitem missing iter contains len") | {"keys"}
COMPUTING = (NUMBER_OPERATORS | COMPARING | INDEXING) | _dunders(
    "bool int float complex neg pos abs invert round trunc floor ceil next call getattr getattribute "
    "array array_ufunc array_function array_finalize array_wrap array_interface torch_function"
)
_TENSOR_HOOKS = _dunders("torch_function torch_dispatch")

_IDENTITIES = (type, FunctionType, BuiltinFunctionType, MethodType, BaseException, KeyError)


def require_inert(watcher: Watcher, function: Any, values: Iterable[Any], asked: frozenset[str]) -> None:
    for value in map(watcher.seen, values) if watcher.stand_ins else values:
        watcher.log.examine([value])
        if type(value) not in LEAVES:
            culprit = first_active(watcher, value, asked)
            if culprit is not None:
                raise Unfusable(
                    f"passes {with_article(culprit)} to {name_of(function)}, which cannot be watched",
                    "pass plain numbers, strings and tensors",
                )


def first_active(watcher: Watcher, value: Any, asked: frozenset[str]) -> Any:
    """The value, or the part of it, that would answer one of `asked` with unknown code, if any."""
    cls = type(value)
    parts: Any
    if id(value) in watcher.stand_ins:
        watcher.seen(value)  # It may know a better reason.
        return value
    if cls is tuple or cls is list or cls is torch.Size:
        parts = value
    elif cls is slice:
        parts = value.start, value.stop, value.step
    elif cls in LEAVES or (cls is type and value in KNOWN):
        return None
    elif not class_is_inert(watcher, cls, asked):
        return value
    elif issubclass(cls, np.ndarray):
        return value if value.dtype.hasobject else None
    elif issubclass(cls, dict):
        parts = dict.items(value)
    else:
        parts = next((base.__iter__(value) for base in _COLLECTIONS if issubclass(cls, base)), ())
    for part in parts:
        if type(part) not in LEAVES:
            watcher.spend(1)
            culprit = first_active(watcher, part, asked)
            if culprit is not None:
                return culprit
    return None


def class_is_inert(watcher: Watcher, cls: type, asked: frozenset[str]) -> bool:
    if asked is COMPUTING and (cls is object or issubclass(cls, defaultdict)):
        return False
    if cls in KNOWN:
        return True
    if is_ours(cls.__module__):
        if issubclass(cls, torch.Tensor):
            LEAVES.add(cls)
        return True
    if issubclass(cls, torch.Tensor):
        asked = asked | _TENSOR_HOOKS
    elif asked is COMPUTING and not issubclass(cls, _DATA):
        return False
    return all(
        _is_harmless(member)
        for base in cls.__mro__
        if base not in KNOWN and base not in _IDENTITIES
        for name in (base.__dict__.keys() & asked if watcher.log.spoilt else sorted(asked))
        if (member := watcher.log.definition(base, name)) is not MISSING
    )


def _is_harmless(method: Any) -> bool:
    if type(method) is FunctionType:
        return method.__globals__.get("__name__") == "enum"
    owner = getattr(method, "__objclass__", None)
    return method is None or owner in KNOWN or method is _torch.DISABLED_TORCH_FUNCTION
