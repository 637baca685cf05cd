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


def sin(target: Target, x: Register) -> Register:
    """±sin(r) or ±cos(r) by polynomials, and the C library beyond 10⁸. Within 2.5 ulp, near its zeros too."""
    return _with_huge_lanes("sin", x, x.equals(0).select(x, _shifted_sine(x, quarter_turns=0)))


def cos(target: Target, x: Register) -> Register:
    """The sine a quarter turn later, and the C library beyond 10⁸. Within 2.5 ulp, near its zeros too."""
    return _with_huge_lanes("cos", x, _shifted_sine(x, quarter_turns=1))


def atan(target: Target, x: Register) -> Register:
    """An odd polynomial for |x| ≤ 1, and π/2 − atan(1 / x) beyond. Within 2.5 ulp everywhere."""
    size = x.intrinsic("fabs")
    r = (size > 1).select(1 / size, size)
    square = r * r
    near = (r * square).multiply_add(polynomial(square, ATAN[x.type.bits]), r)
    return (size > 1).select(math.pi / 2 - near, near).intrinsic("copysign", x)


def _shifted_sine(x: Register, quarter_turns: int) -> Register:
    bits = x.type.bits
    # In floats, the reduction would stop being exact at a few thousand.
    wide = x if bits == 64 else x.cast("fpext", "double")
    n, quadrant = nearest_whole(wide, 2 / math.pi, quarter_turns)
    if bits == 64:
        r = add_multiple(wide, n, HALF_PI_PIECES[64], -1)
    else:
        head, *rest = HALF_PI_PIECES[64]
        r = add_multiple(wide, n, (head, sum(rest)), -1).cast("fptrunc", "float")
        quadrant = quadrant.cast("trunc", "i32")
    square = r * r
    sine = (r * square).multiply_add(polynomial(square, SIN[bits]), r)
    value = (quadrant & 1).equals(0).select(sine, polynomial(square, (1, *COS[bits])))
    return from_bits(to_bits(value) ^ ((quadrant & 2) << (bits - 2)))


def _with_huge_lanes(name: str, x: Register, value: Register) -> Register:
    return with_library_lanes(x.intrinsic("fabs") > _REDUCIBLE, value, name, x)
