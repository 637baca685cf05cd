"""What becomes of a step's stores to objects that it did not make."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CellType, ModuleType
from typing import TYPE_CHECKING, Any

import torch

from anyorder._lowering.refusal import HasEffect
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import with_article
from anyorder._tracing.purity.inert import ATOMS

if TYPE_CHECKING:
    from anyorder._tracing.log import Log

_CARRY_IT = "keep what changes from step to step in the carry"
_COLLECT_IT = "return the value from the step, as part of y"
_VERBS = {
    "append": "appends to",
    "extend": "extends",
    "__iadd__": "adds in place to",
    "__setitem__": "sets an item of",
    "__delitem__": "deletes an item of",
    "__missing__": "adds a key to",
    "__next__": "advances",
}


class OutsideStores:
    """Refuses them all but one: an attribute that is set before it is read, to a value that is not traced.

    Every step would set it to the same, so it is set once, by `commit`.
    """

    def __init__(self, is_traced: Callable[[Any], bool], log: Log) -> None:
        self._is_traced, self._log = is_traced, log
        self._read: set[tuple[int, str]] = set()
        self._deferred: dict[tuple[int, str], tuple[object, Any]] = {}

    def read_attribute(self, owner: object, name: str) -> Any:
        """The value that a deferred store gave it, or MISSING if the object itself is to be asked."""
        key = id(owner), name
        if self._deferred:
            if key in self._deferred:
                return self._deferred[key][1]
            if name == "__dict__" and any(other is owner for other, _ in self._deferred.values()):
                raise HasEffect(f"reads the __dict__ of {with_article(owner)} that it changes", _CARRY_IT)
        self._read.add(key)
        return MISSING

    def write_attribute(self, owner: object, name: str, value: Any) -> None:
        """For a plain attribute: one that `object.__setattr__` would put in a dict or a slot."""
        key = id(owner), name
        if key not in self._deferred and self._holds(owner, name, value):
            return  # As in `self.mask = self.mask.to(device)`.
        was_read = key in self._read or (id(owner), "__dict__") in self._read
        self._log.examine([value] if type(value) is tuple else ())
        if was_read or not self._is_constant(value) or self._is_traced(owner) or self._shares_dict(owner):
            if type(owner).__dictoffset__ and not (self._is_traced(owner) or self._is_traced(value)):
                self._log.attribute(owner, name)  # Once it holds the value, there is nothing to refuse.
            raise self.refusal_to_set(owner, name)
        self._deferred[key] = owner, value

    def _holds(self, owner: object, name: str, value: Any) -> bool:
        """If not, the old value need not be logged: to store is right whatever that is."""
        if not type(owner).__dictoffset__ or dict.get(self._log.state_of(owner), name, MISSING) is not value:
            return False
        return self._log.attribute(owner, name) is value

    def write_buffer(self, module: torch.nn.Module, buffers: dict[str, Any], name: str, value: Any) -> None:
        raise self.refusal_to_set(module, name)

    def refusal_to_set(self, owner: object, name: str, verb: str = "sets") -> HasEffect:
        named = owner.__name__ if isinstance(owner, (type, ModuleType)) else with_article(owner)
        return HasEffect(f"{verb} the attribute {name!r} of {named}, which it did not make", _CARRY_IT)

    def check_is_unchanged(self, table: dict[str, Any]) -> None:
        """Native code is about to read this dict."""

    def sets_attribute(self, owner: object, name: str) -> bool:
        return False

    def read_cell(self, cell: CellType) -> Any:
        """Raises ValueError if it is empty."""
        return self._log.cell(cell)

    def write_cell(self, cell: CellType, name: str, value: Any) -> None:
        raise HasEffect(f"assigns to the nonlocal variable {name!r}", _CARRY_IT)

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        """MISSING if the namespace itself is to be asked."""
        return MISSING

    def write_global(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        raise HasEffect(f"assigns to the global variable {name!r}", _CARRY_IT)

    def change(self, owner: object, method: str, args: tuple[Any, ...]) -> Any:
        """Stands in for a method that changes a built-in container or iterator."""
        raise self.refusal_to_change(owner, method)

    def refusal_to_change(self, owner: object, method: str) -> HasEffect:
        remedy = {"append": _COLLECT_IT, "extend": _COLLECT_IT, "__next__": "pass its items in xs"}
        reason = f"{_VERBS.get(method, 'changes')} {with_article(owner)} that it did not make"
        return HasEffect(reason, remedy.get(method, _CARRY_IT))

    def deferred_values(self) -> list[Any]:
        return [value for _, value in self._deferred.values()]

    def commit(self) -> None:
        for (_, name), (owner, value) in self._deferred.items():
            object.__setattr__(owner, name, value)
        self._deferred.clear()

    def register_in(self, log: Log) -> int:
        """Where a replay has a function that does what `commit` would."""
        stores = tuple([(owner, name, value) for (_, name), (owner, value) in self._deferred.items()])
        return log.register_of_call(_committer, log.register_of(stores))

    def _shares_dict(self, owner: object) -> bool:
        """Whether anything else refers to its `__dict__`, and so could read past a deferred store.

        A replay need not ask: it checks that the dicts which the step reads are still distinct.
        """
        state, lone = _state_of(owner), object()
        return sys.getrefcount(state) > sys.getrefcount(lone) + 1 + self._log.references_to(state)

    def _is_constant(self, value: Any) -> bool:
        """A list would not do: the step could still put a traced value in it."""
        cls = type(value)
        if cls is tuple or cls is torch.Size:
            return all(map(self._is_constant, value))
        return cls in ATOMS or (issubclass(cls, torch.Tensor) and not self._is_traced(value))


def _state_of(owner: object) -> dict[str, Any]:
    try:
        state: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return state


def _committer(stores: tuple[tuple[object, str, Any], ...]) -> Callable[[], None]:
    def commit() -> None:
        for store in stores:
            object.__setattr__(*store)

    return commit
