"""Inverse circular and hyperbolic functions, and the others that tell zero from minus zero.

A branch that is not selected still multiplies a zero gradient, so it is fed only values that keep it finite.
"""

import math

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.rules.elementwise import as_operands, elementwise, flat_in, with_history

# Beyond this, adding 1 to a square changes no float64.
_FAR = 2.0**28


@elementwise("signbit", working=as_operands)
def is_negative(x: Value) -> Value:
    """True at minus zero too. No NaN counts as negative."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


def _signed_as(x: Value, size: Value) -> Value:
    return is_negative(x).where(-size, size)


elementwise("copysign")(lambda x, other: flat_in(other, _signed_as(other, abs(x))))


@elementwise("atan2")
def atan2(x: Value, other: Value) -> Value:
    """The angle from the nearer axis, whose tangent is at most 1."""
    is_steep = abs(x) > abs(other)
    small, large = is_steep.where(other, x), is_steep.where(x, other)
    is_corner = large.equals(0) | abs(small).equals(math.inf)
    limit = _signed_as(large, large.full(1))
    ratio = is_corner.where(small.detach().apply(Op.MINIMUM, 1).apply(Op.MAXIMUM, -1), small)
    angle = (ratio / (is_corner & large.equals(large)).where(limit, large)).apply(Op.ATAN)
    half_turn = _signed_as(x, x.full(math.pi))
    return is_steep.where(half_turn * 0.5 - angle, is_negative(other).where(angle + half_turn, angle))


@elementwise("hypot")
def hypot(x: Value, other: Value) -> Value:
    """A power of two keeps the squares in range, and rounds nothing."""
    size, edge = abs(x).apply(Op.MAXIMUM, abs(other)), 2.0 ** (50 if x.dtype is DType.FLOAT32 else 500)
    scale = (size > edge).where(edge**-1.5, (size < 1 / edge).where(edge**1.5, size.full(1)))
    length = ((x * scale).power(2) + (other * scale).power(2)).apply(Op.SQRT) / scale
    return (abs(x).equals(math.inf) | abs(other).equals(math.inf)).where(math.inf, length)


def _other_side(x: Value) -> Value:
    """The root of 1 - x². Near 1 the factored form has the right value, and the plain one the slope."""
    return with_history((1 - x) * (1 + x), 1 - x * x).apply(Op.SQRT)


elementwise("asin")(lambda x: atan2(x, _other_side(x)))
elementwise("acos")(lambda x: atan2(_other_side(x), x))


@elementwise("asinh")
def asinh(x: Value) -> Value:
    size = _signed_as(x, x)
    is_far = size > _FAR
    near = is_far.where(0, size)
    rise = near + near * near / (1 + (1 + near * near).apply(Op.SQRT))
    return _signed_as(x, is_far.where(size - 1, rise).apply(Op.LOG1P) + is_far.where(math.log(2), x.full(0)))


@elementwise("acosh")
def acosh(x: Value) -> Value:
    is_far = x > _FAR
    gap = is_far.where(1, x - 1)
    rise = is_far.where(x - 1, gap + gap.apply(Op.SQRT) * (gap + 2).apply(Op.SQRT))
    return rise.apply(Op.LOG1P) + is_far.where(math.log(2), x.full(0))


elementwise("atanh")(lambda x: (x.apply(Op.LOG1P) - (-x).apply(Op.LOG1P)) * 0.5)
