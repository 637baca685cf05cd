"""Where a step can keep something for the next."""

import contextlib
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

from anyorder._tracing.purity.classes import MISSING


class Kind(NamedTuple):
    """`get` takes an owner and a key, and gives MISSING for nothing. `set` also takes the value."""

    get: Callable[[Any, Any], Any]
    set: Callable[[Any, Any, Any], None]


def contents_of(cell: CellType, _: Any = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _set_cell(cell: CellType, _: Any, value: Any) -> None:
    cell.cell_contents = value


def _attribute(owner: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(owner, name)
    return MISSING


def buffers_of(module: Any) -> Any:
    return object.__getattribute__(module, "__dict__").get("_buffers", {})


def _set_buffer(module: Any, name: str, tensor: Any) -> None:
    buffers_of(module)[name] = tensor


def _refill(owner: Any, _: Any, members: Any) -> None:
    """Another thread never sees it empty."""
    if isinstance(owner, dict):
        owner.update(members)
    else:
        for at, member in enumerate(members):
            owner[at] = member


VARIABLE = Kind(contents_of, _set_cell)
ATTRIBUTE = Kind(_attribute, object.__setattr__)
GLOBAL = Kind(lambda owner, key: dict.get(owner, key, MISSING), dict.__setitem__)
BUFFER = Kind(lambda owner, key: buffers_of(owner).get(key, MISSING), _set_buffer)
CONTENTS = Kind(lambda owner, _: owner, _refill)  # All the items of a list, a deque or a dict.


class Place(NamedTuple):
    """In a plan, the owner is its place among the values of a call."""

    kind: Kind
    owner: Any
    key: Any
    name: str  # In the user's words.

    @property
    def address(self) -> tuple[int, Any]:
        return id(self.owner), self.key
