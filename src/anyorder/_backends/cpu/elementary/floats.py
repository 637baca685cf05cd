"""What the elementary functions share: the layout of a float, polynomials, and exact argument reduction."""

from collections.abc import Sequence
from typing import NamedTuple

from anyorder._backends.cpu.llvm import Register


class Format(NamedTuple):
    scalar: str
    fraction_bits: int
    bias: int


_FORMATS = {32: Format("float", 23, 127), 64: Format("double", 52, 1023)}


def format_of(x: Register) -> Format:
    """Of a float, or of the integer that holds its bits."""
    return _FORMATS[x.type.bits]


def to_bits(x: Register) -> Register:
    return x.cast("bitcast", f"i{x.type.bits}")


def from_bits(bits: Register) -> Register:
    return bits.cast("bitcast", format_of(bits).scalar)


def power_of_two(biased_exponent: Register) -> Register:
    """Only the integer's low bits count: as many as a float's sign and exponent take."""
    return from_bits(biased_exponent << format_of(biased_exponent).fraction_bits)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Horner's rule. The constant term comes first."""
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value.multiply_add(x, coefficient)
    return value


def nearest_whole(x: Register, factor: float, offset: int = 0) -> tuple[Register, Register]:
    """n = round(x · factor) as a float, and an integer whose low bits are those of n + offset.

    Adding a large constant pushes the fraction out of the float, which rounds and converts at once.
    """
    shifter = 1.5 * 2 ** format_of(x).fraction_bits + offset
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, to_bits(shifted)


def add_multiple(x: Register, count: Register, pieces: Sequence[float], sign: int) -> Register:
    """x ± count · sum(pieces). Short leading pieces have exact products, so cancellation loses nothing."""
    for piece in pieces:
        x = count.multiply_add(sign * piece, x)
    return x
