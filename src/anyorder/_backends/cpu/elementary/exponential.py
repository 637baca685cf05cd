"""exp, and the functions built on its reduction x = n ln(2) + r, with n whole and |r| ≤ ln(2) / 2."""

import math

from anyorder._backends.cpu.elementary.coefficients import COTH, ERF, ERFC, EXP, LN2_PIECES, LOG_ERFC
from anyorder._backends.cpu.elementary.floats import (
    add_multiple,
    format_of,
    from_bits,
    nearest_whole,
    polynomial,
    power_of_two,
    to_bits,
)
from anyorder._backends.cpu.llvm import INT32, Register, Type
from anyorder._backends.cpu.target import Target

_LN2 = math.log(2)
# Arguments are clamped where the rounded result stops changing, which keeps n within an exponent's bits.
_EXP_IS_ZERO = {32: -104.0, 64: -746.0}
_EXP_IS_INFINITE = {32: 89.0, 64: 710.0}
_ERF_IS_ONE = {32: 4.0, 64: 6.0}
_ERFC_IS_ZERO = {32: 10.1, 64: 27.3}
_DWARFS_ONE = 40.0  # exp(40) + 1 rounds to exp(40) in either type.


def exp(target: Target, x: Register) -> Register:
    """2ⁿ times a polynomial in r. Within 1.5 ulp everywhere, subnormal results included."""
    bits = x.type.bits
    x = x.at_least(_EXP_IS_ZERO[bits]).at_most(_EXP_IS_INFINITE[bits])
    n, twice_biased = nearest_whole(x, 1 / _LN2, 2 * format_of(x).bias)
    return _scaled(target, _exp_of_remainder(x, n), n, twice_biased)


def expm1(target: Target, x: Register) -> Register:
    """2ⁿ (exp(r) − 1) + (2ⁿ − 1), which cancels nothing near zero, where n = 0. Within 2.5 ulp everywhere."""
    bits, layout = x.type.bits, format_of(x)
    clamped = x.at_least(-_DWARFS_ONE).at_most(_EXP_IS_INFINITE[bits])
    # Half of the result is computed, since 2ⁿ overflows a little before the result does.
    n, biased = nearest_whole(clamped, 1 / _LN2, layout.bias - 1)
    r = add_multiple(clamped, n, LN2_PIECES[bits], -1)
    scale = power_of_two(biased)
    half = (r * r).multiply_add(polynomial(r, EXP[bits]), r).multiply_add(scale, scale - 0.5)
    is_tiny = abs(x) < 2.0 ** -(layout.fraction_bits + 2)
    return is_tiny.select(x, half + half)


def sigmoid(target: Target, x: Register) -> Register:
    """(c + r) / ((c + r) + 2⁻ⁿ (c − r)), where c = r coth(r / 2). Within 2.5 ulp everywhere, tails included.

    exp(r) = (c + r) / (c − r), and c is even and nearly flat, so it needs a third of the terms that exp does.
    The division is one that the sigmoid needs anyway.
    """
    bits = x.type.bits
    x = x.at_least(_EXP_IS_ZERO[bits]).at_most(_DWARFS_ONE)
    # Both sides of the fraction are shrunk, at no cost, so that 2⁻ⁿ stays finite for subnormal results.
    shrink_exponent = -64
    shrink = 2.0**shrink_exponent
    minus_n, biased = nearest_whole(x, -1 / _LN2, format_of(x).bias + shrink_exponent)
    r = add_multiple(x, minus_n, LN2_PIECES[bits], +1)
    shrunk_c = polynomial(r * r, [2 * shrink * term / 4**k for k, term in enumerate((1, *COTH[bits]))])
    numerator = r.multiply_add(shrink, shrunk_c)
    return numerator / shrunk_c.multiply_add(1 / shrink, -r).multiply_add(power_of_two(biased), numerator)


