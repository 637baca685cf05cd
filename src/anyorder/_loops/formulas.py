"""The Python numbers of a loop, as formulas of its position and of the numbers that it starts with.

They are worked out by Python's own arithmetic, so each step's value is the one that the loop would have.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from anyorder._loops.verdicts import Why

NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQfd")})
_ERRORS = (ArithmeticError, ValueError, TypeError, LookupError)
# What is kept of earlier calls: a few megabytes for each formula, at most.
_MOST_KEPT, _MOST_KEPT_STEPS = 256, 1 << 17
_CHANGES_TYPE = Why("changes the type of a number that it keeps", "start that number as a float")


class Origin(Enum):
    CONSTANT = auto()
    GIVEN = auto()  # `value` is the place, among a call's values, of a list that holds it.
    POSITION = auto()  # Of the step, among the loop's items.
    COUNTER = auto()  # Starts as its operand, and is then what the step before left.
    DRAWN = auto()  # By the `random()` of its operand.


class Formula(NamedTuple):
    function: Any  # An origin, or what is applied to the operands.
    operands: tuple[int, ...]
    value: Any
    cls: type
    is_steady: bool  # The same at every step.


def copy_of(generator: Any) -> Any:
    """A shallow copy of NumPy's shares its state, and a deep one of Python's is slow."""
    return copy.copy(generator) if type(generator) is random.Random else copy.deepcopy(generator)


def within(index: int, size: int, width: int = 1) -> int:
    """The index counted from the front."""
    if not -size <= index <= size - width:
        raise IndexError
    return int(index) % size


class Formulas:
    """Each is known by its number. `required` are those that must be true, and what to say where not."""

    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self.nexts: dict[int, int] = {}  # By the counter.
        self.required: dict[int, Why] = {}
        self.failures: dict[int, Why] = {}  # What to say where one raises.
        # Each gives how many of the first steps are as the recorded one.
        self.limits: list[tuple[Callable[[Columns], int], Why]] = []
        self.draws: list[int] = []
        self._numbers: dict[Any, int] = {}
        self._given: list[int] = []
        self._kept: dict[Any, Columns] = {}

    def add(self, function: Any, operands: tuple[int, ...], cls: type, value: Any = None) -> int:
        is_source = function in (Origin.POSITION, Origin.COUNTER, Origin.DRAWN)
        key = function, operands, cls, repr(value)
        if key not in self._numbers or function is Origin.COUNTER:
            is_steady = not is_source and all(self.formulas[at].is_steady for at in operands)
            self._numbers[key] = len(self.formulas)
            self.formulas.append(Formula(function, operands, value, cls, is_steady))
            self._given += [value] * (function is Origin.GIVEN)
            self.draws += [self._numbers[key]] * (function is Origin.DRAWN)
        return self._numbers[key]

    def behind(self, number: int) -> set[int]:
        found = {number}
        for at in range(number, -1, -1):
            found.update(self.formulas[at].operands if at in found else ())
        return found

    def columns(self, values: Sequence[Any], positions: range, is_kept: bool = True) -> Columns:
        """For as many of these steps as are alike."""
        given = [values[at][0] for at in self._given]
        if (
            not is_kept
            or self.draws
            or not all(type(each) in NUMBERS or type(each) is range for each in given)
        ):
            return Columns(self, values, positions)
        key = positions, repr(given)
        found = self._kept.get(key)
        if found is None:
            steps = sum([each.steps for each in list(self._kept.values())])
            if len(self._kept) >= _MOST_KEPT or steps > _MOST_KEPT_STEPS:
                self._kept.clear()
            found = self._kept[key] = Columns(self, values, positions)
        return found


class Columns:
    """Each formula's value at each of `steps` steps. If those are not all, `why` tells what the next does."""

    def __init__(self, formulas: Formulas, values: Sequence[Any], positions: range) -> None:
        self.steps, self._positions = len(positions), positions
        self.why: Why | None = None
        self.derived: dict[Any, Any] = {}  # For whoever makes something of the columns alone.
        self._all = formulas.formulas
        self._found: dict[int, Any] = {}  # A steady formula has one value, and any other a sequence.
        self._work_out(formulas, values)
        for limit, why in formulas.limits:
            if self.steps:
                self._cut(limit(self), why)

    def __getitem__(self, number: int) -> Sequence[Any]:
        found = self._found[number]
        return [found] * self.steps if self._all[number].is_steady else found[: self.steps]

    def at(self, number: int, step: int) -> Any:
        return self._found[number] if self._all[number].is_steady else self._found[number][step]

    def _cut(self, steps: int, why: Why | None) -> None:
        if steps < self.steps:
            self.steps, self.why = steps, why

    def _work_out(self, formulas: Formulas, values: Sequence[Any]) -> None:
        """Whole columns where that can be done. Counters that feed each other go a step at a time."""
        waiting = list(range(len(self._all)))
        while waiting and self.steps:
            left = [at for at in waiting if self.steps and not self._try(at, formulas, values)]
            if len(left) == len(waiting):
                self._count_together(left, formulas)
            waiting = [at for at in left if at not in self._found]

    def _try(self, at: int, formulas: Formulas, values: Sequence[Any]) -> bool:
        function, operands, value, _, is_steady = self._all[at]
        if not all(operand in self._found for operand in operands):
            return False
        column: Any
        if function is Origin.CONSTANT or function is Origin.GIVEN:
            column = [value if function is Origin.CONSTANT else values[value][0]]
        elif function is Origin.POSITION:
            column = self._positions
        elif function is Origin.DRAWN:
            column = self._drawn(formulas.draws)[formulas.draws.index(at) :: len(formulas.draws)]
        elif function is Origin.COUNTER:
            column = self._counted(at, formulas.nexts.get(at, at))
            if column is None:
                return False
        else:
            column = None if is_steady else _as_range(function, [self._found[each] for each in operands])
            if column is None:
                column = _until_error(map(function, *map(self._each_step, operands)), is_steady or self.steps)
        self._keep(at, column, formulas)
        return True

    def _each_step(self, at: int) -> Iterable[Any]:
        return itertools.repeat(self._found[at]) if self._all[at].is_steady else self._found[at]

    def _keep(self, at: int, column: Sequence[Any], formulas: Formulas) -> None:
        cls, is_steady = self._all[at][3:]
        self._cut(self.steps if is_steady and column else len(column), formulas.failures.get(at))
        if (type(column) is not range or cls is not int) and set(map(type, column)) - {cls}:
            self._cut(_first(type(each) is not cls for each in column), _CHANGES_TYPE)
        if at in formulas.required and not all(column):
            self._cut(_first(map(operator.not_, column)), formulas.required[at])
        self._found[at] = column[0] if is_steady and column else column

    def _drawn(self, draws: list[int]) -> list[float]:
        """The generator is left as it was, since it is not yet known how many steps will be launched."""
        if "drawn" not in self.derived:
            ahead = copy_of(self._found[self._all[draws[0]].operands[0]])
            self.derived["drawn"] = [ahead.random() for _ in range(self.steps * len(draws))]
        return self.derived["drawn"]  # type: ignore[no-any-return]

    def draw(self, draws: list[int], steps: int) -> None:
        """Moves the generator on, as that many steps do."""
        generator = self._found[self._all[draws[0]].operands[0]]
        for _ in range(steps * len(draws)):
            generator.random()

    def _counted(self, counter: int, following: int) -> Sequence[Any] | None:
        start = self._found[self._all[counter].operands[0]]
        if following == counter:
            return [start] * self.steps
        if following in self._found:
            return [start, *itertools.islice(self._each_step(following), self.steps - 1)]
        function, operands = self._all[following][:2]
        if len(operands) != 2 or operands[0] != counter or operands[1] not in self._found:
            return None
        by = self._found[operands[1]]
        if function in (operator.add, operator.sub) and type(start) is type(by) is int and by:
            by = function(0, by)
            return range(start, start + by * self.steps, by)
        return _until_error(
            itertools.accumulate(self._each_step(operands[1]), function, initial=start), self.steps
        )

    def _count_together(self, waiting: list[int], formulas: Formulas) -> None:
        counters = [at for at in waiting if self._all[at].function is Origin.COUNTER]
        needed = {formulas.nexts[at] for at in counters}
        for at in reversed(waiting):
            needed.update(self._all[at].operands if at in needed else ())
        inner = [(at, *self._all[at][:2]) for at in waiting if at in needed and at not in counters]
        outer = [(at, iter(self._each_step(at))) for at in needed if at in self._found]
        now = {at: self._found[self._all[at].operands[0]] for at in counters}
        rows = []
        with contextlib.suppress(*_ERRORS):  # The formula that raised does so again, and cuts the steps.
            for _ in range(self.steps):
                rows.append([now[at] for at in counters])
                now.update({at: next(column) for at, column in outer})
                for at, function, operands in inner:
                    now[at] = function(*[now[each] for each in operands])
                now.update({at: now[formulas.nexts[at]] for at in counters})
        for at, column in zip(counters, zip(*rows, strict=True), strict=True):
            self._keep(at, column, formulas)


