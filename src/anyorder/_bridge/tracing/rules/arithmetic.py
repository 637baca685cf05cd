"""Elementwise arithmetic, comparisons and selection."""

import math
from collections.abc import Callable
from functools import partial

import torch

from anyorder._bridge.tracing.rules.broadcasting import (
    pointwise,
    promoted,
    real_pointwise,
    require_bools,
    require_floats,
)
from anyorder._bridge.tracing.symbols import Number, Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule, zero_and_one
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op

elementwise_rule = partial(rule, static=zero_and_one)

# Where x equals its bound, clamp used to pass x the whole gradient. It now passes half, or none if the bound
# is a number.
_CLAMP_PASSES_TIES = torch.__version__ < "2.14"


def applying(op: Op) -> Callable[..., Value]:
    return lambda first, *others: first.apply(op, *others)


def _ceil(x: Value) -> Value:
    return -(-x).apply(Op.FLOOR)


def truncate(x: Value) -> Value:
    return x.apply(Op.LT, 0).where(_ceil(x), x.apply(Op.FLOOR))


def _round_half_to_even(x: Value) -> Value:
    below = x.apply(Op.FLOOR)
    is_odd = ((below * 0.5).apply(Op.FLOOR) * 2).apply(Op.NE, below)
    return below + (x - below).apply(Op.EQ, 0.5).where(is_odd, (below - x).apply(Op.LT, -0.5))


def _sinh(x: Value) -> Value:
    return (x.apply(Op.EXPM1) - (-x).apply(Op.EXPM1)) * 0.5


_REAL_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{op.value: applying(op) for op in (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P)},
    **{op.value: applying(op) for op in (Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ERF)},
    "expit": applying(Op.SIGMOID),
    "rsqrt": lambda x: x.power(-0.5),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: (x * math.log(2)).apply(Op.EXP),
    "log2": lambda x: x.apply(Op.LOG) / math.log(2),
    "log10": lambda x: x.apply(Op.LOG) / math.log(10),
    "tan": lambda x: x.apply(Op.SIN) / x.apply(Op.COS),
    "sinh": _sinh,
    "cosh": lambda x: (x.apply(Op.EXP) + (-x).apply(Op.EXP)) * 0.5,
}
_TYPE_KEEPING_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "abs": applying(Op.ABS),
    "absolute": applying(Op.ABS),
    "sign": applying(Op.SIGN),
    "sgn": applying(Op.SIGN),
    "floor": applying(Op.FLOOR),
    "ceil": _ceil,
    "trunc": truncate,
    "round": _round_half_to_even,
}
_PREDICATES: dict[str, Callable[[Value], Value]] = {
    "isnan": lambda x: x.apply(Op.NE, x),
    "isinf": lambda x: x.apply(Op.ABS).apply(Op.EQ, math.inf),
    "isfinite": lambda x: x.apply(Op.ABS).apply(Op.LT, math.inf),
    "logical_not": lambda x: x.apply(Op.EQ, 0),
}
_RELATIONS: dict[tuple[str, ...], Callable[[Value, Value], Value]] = {
    ("lt", "less"): applying(Op.LT),
    ("le", "less_equal"): applying(Op.LE),
    ("gt", "greater"): lambda a, b: b.apply(Op.LT, a),
    ("ge", "greater_equal"): lambda a, b: b.apply(Op.LE, a),
    ("eq",): applying(Op.EQ),
    ("ne", "not_equal"): applying(Op.NE),
    ("logical_and",): lambda a, b: a.where(b.apply(Op.NE, 0), 0),
    ("logical_or",): lambda a, b: a.where(1, b.apply(Op.NE, 0)),
    ("logical_xor",): lambda a, b: a.apply(Op.NE, 0).apply(Op.NE, b.apply(Op.NE, 0)),
}


def _unary(apply: Callable[..., Symbol], formula: Callable[[Value], Value]) -> Callable[[Symbol], Symbol]:
    return lambda x: apply(formula, x)


