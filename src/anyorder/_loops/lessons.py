"""What the recordings of one step have shown so far. Objects are known by their address."""

from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from anyorder._loops.verdicts import Learnt
from anyorder._tracing.purity import Position

# A part of the state: the address of its place, and then the keys that lead to it.
Name = tuple[Hashable, ...]


@dataclass
class Lessons:
    places: set[Hashable] = field(default_factory=set)  # The addresses of those that the step sets.
    # Containers that the step changes. It gets a copy of each, or for a list a table.
    copied: dict[int, Any] = field(default_factory=dict)
    tables: dict[int, Any] = field(default_factory=dict)
    at_front: set[Hashable] = field(default_factory=set)  # The lists that grow there.
    rings: set[Hashable] = field(default_factory=set)  # The lists that are one carry.
    plain: set[Hashable] = field(default_factory=set)  # Variables that only seemed to be lengthened by `+`.
    records: set[int] = field(default_factory=set)  # Objects whose attributes it sets.
    namespaces: dict[int, Any] = field(default_factory=dict)  # The dicts behind those, and behind globals.
    changed: dict[int, Tensor] = field(default_factory=dict)  # In place.
    # The axis and the width of the slices that it writes by the index.
    filled: dict[int, tuple[int, int | None]] = field(default_factory=dict)
    fixed: set[Name] = field(default_factory=set)  # Passed on as they came.
    used_up: set[Name] = field(default_factory=set)  # Changed in place, and then replaced.
    traced: set[Name] = field(default_factory=set)  # Numbers that depend on tensors.
    grown: dict[Name, int] = field(default_factory=dict)  # The axis along which `cat` lengthens a tensor.
    changing: Set[str] = frozenset()  # Variables that held other numbers at earlier calls.
    read_whole_at: Position = None  # Where it last used all of a list that seemed to grow.
    lifts: bool = True  # Whether a number that no step changes is a formula, so that one plan serves for any.

    def has_identity(self, value: Any) -> bool:
        """Whether the step changes it, so that no copy of it will do."""
        return any(id(value) in known for known in (self.copied, self.tables, self.records))

    def copy(self, container: Any) -> Learnt:
        self.tables.pop(id(container), None)
        self.copied[id(container)] = container
        return Learnt()

    def change(self, tensor: Tensor) -> Learnt:
        self.filled.pop(id(tensor), None)
        self.changed[id(tensor)] = tensor
        return Learnt()
