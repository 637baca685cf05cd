"""Elementwise arithmetic, comparisons and selection."""

import math
from collections.abc import Callable

import torch

from anyorder import _torch
from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.axes import broadcasting
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.rules.elementwise import (
    as_booleans,
    as_numbers,
    as_operands,
    as_result,
    binary,
    common_dtype,
    elementwise,
    unary,
)
from anyorder._lowering.table import rule
from anyorder._transforms.rules import truncate

# These become products and roots. Others are given at launch, so an annealed one compiles nothing.
_COMMON_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)

elementwise("neg")(unary(Op.NEG))
elementwise("abs")(unary(Op.ABS))
elementwise("sign", "sgn")(unary(Op.SIGN))
elementwise("reciprocal")(lambda x: 1 / x)
elementwise("add")(lambda x, other, alpha: x + other * alpha)
elementwise("sub")(lambda x, other, alpha: x - other * alpha)
elementwise("rsub")(lambda x, other, alpha: other - x * alpha)
elementwise("mul")(binary(Op.MUL))
elementwise("maximum")(binary(Op.MAXIMUM))
elementwise("minimum")(binary(Op.MINIMUM))
elementwise("fmax")(lambda x, other: ((x >= other) | other.differs(other)).where(x, other))
elementwise("fmin")(lambda x, other: ((x <= other) | other.differs(other)).where(x, other))

elementwise("isnan", working=as_operands)(lambda x: x.differs(x))
elementwise("isinf", working=as_operands)(
    lambda x: abs(x).equals(math.inf) if x.dtype.is_float else x.differs(x)
)
for _name, _op in (("and", Op.AND), ("or", Op.OR), ("xor", Op.XOR)):
    elementwise(f"logical_{_name}", working=as_booleans)(binary(_op))
    elementwise(f"bitwise_{_name}", working=as_result)(binary(_op))
elementwise("logical_not", working=as_booleans)(lambda x: ~x)
elementwise("bitwise_not", working=as_result)(lambda x: ~x)