def _relation(formula: Callable[..., Value], bools_only: bool = False) -> Callable[..., Symbol]:
    def restate(x: Operand, other: Operand) -> Symbol:
        if bools_only:
            require_bools(x, other)
        return pointwise(formula, x, other, dtype=torch.bool)

    return restate


for _apply, _functions in (
    (real_pointwise, _REAL_FUNCTIONS),
    (pointwise, _TYPE_KEEPING_FUNCTIONS),
    (partial(pointwise, dtype=torch.bool), _PREDICATES),
):
    for _name, _formula in _functions.items():
        rule(_name)(_unary(_apply, _formula))
for _names, _relation_formula in _RELATIONS.items():
    elementwise_rule(*_names)(_relation(_relation_formula))
    if _names[0].startswith("logical"):
        rule(_names[0].replace("logical", "bitwise"))(_relation(_relation_formula, bools_only=True))


@rule("bitwise_not")
def bitwise_not(x: Symbol) -> Symbol:
    require_bools(x)
    return pointwise(_PREDICATES["logical_not"], x)


def _exactly(formula: Callable[..., Value], *operands: Operand) -> Symbol:
    """Arithmetic on floats, or on integers where they can only count up and down by ones."""
    result = pointwise(formula, *operands)
    others = [x for x in operands if isinstance(x, Symbol) and x.dtype is not torch.bool]
    if result.dtype not in (torch.int32, torch.int64) or len(others) > 1:
        require_floats(result)
    return result


@rule("neg", "negative")
def neg(x: Symbol) -> Symbol:
    return _exactly(lambda x: -x, x)


@elementwise_rule("add")
def add(x: Operand, other: Operand, *, alpha: Operand = 1) -> Symbol:
    if promoted([x, other]) is torch.bool:  # The sum of two masks is their union.
        return pointwise(lambda a, b, k: (a + b * k).apply(Op.NE, 0), x, other, alpha, dtype=torch.bool)
    return _exactly(lambda a, b, alpha: a + b * alpha, x, other, alpha)


@elementwise_rule("sub", "subtract")
def sub(x: Operand, other: Operand, *, alpha: Operand = 1) -> Symbol:
    if any(isinstance(operand, Symbol) and operand.dtype is torch.bool for operand in (x, other)):
        raise Unfusable("subtracts booleans")
    return _exactly(lambda a, b, alpha: a - b * alpha, x, other, alpha)


@elementwise_rule("rsub")
def rsub(x: Operand, other: Operand, *, alpha: Operand = 1) -> Symbol:
    return sub(other, x, alpha=alpha)


@elementwise_rule("mul", "multiply")
def mul(x: Operand, other: Operand) -> Symbol:
    apply = pointwise if promoted([x, other]) is torch.bool else _exactly
    return apply(applying(Op.MUL), x, other)


@elementwise_rule("div", "divide", "true_divide")
def div(x: Operand, other: Operand, *, rounding_mode: None = None) -> Symbol:
    if rounding_mode is not None:
        raise Unfusable("divides with a rounding mode")
    return real_pointwise(applying(Op.DIV), x, other)


@elementwise_rule("addcmul")
def addcmul(x: Symbol, tensor1: Symbol, tensor2: Symbol, *, value: Operand = 1) -> Symbol:
    return _exactly(lambda x, a, b, value: x + a * b * value, x, tensor1, tensor2, value)


@elementwise_rule("addcdiv")
def addcdiv(x: Symbol, tensor1: Symbol, tensor2: Symbol, *, value: Operand = 1) -> Symbol:
    return real_pointwise(lambda x, a, b, value: x + a / b * value, x, tensor1, tensor2, value)


