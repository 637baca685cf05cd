"""The elementwise ops. Those that ONNX or its runtime lacks, or defines otherwise, are formulas."""

import operator
from collections.abc import Callable, Sequence

from anyorder._backends.cpu.elementary.coefficients import ERF, ERFC
from anyorder._backends.onnx.builder import Array
from anyorder._ir.ops import DType, Op


def _named(name: str) -> Callable[..., Array]:
    return lambda x, *others: x.apply(name, *others)


def _logical(name: str) -> Callable[[Array, Array], Array]:
    return lambda a, b: a.apply(name if a.dtype is DType.BOOL else f"Bitwise{name}", b)


def _expm1(x: Array) -> Array:
    """Near zero, the logarithm of the rounded power cancels its rounding."""
    power = x.apply("Exp")
    near = power.equals(1).where(x, (power - 1) * (x / power.apply("Log")))
    return (abs(x) < 1).where(near, power - 1)


def _log1p(x: Array) -> Array:
    rounded = x + 1
    logarithm = rounded.apply("Log")
    near = rounded.equals(1).where(x, logarithm * (x / (rounded - 1)))
    return (abs(x) < 1).where(near, logarithm)


def _atan(x: Array) -> Array:
    """ONNX Runtime has only float32's. The tangent of its error, added to it, makes it float64's."""
    if x.dtype is DType.FLOAT32:
        return x.apply("Atan")
    x = x.clamp(-1e30, 1e30)
    guess = x.cast(DType.FLOAT32).apply("Atan").cast(x.dtype)
    sine, cosine = guess.apply("Sin"), guess.apply("Cos")
    return guess + (x * cosine - sine) / (x * sine + cosine)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _erf(x: Array) -> Array:
    """ONNX Runtime has only float32's."""
    if x.dtype is DType.FLOAT32:
        return x.apply("Erf")
    return (abs(x) < 1).where(x * (_polynomial(x * x, ERF[64]) + 1), x.like(1) - _erfc_far(x))


def _erfc(x: Array) -> Array:
    """1 − erf would lose the tail."""
    return (abs(x) < 0.5).where(x.like(1) - _erf(x), _erfc_far(x))


def _erfc_far(x: Array) -> Array:
    """The CPU backend's approximation, for |x| ≥ 1/2."""
    size = abs(x).clamp(0, 30)
    correction = _polynomial((size - 3) / (size + 3), ERFC[32 if x.dtype is DType.FLOAT32 else 64])
    tail = (-size * size).apply("Exp") * (correction + 1) / (size * 2 + 1)
    return (x < 0).where(x.like(2) - tail, tail)


def _safe_divisor(divisor: Array) -> Array:
    """The processor traps on zero, and on the least integer over -1."""
    return (divisor.equals(0) | divisor.equals(-1)).where(1, divisor)


def _fmod(a: Array, b: Array) -> Array:
    if a.dtype.is_float:
        return a.apply("Mod", b, fmod=1)
    divisor = _safe_divisor(b)  # ONNX Runtime's Mod would round large integers to floats.
    return a - a / divisor * divisor


FORMULAS: dict[Op, Callable[..., Array]] = {
    **{op: _named(op.value.title()) for op in (Op.NEG, Op.ABS, Op.FLOOR, Op.SQRT, Op.EXP, Op.LOG, Op.TANH)},
    **{op: _named(op.value.title()) for op in (Op.SIGMOID, Op.SIN, Op.COS)},
    **{op: _named(op.value.title()) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW)},
    **{op: _logical(op.value.title()) for op in (Op.AND, Op.OR, Op.XOR)},
    Op.SIGN: Array.sign,
    Op.EXPM1: _expm1,
    Op.LOG1P: _log1p,
    Op.ATAN: _atan,
    Op.ERF: _erf,
    Op.ERFC: _erfc,
    Op.QUOTIENT: lambda a, b: b.equals(-1).where(-a, a / _safe_divisor(b)),
    Op.FMOD: _fmod,
    Op.MAXIMUM: _named("Max"),
    Op.MINIMUM: _named("Min"),
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: Array.equals,
    Op.NE: lambda a, b: ~a.equals(b),
    Op.WHERE: Array.where,
}