def _first(flags: Iterable[bool]) -> int:
    return operator.indexOf(flags, True)


def _until_error(values: Iterable[Any], most: int) -> list[Any]:
    found: list[Any] = []
    with contextlib.suppress(*_ERRORS):
        found.extend(itertools.islice(values, most))
    return found


def _as_range(function: Any, operands: list[Any]) -> range | None:
    """Evenly spaced integers stay so, which costs nothing and lets steps be selected with no copy."""
    kinds = tuple(map(type, operands))
    if kinds in ((range, int), (int, range)) and function in (operator.add, operator.sub, operator.mul):
        spaced = operands[kinds.index(range)]
        first, second = [
            function(*[at if each is spaced else each for each in operands])
            for at in (spaced.start, spaced.start + spaced.step)
        ]
        return (
            range(first, first + (second - first) * len(spaced), second - first) if first != second else None
        )
    if function is within and kinds == (range, int, int) and operands[0]:
        spaced, size, width = operands
        low, high = (0, size - width) if spaced[0] >= 0 else (-size, min(-1, size - width))
        if low <= spaced[0] <= high:
            inside = range(spaced.start, high + 1 if spaced.step > 0 else low - 1, spaced.step)[: len(spaced)]
            crosses_zero = len(inside) < len(spaced) and -size <= spaced[len(inside)] <= size - width
            return None if crosses_zero else range(inside.start - low, inside.stop - low, inside.step)
    return None


def evenly(positions: Sequence[int]) -> Sequence[int]:
    """A range, where the integers are evenly spaced."""
    if type(positions) is range or (len(positions) > 1 and positions[0] == positions[1]):
        return positions
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    spaced = range(positions[0], positions[0] + step * len(positions), step)
    return spaced if list(spaced) == list(positions) else positions


NO_COLUMNS = Columns(Formulas(), (), range(0))
