"""Answers for a list of outputs while a step is recorded. Its last items may be the loop's state."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from anyorder._loops.numbers import Varying, computed, varying
from anyorder._loops.verdicts import Unsteady, reads_what_it_writes
from anyorder._lowering.refusal import Unfusable

_AT_ITS_END = "read only its last items, as in outputs[-1]"


class Growing:
    """`rate` is how many items a step is taken to add. `enter` makes the state of the n-th newest item.

    `added` is oldest first, even where the list grows at its front. A list that is filled has `positions`.
    """

    def __init__(self, items: Any, steps: int, rate: int, enter: Callable[[int, Any], Any]) -> None:
        self.items, self.rate, self._steps, self._enter = items, rate, steps, enter
        self.added: list[Any] = []
        self.positions: Sequence[int] | None = None
        self.newest: list[Any] = []  # What stands for those that were there, newest first.
        self.facts: set[str] = set()  # Shared with the lists that `+` makes of it.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.items)

    @property
    def at_front(self) -> bool:
        return "front" in self.facts

    def _note(self, *facts: str) -> None:
        self.facts.update(facts)
        if "filled" in self.facts and len(self.facts) > 1:
            raise reads_what_it_writes()
        if {"front", "back"} <= self.facts:
            raise Unfusable("reads a list of outputs at the end where it does not grow", _AT_ITS_END)

    def grow(self, items: Sequence[Any], at_front: bool = False) -> Growing:
        self._note("front" if at_front else "back")
        self.added += items[::-1] if at_front else items
        return self

    def fill(self, positions: Sequence[int], item: Any) -> None:
        if self.positions is not None:
            raise Unfusable("sets two items of a list of outputs", "append to it")
        self._note("filled")
        self.positions, self.added = positions, [item]

    def length(self) -> Any:
        if "filled" in self.facts:
            return len(self.items)
        self._note("counted")
        first = len(self.items) + len(self.added)
        return varying(range(first, first + self.rate * self._steps, self.rate)) if self.rate else first

    def _recent(self, age: int, at_front: bool) -> Any:
        """The newest item has age 0."""
        self._note("front" if at_front else "back")
        if age < len(self.added):
            return self.added[-1 - age]
        age -= len(self.added)
        if age >= len(self.items):
            raise Unsteady(
                "reads further back in a list than the list goes", "start the list with more items"
            )
        for older in range(len(self.newest), age + 1):
            self.newest.append(self._enter(older, self.items[older if at_front else -1 - older]))
        return self.newest[age]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is Varying:
            index = computed(operator.sub, index, self.length())
            if type(index) is int and -len(self.items) - len(self.added) <= index < 0:
                return self._recent(-1 - index, False)
        elif type(index) is int:
            if index < 0 or self.at_front:
                return self._recent(max(index, -1 - index), index >= 0)
            if index >= len(self.items):
                raise Unsteady("reads an item of a list that it has yet to add", _AT_ITS_END)
            self._note("back")
            return self.items[index]
        elif (
            type(index) is slice
            and type(index.start) is int
            and index.start < 0
            and index == slice(index.start, None)
        ):
            return type(self.items)([self._recent(age, False) for age in range(-index.start)][::-1])
        self.__iter__()

    def __bool__(self) -> bool:
        if not self.items and not self.added:
            raise Unsteady("tests a list that is empty at first")
        return True

    def __iter__(self, *args: Any) -> NoReturn:
        raise Unfusable("reads the whole of a list that grows at each step", _AT_ITS_END)

    __len__ = __eq__ = __ne__ = __contains__ = __repr__ = __mul__ = __rmul__ = __iter__

    def _joined(self, items: Any, at_front: bool) -> Growing:
        if type(items) is not type(self.items) or "rebound" not in self.facts:
            self.__iter__()
        longer = object.__new__(Growing)
        vars(longer).update(vars(self), added=copy.copy(self.added))
        return longer.grow(items, at_front)

    def __add__(self, items: Any) -> Growing:
        return self._joined(items, at_front=False)

    def __radd__(self, items: Any) -> Growing:
        return self._joined(items, at_front=True)

    def __iadd__(self, items: Any) -> Growing:
        return self.__add__(items) if type(self.items) is tuple else self.__iter__()
