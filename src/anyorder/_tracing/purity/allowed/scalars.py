"""Numbers, strings and the functions of them."""

from __future__ import annotations

import bisect
import builtins
import cmath
import math
import operator
import re
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from anyorder._lowering.refusal import ReadsValues
from anyorder._tracing.purity import operators
from anyorder._tracing.purity.allowed.objects import allocate
from anyorder._tracing.purity.calls import call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import name_of
from anyorder._tracing.purity.inert import (
    ATOMS,
    COMPUTING,
    NUMBER_OPERATORS,
    NUMPY_SCALARS,
    PRINTING,
    require_inert,
)
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.purity.operators import OPERATORS, binary
from anyorder._tracing.purity.rules import (
    METHODS,
    Args,
    Kwargs,
    Rule,
    allow,
    allow_from,
    allow_methods,
    asking,
    computing,
    making,
    stands_for,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

for _cls in (*(ATOMS - NUMPY_SCALARS), slice, re.Pattern, re.Match):
    METHODS[_cls, None] = computing
# These decline an operand of another kind without asking it anything.
allow_methods((int, bool, float, complex), " ".join(NUMBER_OPERATORS), unchecked)
allow_methods((str, bytes, range, type(None)), "__eq__ __ne__ __lt__ __le__ __gt__ __ge__", unchecked)
allow_methods((str, bytes, range), "__iter__ __reversed__", making)
allow_methods((re.Match,), "group groups groupdict start end span __getitem__", unchecked)
allow_from(builtins, "range complex ord chr bin hex oct", computing)
allow(computing, bisect.bisect_left, bisect.bisect_right)
allow(asking(PRINTING), ascii)


def _mathematical(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if any(map(watcher.host.is_traced, args)) and hasattr(torch, function.__name__):
        raise ReadsValues(f"write torch.{function.__name__} for {name_of(function)}")
    return computing(watcher, function, args, kwargs)


for _module in (math, cmath):
    allow_from(
        _module, " ".join(name for name in dir(_module) if callable(getattr(_module, name))), _mathematical
    )


def _subclass_instance(watcher: Watcher, new: Any, args: Args, kwargs: Kwargs) -> Any:
    require_inert(watcher, new, (*args[1:], *kwargs.values()), COMPUTING)
    return allocate(watcher, new, args, kwargs)


def _interpolate(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    values = (*args, *kwargs.values())
    require_inert(watcher, method, values, PRINTING)
    return computing(watcher, method, args, kwargs)


def _over_items(position: int) -> Rule:
    def rule(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        listed = [items_of(watcher, arg) if index == position else arg for index, arg in enumerate(args)]
        return computing(watcher, function, tuple(listed), kwargs)

    return rule


allow_methods((int, float, str), "__new__", _subclass_instance)
allow_methods((str,), "format format_map __mod__", _interpolate)
allow_methods((str, bytes), "join", _over_items(1))
allow(_over_items(0), math.prod, math.fsum)


def _by_method(name: str) -> Rule:
    """For a function that asks an object's own method, and is native on anything that has none in Python."""

    def rule(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        is_object = len(args) == 1 and not kwargs and type(args[0]) not in ATOMS
        if is_object and watcher.classes[type(args[0])][name] is not MISSING:
            result = call_special(watcher, args[0], name)
            return computing(watcher, function, (result,), kwargs) if function in (int, float) else result
        return computing(watcher, function, args, kwargs)

    return rule


for _function in (int, float, str, repr, abs, round, hash, math.floor, math.ceil, math.trunc):
    allow(_by_method(f"__{_function.__name__}__"), _function)
for _name in ("abs", "neg", "pos", "invert"):
    allow(_by_method(f"__{_name}__"), getattr(operator, _name))


@stands_for(format)
def _format(watcher: Watcher, value: Any, specification: str = "", /) -> Any:
    return call_special(watcher, value, "__format__", specification)


@stands_for(bool, operator.truth)
def _bool(watcher: Watcher, value: Any = False, /) -> bool:
    return operators.truth(watcher, value)


@stands_for(operator.not_)
def _not(watcher: Watcher, value: Any, /) -> bool:
    return not operators.truth(watcher, value)


def _operate(op: operators.Operator, watcher: Watcher, left: Any, right: Any, /) -> Any:
    return binary(watcher, op, left, right)


def _power(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 2 and not kwargs:
        return binary(watcher, OPERATORS["**"], *args)
    return computing(watcher, function, args, kwargs)


for _op in OPERATORS.values():
    stands_for(_op.function)(partial(_operate, _op))
allow(_power, pow)
stands_for(len)(operators.length)
stands_for(operator.index)(operators.as_index)
stands_for(operator.contains)(operators.contains)
stands_for(operator.getitem)(operators.get_item)
