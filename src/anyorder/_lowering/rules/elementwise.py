"""Makes the rule of an elementwise op from its formula, with PyTorch's promotion of dtypes."""

import inspect
from collections.abc import Callable, Container
from typing import Any

import torch

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.axes import broadcasting
from anyorder._lowering.dtypes import held_as
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.table import RULES, Function, Rule
from anyorder._lowering.terms import Term

Working = Callable[[Site], DType]


def as_result(site: Site) -> DType:
    return site.dtype


def as_numbers(site: Site) -> DType:
    """Booleans are added and compared as integers."""
    return DType.INT64 if site.dtype is DType.BOOL else site.dtype


def as_booleans(site: Site) -> DType:
    return DType.BOOL


def common_dtype(site: Site) -> torch.dtype:
    """That of an op's first two arguments, which its result does not show."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Term):
            return x
        tensor = torch.zeros((1,) * bool(x.shape), dtype=x.dtype)
        return tensor.item() if x.is_number else tensor

    first, *others = map(stand_in, site.application.arguments.values())
    return torch.result_type(first, others[0] if others else first)


def as_operands(site: Site) -> DType:
    dtype = held_as(common_dtype(site))
    return DType.INT64 if dtype is DType.BOOL else dtype


def elementwise(
    *names: str, working: Working = as_numbers, static: Container[str] = ()
) -> Callable[[Function], Function]:
    """The formula gets tensors and numbers as values of the working dtype, but those named in `static`."""

    def register(formula: Function) -> Function:
        def restate(site: Site, **arguments: Any) -> Any:
            dtype = working(site)
            for name, x in arguments.items():
                if isinstance(x, Operand) or (isinstance(x, (int, float)) and name not in static):
                    arguments[name] = site.value_of(x, dtype)
            return formula(**arguments)

        parameters = frozenset(inspect.signature(formula).parameters)
        RULES.update(dict.fromkeys(names, Rule(restate, parameters, broadcasting, True, False, False)))
        return formula

    return register


def unary(op: Op) -> Callable[[Value], Value]:
    return lambda x: x.apply(op)


def binary(op: Op) -> Callable[[Value, Value], Value]:
    return lambda x, other: x.apply(op, other)


def with_history(value: Value, history: Value) -> Value:
    """One value, with the derivatives of another."""
    if not value.dtype.is_float:
        return value
    return value.detach() + (abs(history) < float("inf")).where(history - history.detach(), 0)


def flat_in(x: Value, value: Value) -> Value:
    """A value that only compares `x`. PyTorch still links it to `x`, and it then needs a gradient."""
    return value - abs(x.apply(Op.SIGN)) * 0  # Subtracting a positive zero keeps the sign of a zero.