@elementwise_rule("lerp")
def lerp(x: Symbol, end: Symbol, weight: Operand) -> Symbol:
    def from_nearer_end(start: Value, end: Value, weight: Value) -> Value:
        is_near_start = weight.apply(Op.ABS).apply(Op.LT, 0.5)
        return is_near_start.where(start, end) + is_near_start.where(weight, weight - 1) * (end - start)

    return real_pointwise(from_nearer_end, x, end, weight)


def _is_common_exponent(number: float) -> bool:
    """These become products and roots. Others are given at launch, so an annealed one compiles nothing."""
    return number in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)


@rule("pow", static=_is_common_exponent)
def power(x: Operand, exponent: Operand) -> Symbol:
    if isinstance(exponent, Symbol):
        result = pointwise(applying(Op.POW), x, exponent)
    else:
        result = pointwise(lambda base, _: base.power(exponent), x, exponent)
    require_floats(result)
    return result


@rule("square")
def square(x: Symbol) -> Symbol:
    return power(x, 2)


@rule("maximum")
def maximum(x: Symbol, other: Symbol) -> Symbol:
    return pointwise(applying(Op.MAXIMUM), x, other)


@rule("minimum")
def minimum(x: Symbol, other: Symbol) -> Symbol:
    return pointwise(applying(Op.MINIMUM), x, other)


def _bounded(x: Symbol, bound: Operand, op: Op) -> Symbol:
    """MAXIMUM or MINIMUM with clamp's derivative, which differs from theirs at a tie and at NaN."""

    def formula(x: Value, bound: Value) -> Value:
        low, high = (bound, x) if op is Op.MAXIMUM else (x, bound)
        beyond = x.apply(op, bound).apply(Op.DETACH)
        if is_tensor:
            beyond = high.apply(Op.LT, low).where(bound, beyond)
        return low.apply(Op.LE if _CLAMP_PASSES_TIES else Op.LT, high).where(x, beyond)

    is_tensor = isinstance(bound, Symbol) and not isinstance(bound, Number)
    return pointwise(applying(op) if is_tensor and not _CLAMP_PASSES_TIES else formula, x, bound)


@elementwise_rule("clamp_min")
def clamp_min(x: Symbol, min: Operand) -> Symbol:
    return _bounded(x, min, Op.MAXIMUM)


@elementwise_rule("clamp_max")
def clamp_max(x: Symbol, max: Operand) -> Symbol:
    return _bounded(x, max, Op.MINIMUM)


@elementwise_rule("clamp", "clip")
def clamp(x: Symbol, min: Operand | None = None, max: Operand | None = None) -> Symbol:
    if min is None and max is None:
        raise Unfusable("clamps with no bound")
    x = x if min is None else clamp_min(x, min)
    return x if max is None else clamp_max(x, max)


@elementwise_rule("where")
def where(condition: Symbol, x: Operand, other: Operand) -> Symbol:
    require_bools(condition)
    # A boolean never raises the dtype, and is here in case both branches are numbers.
    return pointwise(Value.where, condition, x, other, dtype=promoted([condition, x, other]))


@elementwise_rule("Tensor.where")
def where_method(x: Symbol, condition: Symbol, other: Operand) -> Symbol:
    return where(condition, x, other)


@elementwise_rule("masked_fill")
def masked_fill(x: Symbol, mask: Symbol, value: Operand) -> Symbol:
    filled = where(mask, value, x)
    if filled.dtype is not x.dtype:
        require_floats(x)
    return filled.holding(filled.value, x.dtype)


@rule("logaddexp")
def logaddexp(x: Symbol, other: Symbol) -> Symbol:
    def formula(a: Value, b: Value) -> Value:
        is_second = a.apply(Op.LT, b)
        high, low = is_second.where(b, a), is_second.where(a, b)
        gap = (low.apply(Op.EQ, high) * high.apply(Op.ABS).apply(Op.EQ, math.inf)).where(0, low - high)
        return high + gap.apply(Op.EXP).apply(Op.LOG1P)

    return real_pointwise(formula, x, other)