def _comparison(relation: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def restate(site: Site, x: Operand, other: Operand | float) -> Value:
        common, dtype = common_dtype(site), as_operands(site)
        if not isinstance(other, Operand) and common.itemsize < 8:  # A code such as 0.1 is found in half too.
            wide = torch.float64 if dtype.is_float else None
            other = torch.tensor(other, dtype=wide, device="cpu").to(common).item()
        return relation(site.value_of(x, dtype), site.value_of(other, dtype))

    return restate


for _name, _relation in {
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": Value.equals,
    "ne": Value.differs,
}.items():
    rule(_name, axes=broadcasting, lazy=True)(_comparison(_relation))


def _to_whole(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: formula(x) if x.dtype.is_float else x


def round_half_to_even(x: Value) -> Value:
    below = x.apply(Op.FLOOR)
    is_odd = ((below * 0.5).apply(Op.FLOOR) * 2).differs(below)
    return (x - below).equals(0.5).where(is_odd, x - below > 0.5).where(below + 1, below)


elementwise("floor")(_to_whole(unary(Op.FLOOR)))
elementwise("ceil")(_to_whole(lambda x: -(-x).apply(Op.FLOOR)))
elementwise("trunc")(_to_whole(truncate))
elementwise("round.default")(_to_whole(round_half_to_even))


def _divided(site: Site, x: Operand | float, other: Operand | float) -> tuple[Value, Value, Value]:
    """The operands, and what is left once the quotient is rounded towards zero."""
    dividend, divisor = site.value_of(x), site.value_of(other)
    if not divisor.dtype.is_float and (isinstance(other, Operand) or not other):
        site.rows.fail_if(divisor.equals(0), "an integer is divided by zero")
    return dividend, divisor, dividend.apply(Op.FMOD, divisor)


def _is_past_floor(left: Value, divisor: Value) -> Value:
    return left.differs(0) & ((left < 0) ^ (divisor < 0))


@rule("fmod", axes=broadcasting, lazy=True, may_fail=True)
def fmod(site: Site, x: Operand, other: Operand | float) -> Value:
    return _divided(site, x, other)[2]


@rule("remainder", axes=broadcasting, lazy=True, may_fail=True)
def remainder(site: Site, x: Operand | float, other: Operand | float) -> Value:
    _, divisor, left = _divided(site, x, other)
    return _is_past_floor(left, divisor).where(left + divisor, left)


@rule("floor_divide", axes=broadcasting, lazy=True, may_fail=True)
def floor_divide(site: Site, x: Operand, other: Operand | float) -> Value:
    dividend, divisor, left = _divided(site, x, other)
    correction = _is_past_floor(left, divisor).cast(site.dtype)
    if not site.dtype.is_float:
        return dividend.apply(Op.QUOTIENT, divisor) - correction
    whole = round_half_to_even((dividend - left) / divisor - correction)
    return divisor.equals(0).where((dividend / divisor).apply(Op.FLOOR), whole)


elementwise("div.Tensor", "div.Scalar")(binary(Op.DIV))


@rule("div", axes=broadcasting, lazy=True, may_fail=True)
def rounded_quotient(site: Site, x: Operand, other: Operand | float, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(site, x, other)
    dividend, divisor, _ = _divided(site, x, other)
    if not site.dtype.is_float:
        return dividend.apply(Op.QUOTIENT, divisor)
    return truncate(dividend / divisor) if rounding_mode else dividend / divisor


@rule("pow", axes=broadcasting, lazy=True)
def power(site: Site, x: Operand | float, exponent: Operand | float) -> Value:
    base = site.value_of(x, as_numbers(site))
    if not isinstance(exponent, Operand) and exponent in _COMMON_EXPONENTS:
        return base.power(exponent)
    if not base.dtype.is_float:
        raise site.refuse("on integers with this exponent")
    return base.apply(Op.POW, site.value_of(exponent))


@elementwise("lerp")
def lerp(x: Value, end: Value, weight: Value) -> Value:
    is_near_start = abs(weight) < 0.5
    return is_near_start.where(x, end) + is_near_start.where(weight, weight - 1) * (end - x)


def _bounded(site: Site, x: Value, given: Operand | float | None, op: Op) -> Value:
    """MAXIMUM or MINIMUM with clamp's derivative, which differs from theirs at a tie and at NaN."""
    if given is None:
        return x
    bound, is_tensor = site.value_of(given, x.dtype), isinstance(given, Operand)
    if not x.dtype.is_float or (is_tensor and not _torch.CLAMP_PASSES_TIES):
        return x.apply(op, bound)
    low, high = (bound, x) if op is Op.MAXIMUM else (x, bound)
    beyond = x.apply(op, bound).detach()
    if is_tensor:
        beyond = (high < low).where(bound, beyond)
    return (low <= high if _torch.CLAMP_PASSES_TIES else low < high).where(x, beyond)


@rule("clamp", "clamp_min", "clamp_max", axes=broadcasting, lazy=True)
def clamp(
    site: Site, x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> Value:
    value = site.value_of(x, as_numbers(site))
    raised = _bounded(site, value, min, Op.MAXIMUM)
    if _torch.CLAMP_PASSES_TIES and isinstance(min, Operand) and isinstance(max, Operand):
        low, high = site.value_of(min, value.dtype), site.value_of(max, value.dtype)
        raised = ((value < low) & low.equals(high)).where(raised.detach(), raised)  # Neither bound gets it.
    return _bounded(site, raised, max, Op.MINIMUM)


@rule("where.self", axes=broadcasting, lazy=True)
def where(site: Site, x: Operand, self: Operand, other: Operand) -> Value:
    return site.value_of(x, DType.BOOL).where(site.value_of(self), site.value_of(other))


@rule("masked_fill", axes=broadcasting, lazy=True)
def masked_fill(site: Site, x: Operand, mask: Operand, value: Operand | float) -> Value:
    return mask.value.where(site.value_of(value), x.value)
