"""x to the power y, whose logarithm needs more precision than its arguments have."""

import math

from anyorder._backends.cpu.elementary.c_library import call_per_lane
from anyorder._backends.cpu.elementary.coefficients import EXP2, LOG2, LOG2_E_PIECES
from anyorder._backends.cpu.elementary.exponential import exp
from anyorder._backends.cpu.elementary.floats import nearest_whole, polynomial, power_of_two
from anyorder._backends.cpu.elementary.logarithm import log, split_exponent
from anyorder._backends.cpu.llvm import POINTER, Module, Register, Type, Variable
from anyorder._backends.cpu.target import Target

_LARGEST_PLAIN_EXPONENT = 16  # A larger one would magnify the error of the logarithm past the bound.
_LEAST_NORMAL, _WIDEST_SCALE = 2.0**-126, 125


def power(target: Target, x: Register, y: Register) -> Register:
    """2^(y log₂|x|), with C's special cases. Within 1 ulp everywhere.

    Moderate powers of normal floats work in pairs of floats, and other lanes in doubles. Doubles have no
    wider type to work in, so they go to the C library.
    """
    if x.type.bits == 64:
        return call_per_lane("pow", x, y)
    if not target.has_fma:
        return _with_special_cases(x, y, _in_doubles(target, x, y))
    function = x.function
    value, is_right = _in_pairs(x, y)
    result = Variable(value)
    with function.when((~(is_right & (x > 0))).any()):
        slots = [function.stack(x.type) for _ in range(3)]
        for slot, arg in zip(slots, (is_right.select(value, math.nan), x, y), strict=True):
            slot.store(arg)
        function.call(_mending(function.module, target, x.type), slots)
        result.set(slots[0].load(x.type))
    return result.get()


def _in_pairs(x: Register, y: Register) -> tuple[Register, Register]:
    """|x|^y, and the lanes in which that is right."""
    high, low, is_normal = x.function.once(("log2", x.name), lambda: _log2(x))
    exponent = y * (high + low)
    n, biased = nearest_whole(exponent, 1, 127)
    head = y * high
    r = (head - n) + y.multiply_add(low, y.multiply_add(high, -head))
    line = r.multiply_add(math.log(2), 1)
    rest = (r * r).multiply_add(polynomial(r, EXP2[32]), r.multiply_add(math.log(2), 1 - line))
    is_moderate = (abs(y) <= _LARGEST_PLAIN_EXPONENT) & (abs(exponent) < _WIDEST_SCALE)
    return (line + rest) * power_of_two(biased), is_normal & is_moderate


def _log2(x: Register) -> tuple[Register, Register, Register]:
    """log₂|x| as a sum of two floats, and the lanes in which x is normal. A derivative's power shares it."""
    size, (log2_e, log2_e_rest) = abs(x), LOG2_E_PIECES[32]
    n, m = split_exponent(size)
    f = m - 1
    s = f / (m + 1)
    # The quotient falls short by this over 2 + f, which is this times (1 − s) / 2.
    residual = s.multiply_add(-f, s.multiply_add(-2, f))
    head = s * (2 * log2_e)
    low = s.multiply_add(2 * log2_e, -head)
    low = residual.multiply_add(s.multiply_add(-log2_e, log2_e), low)
    low = s.multiply_add(polynomial(s * s, (2 * log2_e_rest, *LOG2[32])), low)
    high = n + head
    return high, low + (head - (high - n)), (size >= _LEAST_NORMAL) & (size < math.inf)


def _mending(module: Module, target: Target, type: Type) -> str:
    """Names the function that finishes |x|^y, given with NaN in the lanes where it is not yet known."""
    name = f"mend_power_{type.suffix}"
    if name not in module.functions:
        function = module.function(name, [POINTER] * 3, "noinline cold")
        value, x, y = (slot.load(type) for slot in function.parameters)
        known = Variable((x.equals(0) & (y > 0)).select(x.like(0), value))
        is_missing = known.get().differs(known.get())
        with function.when(is_missing.any()):
            known.set(is_missing.select(_in_doubles(target, x, y), known.get()))
        function.parameters[0].store(_with_special_cases(x, y, known.get()))
    return name


def _in_doubles(target: Target, x: Register, y: Register) -> Register:
    exponent = y.cast("fpext", "double") * log(target, abs(x).cast("fpext", "double"))
    return exp(target, exponent).cast("fptrunc", "float")


def _with_special_cases(x: Register, y: Register, value: Register) -> Register:
    value = (abs(x).equals(1) | y.equals(0)).select(x.like(1), value)  # Even where the other is not finite.
    is_whole = _is_whole(y)
    value = (is_whole & ~_is_whole(y * 0.5)).select(value.intrinsic("copysign", x), value)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(x.like(math.nan), value)


def _is_whole(x: Register) -> Register:
    return x.intrinsic("floor").equals(x)
