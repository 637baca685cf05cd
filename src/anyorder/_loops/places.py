"""Where a step can keep something for the next. Each place can be read, set, and put back as it was."""

from collections.abc import Hashable
from types import CellType
from typing import Any, NamedTuple

from anyorder._tracing.purity.classes import MISSING


class Variable(NamedTuple):
    owner: CellType
    name: str

    @property
    def key(self) -> Hashable:
        return id(self.owner)

    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value


class Item(NamedTuple):
    """Of a list or a dict, which may be that of an object's attributes or of a module's buffers."""

    owner: Any
    at: Any
    name: str

    @property
    def key(self) -> Hashable:
        return id(self.owner), self.at

    def get(self) -> Any:
        return self.owner.get(self.at, MISSING) if isinstance(self.owner, dict) else self.owner[self.at]

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(self.at, None)
        else:
            self.owner[self.at] = value


class Contents(NamedTuple):
    """Of a list or a deque whose items move, as in a delay line."""

    owner: Any
    name: str

    @property
    def key(self) -> Hashable:
        return id(self.owner)

    def get(self) -> Any:
        return tuple(self.owner)

    def set(self, value: Any) -> None:
        self.owner.clear()
        self.owner.extend(value)


Location = Variable | Item | Contents
