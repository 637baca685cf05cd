"""Activations whose decompositions have other derivatives than they do, at a kink or far out.

A branch that is not selected still multiplies a zero gradient, so it is fed only values that keep it finite.
"""

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._lowering.rules.elementwise import elementwise


@elementwise("hardtanh")
def hardtanh(x: Value, min_val: Value | float, max_val: Value | float) -> Value:
    return (x <= min_val).where(min_val, (x >= max_val).where(max_val, x))


def _softplus(x: Value) -> Value:
    # One smooth form on each side keeps every derivative right at zero, where abs and relu would not.
    return (x > 0).where(x, 0) + (x > 0).where(-x, x).apply(Op.EXP).apply(Op.LOG1P)


@elementwise("elu")
def elu(x: Value, alpha: Value, scale: Value | float, input_scale: Value) -> Value:
    # At zero PyTorch takes the slope of the negative side, and no curvature.
    scaled = (x > 0).where(0, x) * input_scale
    return (x > 0).where(x, (x < 0).where(scaled.apply(Op.EXPM1), scaled) * alpha) * scale


@elementwise("softplus")
def softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).where(x, _softplus(x * beta) / beta)


elementwise("relu")(lambda x: (x <= 0).where(0, x))
elementwise("celu")(lambda x, alpha: elu(x, alpha, 1, 1 / alpha))
elementwise("hardsigmoid")(lambda x: (hardtanh(x, -3, 3) + 3) / 6)
elementwise("hardswish")(lambda x: x * (hardtanh(x, -3, 3) + 3) / 6)
elementwise("log_sigmoid")(lambda x: -_softplus(-x))
elementwise("_prelu_kernel")(lambda x, weight: (x > 0).where(x, x * (x < 0).where(weight, weight.detach())))
