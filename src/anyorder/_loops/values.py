"""Python values as trees: tuples, lists, dicts and records, with anything else as a leaf."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from anyorder._loops.verdicts import Unsteady
from anyorder._tracing.purity.inert import ATOMS
from anyorder._tracing.trees import describe

# Deeper than any state, and an end for one that holds itself.
_MOST_DEPTH = 8


def is_plain_tuple(value: Any) -> bool:
    """One that holds nothing but its members."""
    cls = type(value)
    if cls is tuple or not issubclass(cls, tuple):
        return cls is tuple
    is_named = hasattr(cls, "_fields") or cls.__module__ == "torch.return_types"
    return is_named and not getattr(value, "__dict__", None)


def _parts(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """Its keys and its members."""
    cls = type(value)
    if cls is list or is_plain_tuple(value):
        return len(value), value
    if cls is not dict and cls is not OrderedDict:
        is_record = cls is SimpleNamespace or (
            dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__
        )
        if not is_record or not hasattr(value, "__dict__") or hasattr(value, "_modules"):
            return None
        value = vars(value)
    return (list(value), list(value.values())) if ATOMS.issuperset(map(type, value)) else None


def built(like: Any, keys: Any, members: list[Any]) -> Any:
    cls: Any = type(like)
    if isinstance(like, (tuple, list)):
        return tuple.__new__(cls, members) if hasattr(cls, "_fields") else cls(members)
    if isinstance(like, dict):
        return cls(zip(keys, members, strict=True))
    record = cls.__new__(cls)
    vars(record).update(zip(keys, members, strict=True))
    return record


class Trees:
    """An object whose address is in `whole` is known by its identity, and is a leaf."""

    def __init__(self, whole: set[int], is_new: Callable[[Any], bool]) -> None:
        self._whole, self._is_new = whole, is_new
        self.originals: dict[int, tuple[Any, Any]] = {}  # By the address of each copy: it, and its original.

    def _parts(self, value: Any, depth: int) -> tuple[Any, Sequence[Any]] | None:
        is_leaf = type(value) in ATOMS or id(value) in self._whole or issubclass(type(value), Tensor)
        return None if is_leaf or depth > _MOST_DEPTH else _parts(value)

    def replaced(self, value: Any, replace: Callable[[Any], Any], notes: bool = False, depth: int = 0) -> Any:
        """A container is copied if one of its leaves is replaced, or if the step made it."""
        parts = self._parts(value, depth)
        if parts is None:
            return replace(value)
        members = [self.replaced(member, replace, notes, depth + 1) for member in parts[1]]
        if not self._is_new(value) and all(new is old for new, old in zip(members, parts[1], strict=True)):
            return value
        copy = built(value, parts[0], members)
        if notes:
            self.originals[id(copy)] = copy, value
        return copy

    def leaves(self, value: Any) -> list[Any]:
        return [leaf for leaf, _ in self.pairs(value, value, "")]

    def pairs(self, old: Any, new: Any, name: str, depth: int = 0) -> Iterator[tuple[Any, Any]]:
        parts = self._parts(old, depth)
        if parts is None:
            yield old, new
            return
        others = self._parts(new, depth)
        if type(new) is not type(old) or others is None or others[0] != parts[0]:
            raise changes_form(name, old, new)
        for pair in zip(parts[1], others[1], strict=True):
            yield from self.pairs(*pair, name, depth + 1)


def changes_form(name: str, old: Any, new: Any) -> Unsteady:
    before, after = describe(old), describe(new)
    change = f"from {before} to {after}" if before != after else f"to {after} that is not the same"
    remedy = "keep the state in tensors of fixed shapes, and append outputs to a list"
    if before == after and type(old) not in ATOMS and not isinstance(old, Tensor):
        remedy = (
            "either change it or replace it" if _parts(old) else "keep the state in a tuple or a dataclass"
        )
    return Unsteady(f"changes {name} {change}", remedy)
