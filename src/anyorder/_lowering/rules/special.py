"""The gamma and error functions' relatives. Each is smooth in pieces, so its derivatives are accurate too.

A branch that is not selected still multiplies a zero gradient, so it is fed only values that keep it finite.
"""

import math
from collections.abc import Sequence
from functools import reduce

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.refusal import OUTSIDE_THE_STEP, Unfusable
from anyorder._lowering.rules.arithmetic import round_half_to_even
from anyorder._lowering.rules.elementwise import elementwise

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B₂, B₄, ...
_HIGHEST_POLYGAMMA = 8  # Beyond it Stirling's series would need a longer shift.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.full(coefficients[-1]))


def _shift(x: Value) -> int:
    """Stirling's series reaches the last digit from this argument on, in this many terms."""
    return 4 if x.dtype is DType.FLOAT32 else 8


def _reflected(x: Value) -> tuple[Value, Value, Value]:
    """Where x is negative, its size, and there its size as an angle within a quarter turn of zero."""
    is_below = x < 0
    size = is_below.where(-x, x)
    return is_below, size, is_below.where(size - round_half_to_even(size), 0.5) * math.pi


@elementwise("lgamma")
def lgamma(x: Value) -> Value:
    """Near its zeros, at 1 and 2, its error is a few units in the last place of 1."""
    (is_below, size, angle), shift = _reflected(x), _shift(x)
    far = size + shift
    inverse = 1 / far
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:shift], 1)]
    rest = inverse * _polynomial(inverse * inverse, terms) + (0.5 * math.log(2 * math.pi) - shift)
    passed = reduce(Value.__mul__, [(size + k) * inverse for k in range(1, shift)])
    log_far = far.apply(Op.LOG)
    of_next = size * (log_far - 1) + (0.5 * log_far - passed.apply(Op.LOG) + rest)
    divisor = is_below.where(abs(angle.apply(Op.SIN)) / math.pi, size)
    result = is_below.where(-of_next, of_next) - divisor.apply(Op.LOG)
    result = result - (x.equals(1) | x.equals(2)).where(result, 0).detach()
    return (size.equals(math.inf) | divisor.equals(0)).where(math.inf, result)


def _whole_power(x: Value, exponent: int) -> Value:
    return reduce(Value.__mul__, [x] * exponent, x.full(1))


def _polygamma(order: int, x: Value) -> Value:
    is_below, size, angle = _reflected(x)
    shift = _shift(x) + 2 * order
    inverse, factor = 1 / (size + shift), (-1) ** (order + 1) * math.factorial(order)
    terms = [b * math.comb(2 * k + order - 1, order) / (2 * k) for k, b in enumerate(_BERNOULLI[:shift], 1)]
    series = inverse * (0.5 + inverse * _polynomial(inverse * inverse, terms))
    total = _whole_power(inverse, order) * (series + 1 / order) if order else series + inverse.apply(Op.LOG)
    for k in range(shift - 1, 0, -1):
        total = total + _whole_power(1 / (size + k), order + 1)
    above = (total + _whole_power(1 / is_below.where(1, size), order + 1)) * factor
    slope = [0.0, math.pi]  # The derivatives of π cot(-π x) are polynomials in that cotangent.
    for _ in range(order):
        lowered = [math.pi * k * c for k, c in enumerate(slope)][1:]
        slope = [a + b for a, b in zip([*lowered, 0, 0], [0, 0, *lowered], strict=True)]
    cotangent = angle.apply(Op.COS) / angle.apply(Op.SIN)
    below = total * -math.factorial(order) + _polynomial(cotangent, slope)
    is_pole = angle.equals(0) | (x.equals(0) if order else 0)
    return is_pole.where(math.inf * factor if order else math.nan, is_below.where(below, above))


elementwise("digamma")(lambda x: _polygamma(0, x))


@elementwise("polygamma", static=["x"])
def polygamma(x: int, self: Value) -> Value:
    if x > _HIGHEST_POLYGAMMA:
        raise Unfusable(f"calls polygamma with an order above {_HIGHEST_POLYGAMMA}", OUTSIDE_THE_STEP)
    return _polygamma(x, self)


def _inverse_erf(x: Value, tail: Value) -> Value:
    """`tail` is 1 - |x|, unrounded. Three of Halley's steps fix the value, and derivatives to order 26."""
    size, is_end = (x < 0).where(-x, x), tail.equals(0)
    tail = is_end.where(0.25, tail)
    log = (tail * (2 - tail)).apply(Op.LOG)
    middle = log * 0.5 + 2 / (math.pi * 0.147)  # Winitzki's estimate, which is within 0.2%.
    root = abs((middle * middle - log / 0.147).apply(Op.SQRT) - middle).apply(Op.SQRT)
    root = (size < 0.1).where(size * (math.sqrt(math.pi) / 2), root).detach()
    for _ in range(3):
        miss = (tail < 0.5).where(tail - root.apply(Op.ERFC), root.apply(Op.ERF) - size)
        growth = (root * root * 0.5).apply(Op.EXP)
        newton = miss * growth * growth * (math.sqrt(math.pi) / 2)
        root = root - newton / (1 + root * newton)
    root = root / is_end.where(0, root.full(1))
    return (x < 0).where(-root, root)


elementwise("erfinv")(lambda x: _inverse_erf(x, (x < 0).where(1 + x, 1 - x)))
elementwise("special_ndtri")(lambda x: _inverse_erf(2 * x - 1, 2 * (x < 0.5).where(x, 1 - x)) * math.sqrt(2))


@elementwise("special_erfcx")
def erfcx(x: Value) -> Value:
    """Laplace's continued fraction takes over before the two factors lose digits."""
    edge, depth = (2.5, 12) if x.dtype is DType.FLOAT32 else (5.0, 20)
    is_far = x > edge
    near, far = is_far.where(0, x), is_far.where(x, edge)
    fraction = reduce(lambda below, k: far + k / 2 / below, range(depth, 0, -1), far)
    return is_far.where(1 / math.sqrt(math.pi) / fraction, (near * near).apply(Op.EXP) * near.apply(Op.ERFC))


@elementwise("special_log_ndtr")
def log_ndtr(x: Value) -> Value:
    is_low = x < -1
    low, high = is_low.where(x, -1) * -math.sqrt(0.5), is_low.where(0, x) * math.sqrt(0.5)
    return is_low.where(
        (erfcx(low) * 0.5).apply(Op.LOG) - low * low, (high.apply(Op.ERFC) * -0.5).apply(Op.LOG1P)
    )


@elementwise("sinc")
def sinc(x: Value) -> Value:
    is_near = abs(x) < 0.25
    near, far = is_near.where(x, 0) * math.pi, is_near.where(1, x) * math.pi
    series = _polynomial(near * near, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)])
    return is_near.where(series, far.apply(Op.SIN) / far)


def _times_log(x: Value, y: Value, log: Op, pole: int) -> Value:
    """Zero times the logarithm of any number is zero."""
    is_void = x.equals(0) & ((y <= pole) | y.equals(math.inf))
    return x * is_void.where(pole + 1, y).apply(log)


elementwise("xlogy")(lambda x, other: _times_log(x, other, Op.LOG, 0))
elementwise("special_xlog1py")(lambda x, other: _times_log(x, other, Op.LOG1P, -1))
elementwise("special_entr")(lambda x: (x < 0).where(-math.inf, -_times_log(x, x, Op.LOG, 0)))


@elementwise("logit")
def logit(x: Value, eps: Value | None) -> Value:
    if eps is not None:
        x = (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x))
    return (x / (1 - x)).apply(Op.LOG)
