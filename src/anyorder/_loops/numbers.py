"""Python numbers that change from step to step, as the index does. Their value at every step is known."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from anyorder._loops.verdicts import MayRaise, Unsteady
from anyorder._lowering.refusal import Unfusable

NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQfd")})


class Varying:
    """`made_by` is the function and the operands that gave it."""

    __slots__ = ("at_each_step", "made_by")

    def __init__(self, values: Sequence[Any], made_by: tuple[Any, ...] = ()) -> None:
        self.at_each_step, self.made_by = values, made_by

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return class_of(self)

    def __bool__(self) -> bool:
        truths = list(map(bool, self.at_each_step))
        if all(truths) or not any(truths):
            return truths[0]
        settles = len(truths) - truths[::-1].index(not truths[-1])
        remedy = "select with torch.where, or split the loop where the branch changes"
        raise Unsteady("takes a branch that changes with the index", remedy, settles)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return computed(ufunc, *args) if method == "__call__" and not kwargs else _refuse()


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unfusable(
        "uses the index, or another number that changes, as a size, a key or text",
        "use it only in arithmetic, or to select one step as in x[:, t]",
    )


def class_of(number: Any) -> type:
    if type(number) is not Varying:
        return type(number)
    values = number.at_each_step
    if type(values) is not range and len(set(map(type, values))) > 1:
        raise Unsteady("has a number that is an int at some steps and a float at others", "make it a float")
    return type(values[0])


def is_number(value: Any) -> bool:
    return type(value) is Varying or type(value) in NUMBERS


def varying(values: Sequence[Any], made_by: tuple[Any, ...] = ()) -> Any:
    """A number that never changes is left as it is."""
    if type(values) is not range:
        classes = set(map(type, values))
        if not classes <= NUMBERS:
            _refuse()
        if len(classes) == 1 and values.count(values[0]) == len(values) and not _has_both_zeros(values):
            return values[0]
    return Varying(values, made_by)


def _has_both_zeros(values: Sequence[Any]) -> bool:
    return isinstance(values[0], float) and not values[0] and len(set(np.signbit(values).tolist())) > 1


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    """By Python's own arithmetic, so each step's value is the one that the loop would have."""
    if not all(map(is_number, operands)):
        _refuse()
    columns = [x.at_each_step if type(x) is Varying else itertools.repeat(x) for x in operands]
    try:
        values = list(map(function, *columns))
    except (ArithmeticError, ValueError, TypeError) as error:
        raise MayRaise(f"raises {type(error).__name__} at some steps") from None
    return varying(values, (function, *operands))


def as_range(values: Sequence[int]) -> Sequence[int]:
    """Where the integers are evenly spaced."""
    if type(values) is range or len(values) < 2 or values[0] == values[1]:
        return values
    step = values[1] - values[0]
    spaced = range(values[0], values[0] + step * len(values), step)
    return spaced if list(spaced) == list(values) else values


def following(start: Any, entering: Any, leaving: Any, steps: int) -> list[Any]:
    """A guess at a variable's value on entering each step. The next recording shows if it is right."""
    if type(leaving) is not Varying:
        if type(entering) is Varying:
            return [start, *[leaving] * (steps - 1)]
        return list(itertools.accumulate([leaving - start] * (steps - 1), initial=start))
    function, *operands = leaving.made_by or (None,)
    if len(operands) == 2 and sum([x is entering for x in operands]) == 1 and type(entering) is Varying:
        is_first = operands[0] is entering
        other = operands[is_first]
        others = other.at_each_step[:-1] if type(other) is Varying else [other] * (steps - 1)
        advance = function if is_first else lambda own, given: function(given, own)
        try:
            return list(itertools.accumulate(others, advance, initial=start))
        except (ArithmeticError, ValueError, TypeError):
            pass
    return [start, *leaving.at_each_step[:-1]]


def _operator(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if not all(map(is_number, others)):
            return NotImplemented
        return computed(function, *others, self) if is_reflected else computed(function, self, *others)

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), False))
for _name in "eq ne lt le gt ge neg pos abs invert".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), False))
for _name in "index int float complex hash format repr str array divmod rdivmod".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _refuse)
