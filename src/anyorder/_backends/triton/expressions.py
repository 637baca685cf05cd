"""How Triton spells each elementwise op, constant and reduction."""

import math

from anyorder._ir.ops import Op

# `tl.exp` and `tl.sqrt` are the hardware's approximations, so functions come from libdevice, as PyTorch's do.
# Triton's minus sign is a subtraction from zero, which would lose the sign of -0.0.
ELEMENTWISE_SOURCE = {
    Op.NEG: "{0} * -1.0",
    Op.ABS: "tl.abs({0})",
    Op.SIGN: "({0} > 0).to({dtype}) - ({0} < 0).to({dtype})",
    Op.FLOOR: "libdevice.floor({0})",
    Op.SQRT: "libdevice.sqrt({0})",
    Op.EXP: "libdevice.exp({0})",
    Op.EXPM1: "libdevice.expm1({0})",
    Op.LOG: "libdevice.log({0})",
    Op.LOG1P: "libdevice.log1p({0})",
    Op.TANH: "libdevice.tanh({0})",
    Op.SIGMOID: "1.0 / (1.0 + libdevice.exp(-{0}))",
    Op.SIN: "libdevice.sin({0})",
    Op.COS: "libdevice.cos({0})",
    Op.ERF: "libdevice.erf({0})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.POW: "libdevice.pow({0}, {1})",
    Op.MAXIMUM: "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    Op.MINIMUM: "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    Op.LT: "({0} < {1}).to({dtype})",
    Op.LE: "({0} <= {1}).to({dtype})",
    Op.EQ: "({0} == {1}).to({dtype})",
    Op.NE: "({0} != {1}).to({dtype})",
    Op.WHERE: "tl.where({0} != 0, {1}, {2})",
}

# For each reduction: the op that combines two terms, and the term that changes nothing.
REDUCTION_RULES = {Op.SUM: (Op.ADD, 0.0), Op.MAX: (Op.MAXIMUM, -math.inf)}

# What `tl.reduce` is given. `tl.max` would drop a NaN.
COMBINERS = "".join(
    f"@jit\ndef {op.value}(a, b):\n    return {ELEMENTWISE_SOURCE[op].format('a', 'b')}\n\n"
    for op, _ in REDUCTION_RULES.values()
)


def constant_source(number: float, dtype: str) -> str:
    if number == 0 and math.copysign(1, number) < 0:
        return ELEMENTWISE_SOURCE[Op.NEG].format(constant_source(0.0, dtype))
    literal = repr(number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full((1, 1), {literal}, {dtype})"
