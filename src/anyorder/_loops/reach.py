"""Which code may hold a loop that is worth a look, judged without running any of it."""

import dis
import functools
import gc
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from anyorder._loops.source import codes_in

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "einops"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# These hold callables, and show them to the collector.
_HOLDERS = (MethodType, functools.partial, staticmethod, classmethod, tuple, list, dict)
_MOST_VALUES = 2000  # Past these the answer is yes, which is always safe.


def is_library(module: object) -> bool:
    """Whether the module of that name has no loops of the user's."""
    name = str(module)
    return name.partition(".")[0] in _LIBRARIES or name.startswith(("anyorder._", "anyorder.nn"))


@functools.lru_cache(maxsize=4096)
def has_loop(code: CodeType) -> bool:
    """Whether it jumps back, as a `for` and a `while` do."""
    return any(
        step.opcode in _JUMPS and step.argval <= step.offset and "NO_INTERRUPT" not in step.opname
        for step in dis.get_instructions(code)
    )


def may_reach_loop(module: object, methods: Iterable[str]) -> bool:
    """Looks each name that the methods use up in every object that they name, but not in other modules."""
    names, seen = {*methods, "__call__", "__wrapped__"}, set[int]()
    pending: list[Any] = [module]
    namespaces: list[Any] = []
    while pending and len(seen) + len(pending) < _MOST_VALUES:
        for value in pending[:]:
            seen.add(id(value))
            cls: Any = type(value)
            if cls is FunctionType and not is_library(value.__globals__.get("__name__")):
                codes = (value.__code__, *codes_in(value.__code__))
                if any(map(has_loop, codes)):
                    return True
                used = {name for code in codes for name in code.co_names}
                names |= used
                pending += [value.__globals__.get(name) for name in used]
                pending += gc.get_referents(
                    *value.__closure__ or (), value.__defaults__, value.__kwdefaults__
                )
            elif issubclass(cls, _HOLDERS):
                pending += gc.get_referents(value)
            elif value is module or not issubclass(cls, torch.nn.Module):
                namespaces += _namespaces_of(value)
        pending += [namespace[name] for namespace in namespaces for name in names & namespace.keys()]
        pending = [*{id(value): value for value in pending if id(value) not in seen}.values()]
    return bool(pending)


def _namespaces_of(value: Any) -> list[Any]:
    cls = type(value)
    if issubclass(cls, ModuleType):
        return [] if is_library(value.__name__) else [vars(value)]
    if cls is FunctionType:  # A library's decorator, perhaps.
        return [vars(value)]
    bases = value.__mro__ if issubclass(cls, type) else cls.__mro__
    found = [vars(base) for base in bases if not is_library(base.__module__)]
    return [*found, getattr(value, "__dict__", {})] if found else []
