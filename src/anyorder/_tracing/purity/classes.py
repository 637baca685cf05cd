"""Looks up what a class defines without running any of it."""

from collections.abc import Mapping
from typing import Any

MISSING: Any = object()

_OURS = tuple(
    f"anyorder.{name}"
    for name in ("_functional", "_loops", "_tracing", "_lowering", "_bridge", "_torch", "nn._dnc_memory")
)


def is_ours(module: object) -> bool:
    """Whether the module of that name runs unwatched."""
    return isinstance(module, str) and module.startswith(_OURS)


class Members(dict[str, Any]):
    """A class's attributes by name, unbound, or MISSING."""

    __slots__ = ("namespaces",)
    namespaces: list[Mapping[str, Any]]

    def __missing__(self, name: str) -> Any:
        for defined in self.namespaces:
            if name in defined:
                self[name] = member = defined[name]
                return member
        self[name] = MISSING
        return MISSING


class Classes(dict[type, Members]):
    """Good for one run only: a step cannot patch a class, but anyone can between two runs."""

    __slots__ = ()

    def __missing__(self, cls: type) -> Members:
        self[cls] = members = Members()
        members.namespaces = [*map(vars, cls.__mro__)]
        return members
