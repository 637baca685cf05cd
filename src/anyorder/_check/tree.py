"""Tensors inside nested containers, each with the name that a user would call it by."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def named_tensors(value: Any, name: str) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value}
    found = {}
    for inner_name, item in named_items(value, name).items():
        found.update(named_tensors(item, inner_name))
    return found


def named_items(value: Any, name: str) -> dict[str, Any]:
    is_field = hasattr(value, "_fields") or dataclasses.is_dataclass(value)
    return {f"{name}.{key}" if is_field else f"{name}[{key!r}]": item for key, item in _items(value).items()}


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of the containers, with every tensor replaced. Other objects are shared."""
    if isinstance(value, Tensor):
        return change(value)
    items = {key: map_tensors(change, item) for key, item in _items(value).items()}
    if isinstance(value, tuple | list):
        if all(items[key] is item for key, item in _items(value).items()):
            return copy.copy(value)
        return getattr(value, "_make", type(value))(items.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return items if named_tensors(value, "") else value
    result = copy.copy(value) if items or isinstance(value, dict) else value
    for key, item in items.items():
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
