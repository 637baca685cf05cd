"""Elementary functions. Those that the IR lacks are exact, and finite, wherever PyTorch's are."""

import math
from collections.abc import Callable

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._lowering.rules.arithmetic import round_half_to_even
from anyorder._lowering.rules.elementwise import elementwise, unary

for _op in (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ATAN):
    elementwise(_op.value)(unary(_op))
elementwise("erf")(unary(Op.ERF))
elementwise("erfc")(unary(Op.ERFC))
elementwise("rsqrt")(lambda x: x.power(-0.5))
elementwise("tan")(lambda x: x.apply(Op.SIN) / x.apply(Op.COS))
elementwise("exp2")(lambda x: x.full(2).apply(Op.POW, x))


def _logarithm(base: int) -> Callable[[Value], Value]:
    def formula(x: Value) -> Value:
        rounded = x.apply(Op.LOG) / math.log(base)
        whole = round_half_to_even(rounded)
        is_power = x.full(base).apply(Op.POW, whole).equals(x) & (abs(whole) < math.inf)
        is_near = abs(whole - rounded) < 1e-3  # Subnormal powers are far apart.
        return rounded + (is_power & is_near).where(whole - rounded, 0).detach()

    return formula


elementwise("log2")(_logarithm(2))
elementwise("log10")(_logarithm(10))


def _hyperbolic(near: Callable[[Value], Value], is_odd: bool) -> Callable[[Value], Value]:
    """Far out, exp(x) overflows before half of it does."""

    def formula(x: Value) -> Value:
        is_far = abs(x) > 40
        root = (abs(is_far.where(x, 1)) * 0.5).apply(Op.EXP)
        far = root * 0.5 * root
        return is_far.where((x < 0).where(-far, far) if is_odd else far, near(is_far.where(0, x)))

    return formula


elementwise("sinh")(_hyperbolic(lambda x: (x.apply(Op.EXPM1) - (-x).apply(Op.EXPM1)) * 0.5, True))
elementwise("cosh")(_hyperbolic(lambda x: (x.apply(Op.EXP) + (-x).apply(Op.EXP)) * 0.5, False))


@elementwise("logaddexp")
def logaddexp(x: Value, other: Value) -> Value:
    high, low = (x < other).where(other, x), (x < other).where(x, other)
    gap = (low.equals(high) & abs(high).equals(math.inf)).where(0, low - high)
    return high + gap.apply(Op.EXP).apply(Op.LOG1P)