def tanh(target: Target, x: Register) -> Register:
    """(w + h) / (w + c) for |x| = n ln(2) / 2 + h, where c = h coth(h) and w = (2ⁿ − 1) (c + h) / 2.

    This follows from exp(2h) = (c + h) / (c − h). Near zero w = 0, so small arguments need no path of their
    own. Within 2.8 ulp for floats and 3.1 for doubles; exactly odd, and never beyond ±1.
    """
    size = abs(x).at_most(_DWARFS_ONE / 2)
    n, biased = nearest_whole(size, 2 / _LN2, format_of(x).bias - 1)
    h = n.multiply_add(-_LN2 / 2, size)  # One piece of ln(2) will do: tanh flattens as the error grows.
    c = polynomial(h * h, (1, *COTH[x.type.bits]))
    w = (power_of_two(biased) - 0.5) * (c + h)
    # The slope, 1 − tanh², needs the last bit of a result near 1, so there the quotient is its distance.
    is_far = n > 2
    quotient = (is_far.select(-c, w) + h) / (w + c)
    return is_far.select(quotient + 1, quotient).intrinsic("copysign", x)


def erf(target: Target, x: Register) -> Register:
    """An odd polynomial for |x| < 1, and 1 − exp(a polynomial) beyond. Within 2 ulp everywhere."""
    bits, size = x.type.bits, abs(x)
    log_erfc = polynomial(size.at_most(_ERF_IS_ONE[bits]) - 1, LOG_ERFC[bits])
    n, biased = nearest_whole(log_erfc, 1 / _LN2, format_of(x).bias)
    far = (-power_of_two(biased)).multiply_add(_exp_of_remainder(log_erfc, n), 1)
    return (size < 1).select(_erf_near_zero(x), far.intrinsic("copysign", x))


def erfc(target: Target, x: Register) -> Register:
    """exp(−x²) times a polynomial in (|x| − 3) / (|x| + 3), over 1 + 2|x|. Within 4 ulp, in the tail too."""
    bits, layout = x.type.bits, format_of(x)
    size = abs(x).at_most(_ERFC_IS_ZERO[bits])
    # exp would magnify the rounding of x², so x is cut into a head whose square is exact, and the rest.
    head = from_bits(to_bits(size) & -(1 << layout.fraction_bits // 2 + 1))
    n, twice_biased = nearest_whole(size * size, -1 / _LN2, 2 * layout.bias)
    r = (head - size).multiply_add(head + size, add_multiple(-(head * head), n, LN2_PIECES[bits], -1))
    bell = polynomial(r, (1, 1, *EXP[bits]))
    mantissa = bell.multiply_add(polynomial((size - 3) / (size + 3), ERFC[bits]), bell)
    tail = _scaled(target, mantissa / size.multiply_add(2, 1), n, twice_biased)
    return (size < 0.5).select(1 - _erf_near_zero(x), (x < 0).select(2 - tail, tail))


def _erf_near_zero(x: Register) -> Register:
    return x * (polynomial(x * x, ERF[x.type.bits]) + 1)  # In x + x P, flushing could drop the second term.


def _scaled(target: Target, x: Register, n: Register, twice_biased: Register) -> Register:
    """x · 2ⁿ. The power may be out of range though the result is not, so it is applied in two halves."""
    if target.has_avx512 and x.type.bits * x.type.lanes >= 512:
        return _scalef(x, n)
    half = twice_biased.binary("lshr", 1)
    return x * power_of_two(half) * power_of_two(twice_biased - half)


def _exp_of_remainder(x: Register, n: Register) -> Register:
    r = add_multiple(x, n, LN2_PIECES[x.type.bits], -1)
    return polynomial(r, (1, 1, *EXP[x.type.bits]))


def _scalef(x: Register, n: Register) -> Register:
    """x · 2ⁿ in one AVX-512 instruction, which takes a quarter off the time of exp on a Zen 5."""
    function, lanes = x.function, x.type.lanes
    if x.type.bits * lanes > 512:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        low, high = (_scalef(x.shuffle(x, half), n.shuffle(n, half)) for half in halves)
        return low.shuffle(high, range(lanes))
    every_lane, current_rounding = function.const(-1, Type(f"i{x.type.lanes}")), function.const(4, INT32)
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.type.bits == 32 else 'pd'}.512"
    return function.call(name, [x, n, x, every_lane, current_rounding], x.type)
