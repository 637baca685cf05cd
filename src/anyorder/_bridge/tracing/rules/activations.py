"""Activations. Each takes PyTorch's side at its kinks.

A branch that is not selected still multiplies a zero gradient, so it is fed only values that keep it finite.
"""

import math

from anyorder._bridge.tracing.rules.arithmetic import elementwise_rule, mul
from anyorder._bridge.tracing.rules.broadcasting import pointwise, real_pointwise, require_floats
from anyorder._bridge.tracing.rules.movement import chunk, reshape
from anyorder._bridge.tracing.symbols import Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op

# The self-normalising constants of Klambauer et al. (2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _is_positive(x: Value) -> Value:
    return x.graph.elementwise(Op.LT, 0, x)


def _hardtanh(x: Value, low: Value | float, high: Value | float) -> Value:
    return x.apply(Op.LE, low).where(low, x.graph.elementwise(Op.LE, high, x).where(high, x))


def _softplus(x: Value) -> Value:
    # One smooth form on each side keeps every derivative right at zero, where abs and relu would not.
    positive = _is_positive(x)
    return positive.where(x, 0) + positive.where(-x, x).apply(Op.EXP).apply(Op.LOG1P)


def _elu(x: Value, alpha: Value | float, width: Value | float = 1) -> Value:
    # At zero PyTorch takes the slope of the negative side, and no curvature.
    positive = _is_positive(x)
    scaled = positive.where(0, x) / width
    return positive.where(x, x.apply(Op.LT, 0).where(scaled.apply(Op.EXPM1), scaled) * alpha)


@rule("relu")
def relu(x: Symbol) -> Symbol:
    return pointwise(lambda x: x.apply(Op.LE, 0).where(0, x), x)


@elementwise_rule("threshold")
def threshold(x: Symbol, threshold: Operand, value: Operand) -> Symbol:
    require_floats(x)
    return real_pointwise(lambda x, limit, value: x.apply(Op.LE, limit).where(value, x), x, threshold, value)


@elementwise_rule("leaky_relu")
def leaky_relu(x: Symbol, negative_slope: Operand = 0.01) -> Symbol:
    return real_pointwise(lambda x, slope: _is_positive(x).where(x, x * slope), x, negative_slope)


@rule("prelu")
def prelu(x: Symbol, weight: Symbol) -> Symbol:
    return leaky_relu(x, reshape(weight, (-1,) + (1,) * (x.rank - 2)))


@elementwise_rule("hardtanh")
def hardtanh(x: Symbol, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Symbol:
    require_floats(x)
    return real_pointwise(_hardtanh, x, min_val, max_val)


@rule("relu6")
def relu6(x: Symbol) -> Symbol:
    return hardtanh(x, 0, 6)


@rule("hardsigmoid")
def hardsigmoid(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: (_hardtanh(x, -3, 3) + 3) / 6, x)


@rule("hardswish")
def hardswish(x: Symbol) -> Symbol:
    return mul(x, hardsigmoid(x))


@elementwise_rule("elu")
def elu(x: Symbol, alpha: Operand = 1) -> Symbol:
    return real_pointwise(_elu, x, alpha)


@elementwise_rule("celu")
def celu(x: Symbol, alpha: Operand = 1) -> Symbol:
    return real_pointwise(lambda x, alpha: _elu(x, alpha, alpha), x, alpha)


@rule("selu")
def selu(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE, x)


@rule("gelu")
def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    def formula(x: Value) -> Value:
        if approximate == "none":
            return x * 0.5 * ((x * math.sqrt(0.5)).apply(Op.ERF) + 1)
        return x * 0.5 * (((x + x.power(3) * 0.044715) * math.sqrt(2 / math.pi)).apply(Op.TANH) + 1)

    if approximate not in ("none", "tanh"):
        raise Unfusable(f"asks for an unknown form of gelu, {approximate!r}")
    return real_pointwise(formula, x)


@rule("silu")
def silu(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: x * x.apply(Op.SIGMOID), x)


@rule("mish")
def mish(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: x * _softplus(x).apply(Op.TANH), x)


@elementwise_rule("softplus")
def softplus(x: Symbol, beta: Operand = 1, threshold: Operand = 20) -> Symbol:
    def formula(x: Value, beta: Value, threshold: Value) -> Value:
        return threshold.apply(Op.LT, x * beta).where(x, _softplus(x * beta) / beta)

    return real_pointwise(formula, x, beta, threshold)


@rule("logsigmoid")
def logsigmoid(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: -_softplus(-x), x)


@rule("softsign")
def softsign(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: x / (x.apply(Op.ABS) + 1), x)


@rule("tanhshrink")
def tanhshrink(x: Symbol) -> Symbol:
    return real_pointwise(lambda x: x - x.apply(Op.TANH), x)


@elementwise_rule("hardshrink")
def hardshrink(x: Symbol, lambd: Operand = 0.5) -> Symbol:
    return real_pointwise(lambda x, limit: x.apply(Op.ABS).apply(Op.LE, limit).where(0, x), x, lambd)


@elementwise_rule("softshrink")
def softshrink(x: Symbol, lambd: Operand = 0.5) -> Symbol:
    def formula(x: Value, limit: Value) -> Value:
        return x.apply(Op.ABS).apply(Op.LE, limit).where(0, x - x.apply(Op.SIGN) * limit)

    return real_pointwise(formula, x, lambd)


@rule("glu")
def glu(x: Symbol, dim: int = -1) -> Symbol:
    if x.shape[dim] % 2:
        raise Unfusable("halves an axis of odd size")
    return real_pointwise(lambda value, gate: value * gate.apply(Op.SIGMOID), *chunk(x, 2, dim))
