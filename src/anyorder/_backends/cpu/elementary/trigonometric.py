"""sin and cos, through the reduction x = n π/2 + r, with n whole and |r| ≤ π/4, and atan."""

import math

from anyorder._backends.cpu.elementary.c_library import with_library_lanes
from anyorder._backends.cpu.elementary.coefficients import ATAN, COS, HALF_PI_PIECES, SIN
from anyorder._backends.cpu.elementary.floats import (
    add_multiple,
    from_bits,
    nearest_whole,
    polynomial,
    to_bits,
)
from anyorder._backends.cpu.llvm import Register
from anyorder._backends.cpu.target import Target

_REDUCIBLE = 1e8  # n is then under 2²⁶, as the pieces of π/2 require.
_REDUCIBLE_IN_FLOATS = 2.0**18  # Beyond this, the rounding of 2/π would take r well past π/4.


def sin(target: Target, x: Register) -> Register:
    """±sin(r) or ±cos(r) by polynomials, and the C library for huge x. Within 2.5 ulp, near its zeros too."""
    return _with_huge_lanes(target, "sin", x, x.equals(0).select(x, _shifted_sine(target, x, 0)))


def cos(target: Target, x: Register) -> Register:
    """The sine a quarter turn later. Within 2.5 ulp, near its zeros too."""
    return _with_huge_lanes(target, "cos", x, _shifted_sine(target, x, 1))


def atan(target: Target, x: Register) -> Register:
    """An odd polynomial for |x| ≤ 1, and π/2 − atan(1 / x) beyond. Within 2.5 ulp everywhere."""
    size = abs(x)
    r = (size > 1).select(1 / size, size)
    square = r * r
    near = (r * square).multiply_add(polynomial(square, ATAN[x.type.bits]), r)
    return (size > 1).select(math.pi / 2 - near, near).intrinsic("copysign", x)


def _shifted_sine(target: Target, x: Register, quarter_turns: int) -> Register:
    """A derivative needs both the sine and the cosine, which share all but these last few ops."""
    quadrant, sine, cosine = x.function.once(("sin", x.name), lambda: _reduced(target, x))
    quadrant = quadrant + quarter_turns
    value = (quadrant & 1).equals(0).select(sine, cosine)
    return from_bits(to_bits(value) ^ ((quadrant & 2) << (x.type.bits - 2)))


def _reduced(target: Target, x: Register) -> tuple[Register, Register, Register]:
    """An integer with the low bits of n, and the sine and cosine of r."""
    bits = x.type.bits
    if bits == 64 or target.has_fma:
        n, quadrant = nearest_whole(x, 2 / math.pi)
        r = add_multiple(x, n, HALF_PI_PIECES[bits], -1)
    else:  # With rounded products, a reduction in floats would stop being exact at a few thousand.
        wide, (head, *rest) = x.cast("fpext", "double"), HALF_PI_PIECES[64]
        n, quadrant = nearest_whole(wide, 2 / math.pi)
        r = add_multiple(wide, n, (head, sum(rest)), -1).cast("fptrunc", "float")
        quadrant = quadrant.cast("trunc", "i32")
    square = r * r
    sine = (r * square).multiply_add(polynomial(square, SIN[bits]), r)
    return quadrant, sine, polynomial(square, (1, *COS[bits]))


def _with_huge_lanes(target: Target, name: str, x: Register, value: Register) -> Register:
    limit = _REDUCIBLE_IN_FLOATS if x.type.bits == 32 and target.has_fma else _REDUCIBLE
    return with_library_lanes(abs(x) > limit, value, name, x)
