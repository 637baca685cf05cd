"""The exact remainder of a division."""

from anyorder._backends.cpu.elementary.c_library import call_per_lane, with_library_lanes
from anyorder._backends.cpu.elementary.floats import format_of
from anyorder._backends.cpu.llvm import Register
from anyorder._backends.cpu.target import Target


def fmod(target: Target, x: Register, y: Register) -> Register:
    """|x| − n |y| for n = floor(|x| / |y|), with the sign of x. One fused multiply-add gives it exactly.

    Rounding can make n too large by one, which the sign shows. The C library takes the lanes where n is too
    large to be exact, or where flushing could hide that sign.
    """
    if not target.has_fma:
        return call_per_lane("fmod", x, y)
    layout, a, b = format_of(x), abs(x), abs(y)
    n = (a / b).intrinsic("floor")
    rest = (-n).intrinsic("fma", b, a)
    value = (a < b).select(a, (rest < 0).select(rest + b, rest)).intrinsic("copysign", x)
    is_hard = (n >= 2.0**layout.fraction_bits) | (b < 2.0 ** (layout.fraction_bits + 1 - layout.bias))
    return with_library_lanes(is_hard & (b > 0), value, "fmod", x, y)
