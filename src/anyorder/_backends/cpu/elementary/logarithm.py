"""log and log1p."""

import math

from anyorder._backends.cpu.elementary.coefficients import ATANH, LN2_PIECES
from anyorder._backends.cpu.elementary.floats import format_of, from_bits, polynomial, to_bits
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.target import Target


def log(target: Target, x: Register) -> Register:
    """n ln(2) + log(m) for x = 2ⁿ m, with m within √2 of 1. Within 1.5 ulp everywhere, subnormals too."""
    layout = format_of(x)
    is_subnormal = x < 2.0 ** (1 - layout.bias)
    n, m = split_exponent(is_subnormal.select(x * 2.0**layout.fraction_bits, x))
    n = is_subnormal.select(n - layout.fraction_bits, n)
    return _with_log_limits(x, _log_of_parts(n, m, -0.0))


def log1p(target: Target, x: Register) -> Register:
    """log(1 + x), corrected to first order for what rounding took from the sum. Within 2 ulp everywhere."""
    total = x + 1
    value = _log_of_parts(*split_exponent(total), (x - (total - 1)) / total)
    # For a tiny x the correction is the whole result, and must not be flushed or lose the sign of zero.
    return total.equals(1).select(x, _with_log_limits(total, value))


def split_exponent(x: Register) -> tuple[Register, Register]:
    """n and m with x = 2ⁿ m and √½ ≤ m < √2, for a positive normal x."""
    layout, bits = format_of(x), to_bits(x)
    n = (bits - to_bits(x.like(math.sqrt(0.5)))) >> layout.fraction_bits
    m = from_bits(bits - (n << layout.fraction_bits))
    # Before AVX-512, x86 has no vector conversion from 64-bit integers.
    narrow = n if x.type.bits == 32 else n.cast("trunc", "i32")
    return narrow.cast("sitofp", layout.scalar), m


def _log_of_parts(n: Register, m: Register, correction: Operand) -> Register:
    """log(m) = 2 atanh(s) for s = f / (2 + f) and f = m − 1. As 2s = f − s f, the main term is exact."""
    high, low = LN2_PIECES[m.type.bits]
    f = m - 1
    s = f / (m + 1)
    square = s * s
    slope = square.multiply_add(polynomial(square, ATANH[m.type.bits]), -f)
    return n.multiply_add(high, f + s.multiply_add(slope, n.multiply_add(low, correction)))


def _with_log_limits(x: Register, value: Register) -> Register:
    """The value where x is positive and finite, and log(x) elsewhere."""
    not_positive = x.equals(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(value, x), not_positive)
