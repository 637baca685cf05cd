"""Opens whatever a function returns. What holds numbers and cannot be opened is named."""

import inspect
from collections import deque
from collections.abc import Mapping, Set
from enum import Enum
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._check.tree import named_items

_DISCRETE = (type(None), Integral, str, bytes, range, slice, Enum, torch.dtype, torch.device)
_TRANSPARENT = (Mapping, tuple, list, deque, SimpleNamespace)
_DEEPEST = 12  # Beyond this an object has led out of the result and into the rest of the program.


class Outputs:
    """`tensors` are the dense floating-point and complex ones. `unopened` gives the types of the rest."""

    def __init__(self, result: Any) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.unopened: dict[str, str] = {}
        self._seen: dict[int, Any] = {}
        self._open(result, "output", 0)

    def _open(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, Tensor):
            self._add(value, name, depth)
        elif id(value) not in self._seen and not _is_discrete(value):
            parts = _parts(value, name) if depth < _DEEPEST else None
            if parts is None:
                self.unopened[name] = type(value).__name__
                return
            self._seen[id(value)] = value
            for inner_name, part in parts.items():
                self._open(part, inner_name, depth + 1)

    def _add(self, y: Tensor, name: str, depth: int) -> None:
        if y.is_nested:
            self._open(y.unbind(), name, depth)
        elif y.is_quantized:
            self.unopened[name] = "quantized tensor"
        elif y.is_floating_point() or y.is_complex():
            self.tensors[name] = y if y.layout == torch.strided else y.to_dense()


def _is_discrete(value: Any) -> bool:
    """NumPy's arrays and scalars are known by the kind of their dtype."""
    return isinstance(value, _DISCRETE) or getattr(getattr(value, "dtype", None), "kind", "f") in list(
        "biuSU"
    )


def _is_written_in_c(kind: type) -> bool:
    return inspect.isbuiltin(vars(kind).get("__new__"))


def _parts(value: Any, name: str) -> dict[str, Any] | None:
    """None for what keeps its numbers elsewhere than in attributes, or works them out when it is asked."""
    if isinstance(value, nn.Module | Set) or inspect.isroutine(value):
        return None
    if hasattr(type(value), "__array__") or hasattr(type(value), "__next__"):
        return None
    if not isinstance(value, _TRANSPARENT) and any(map(_is_written_in_c, type(value).__mro__[:-1])):
        return None
    items = named_items(list(value) if isinstance(value, deque) else value, name)
    slots = [
        key
        for kind in type(value).__mro__
        for key, member in vars(kind).items()
        if "__slots__" in vars(kind) and inspect.ismemberdescriptor(member)
    ]
    attributes = {**getattr(value, "__dict__", {}), **{key: getattr(value, key, None) for key in slots}}
    if not (items or attributes or isinstance(value, Mapping | tuple | list) or hasattr(value, "__dict__")):
        return None
    listed = set(map(id, items.values()))
    return items | {f"{name}.{key}": part for key, part in attributes.items() if id(part) not in listed}
