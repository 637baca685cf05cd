"""Looks up what a class defines without running any of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyorder._lowering.refusal import Unfusable

MISSING: Any = object()

_OURS = tuple(
    f"anyorder.{name}"
    for name in ("_functional", "_loops", "_tracing", "_lowering", "_bridge", "_torch", "nn._dnc_memory")
)


def is_ours(module: object) -> bool:
    """Whether the module of that name runs unwatched."""
    return isinstance(module, str) and module.startswith(_OURS) and module != "anyorder._functional.wrappers"


class Members(dict[str, Any]):
    """A class's attributes by name, unbound, or MISSING."""

    __slots__ = ("bases", "definition")
    bases: tuple[type, ...]
    definition: Callable[[type, str], Any]

    def __missing__(self, name: str) -> Any:
        for base in self.bases:
            member = self.definition(base, name)
            if member is not MISSING:
                break
        self[name] = member
        return member


def _definition(cls: type, name: str) -> Any:
    return vars(cls).get(name, MISSING)


class Classes(dict[type, Members]):
    """Good for one run only: a step cannot patch a class, but anyone can between two runs."""

    __slots__ = ("_definition",)

    def __init__(self, definition: Callable[[type, str], Any] = _definition) -> None:
        self._definition = definition

    def __missing__(self, cls: type) -> Members:
        meta = type(cls)
        if meta is not type and (meta.__eq__, meta.__hash__) != (type.__eq__, type.__hash__):
            # This table could take it for another class.
            raise Unfusable(f"uses a {cls.__name__}, whose metaclass has an __eq__ or __hash__ of its own")
        self[cls] = members = Members()
        members.bases, members.definition = cls.__mro__, self._definition
        return members
