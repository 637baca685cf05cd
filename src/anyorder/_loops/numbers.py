"""What a recorded step gets in place of a Python number that may be another at each step.

One that is known beforehand, as the index is, has a formula. One that was read from a tensor is still a
tensor with no axes, in the precision of Python's numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from anyorder._loops.formulas import NUMBERS, Formulas, Origin
from anyorder._loops.verdicts import MayRaise, Why
from anyorder._lowering.refusal import ReadsValues
from anyorder._lowering.rules.creation import require
from anyorder._tracing.purity import Position
from anyorder._tracing.recording.recorder import as_one_call

AS_A_STEP = "use it only in arithmetic, or to select one step as in x[:, t]"
EXACT = {bool: torch.bool, int: torch.int64, float: torch.float64}
_AS_IT_IS = "uses the index, or another number that changes, as a size, a key or text"
_SAFE_FACTOR = 1 << 31  # Python's integers do not overflow.


class Clock(Protocol):
    """The recording that a number belongs to."""

    device: torch.device
    formulas: Formulas
    firsts: dict[int, Any]  # Each formula's value at the step that is recorded.
    locate: Callable[[], Position]

    def decide(self, condition: Any) -> bool: ...

    def tensor_of(self, number: Any, dtype: torch.dtype) -> Tensor: ...

    def pin(self, number: Varying, why: Why) -> Any: ...


class Varying:
    """`formula` is the number of its formula, or None if it has a `tensor`."""

    __slots__ = ("clock", "cls", "formula", "tensor")

    def __init__(self, clock: Clock, cls: type, formula: Any, tensor: Any = None) -> None:
        self.clock, self.cls, self.formula, self.tensor = clock, cls, formula, tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.cls

    @property
    def first(self) -> Any:
        if self.formula is None:
            raise ReadsValues("use that number only in arithmetic, in a test or as an index")
        return self.clock.firsts[self.formula]

    def __bool__(self) -> bool:
        return self.clock.decide(self.tensor if self.formula is None else computed(bool, self))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(map(is_number, args)):
            return computed(ufunc, *args)
        return getattr(ufunc, method)(*map(pinned, args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.cls, name):
            raise AttributeError(name)
        return (lambda: computed(_item, self)) if name == "item" else getattr(pinned(self), name)


def _item(number: Any) -> Any:
    return number.item()


def class_of(number: Any) -> type:
    return number.cls if type(number) is Varying else type(number)


def is_number(value: Any) -> bool:
    return type(value) is Varying or type(value) in NUMBERS


def is_traced(value: Any) -> bool:
    return type(value) is Varying and value.formula is None


def is_steady(value: Any) -> bool:
    if type(value) is not Varying:
        return True
    return value.formula is not None and value.clock.formulas.formulas[value.formula].is_steady


def first_of(value: Any) -> Any:
    return value.first if type(value) is Varying else value


def pinned(value: Any, reason: str = _AS_IT_IS, remedy: str = AS_A_STEP) -> Any:
    """The value at the recorded step. The plan then serves only steps that have the same."""
    if type(value) is not Varying:
        return value
    return value.clock.pin(value, Why(reason, remedy, value.clock.locate()))


def new_number(
    clock: Clock, function: Any, operands: tuple[int, ...], first: Any, value: Any = None
) -> Varying:
    formula = clock.formulas.add(function, operands, type(first), value)
    clock.firsts[formula] = first
    return Varying(clock, type(first), formula)


def formula_of(clock: Clock, value: Any) -> int:
    number = value if type(value) is Varying else new_number(clock, Origin.CONSTANT, (), value, value)
    return int(number.formula)


def computed(function: Callable[..., Any], *operands: Any, failure: Why | None = None) -> Any:
    clock = next((each.clock for each in operands if type(each) is Varying), None)
    if any(map(is_traced, operands)):
        return _computed_as_tensors(function, operands)
    try:
        first = function(*map(first_of, operands))
    except (ArithmeticError, ValueError, TypeError, LookupError) as error:
        raise (failure or Why(f"raises {type(error).__name__}", kind=MayRaise)).refusal() from None
    if clock is None:
        return first
    if type(first) not in NUMBERS:
        return function(*map(pinned, operands))
    number = new_number(clock, function, tuple([formula_of(clock, each) for each in operands]), first)
    why = failure or Why("raises an error at some steps", None, clock.locate(), MayRaise)
    clock.formulas.failures.setdefault(number.formula, why)
    return number


def read_from(clock: Clock, tensor: Tensor) -> Varying:
    """What `item()` gives."""
    if tensor.numel() != 1 or tensor.is_complex():
        raise ReadsValues
    cls = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    return Varying(clock, cls, None, tensor.detach().reshape(()).to(clock.device, EXACT[cls], copy=True))


def check(condition: Tensor) -> None:
    as_one_call(require, condition, "Python raises an error")


def _whole(x: Tensor) -> Tensor:
    check(x.abs() < 2**62)
    return x.to(torch.int64)


_COMPARISONS = {getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_DIVISIONS = {operator.truediv, operator.floordiv, operator.mod}
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, abs)},
    **{each: each for each in (*_COMPARISONS, *_DIVISIONS, operator.pow)},
    **{getattr(math, name): getattr(torch, name) for name in ("isnan", "isinf", "isfinite", "sqrt", "exp")},
    **{getattr(math, name): getattr(torch, name) for name in ("log", "log10", "sin", "cos", "tanh")},
    **{math.floor: torch.floor, math.ceil: torch.ceil, round: torch.round, int: torch.trunc},
    **{float: torch.clone, bool: torch.clone, operator.pos: torch.clone},
    min: lambda a, b: torch.where(b < a, b, a),
    max: lambda a, b: torch.where(b > a, b, a),
}


def _computed_as_tensors(function: Any, operands: tuple[Any, ...]) -> Varying:
    classes = list(map(class_of, operands))
    is_unary = len(operands) == 1 or getattr(operator, function.__name__, None) is function
    is_choice = function in (min, max) and len(operands) == 2 and classes[0] is classes[1]
    is_odd = function is operator.pow and float not in classes
    if (
        function not in _ON_TENSORS
        or not set(classes) <= EXACT.keys()
        or not (is_unary or is_choice)
        or is_odd
    ):
        raise ReadsValues(f"compute {function.__name__} with tensors")
    clock, cls = next(filter(is_traced, operands)).clock, type(function(*[each(1) for each in classes]))
    is_whole = float not in (*classes, cls) and getattr(math, function.__name__, None) is not function
    tensors = [clock.tensor_of(each, torch.int64 if is_whole else torch.float64) for each in operands]
    if function in _DIVISIONS:
        check(tensors[1] != 0)
    if function is operator.mul and is_whole:
        check((tensors[0].abs() < _SAFE_FACTOR) & (tensors[1].abs() < _SAFE_FACTOR))
    result = tensors[0] if is_whole and function in (int, round) else _ON_TENSORS[function](*tensors)
    if cls is float and (function is operator.pow or function.__module__ == "math"):
        check(result.isfinite())
    return Varying(clock, cls, None, _whole(result) if cls is int and not is_whole else result.to(EXACT[cls]))


def _operator(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if (
            any(type(other) in (list, tuple, str, complex) for other in others)
            and function not in _COMPARISONS
        ):
            return function(*others, pinned(self)) if is_reflected else function(pinned(self), *others)
        if not all(map(is_number, others)):
            return NotImplemented
        return computed(function, *others, self) if is_reflected else computed(function, self, *others)

    return method


def _of_pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(pinned(self), *map(pinned, args))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), False))
for _name in "eq ne lt le gt ge neg pos abs invert".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), False))
for _function in (operator.index, int, float, complex, hash, format, repr, str, divmod, round):
    setattr(Varying, f"__{_function.__name__}__", _of_pinned(_function))
