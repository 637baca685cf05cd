"""How Triton spells each dtype, elementwise op, constant and reduction."""

import math

from anyorder._ir.ops import DType, Op

TYPES = {
    DType.BOOL: "tl.int1",
    DType.INT64: "tl.int64",
    DType.FLOAT32: "tl.float32",
    DType.FLOAT64: "tl.float64",
}
POINTER_TYPES = {DType.BOOL: "*i1", DType.INT64: "*i64", DType.FLOAT32: "*fp32", DType.FLOAT64: "*fp64"}

# `/`, `tl.exp` and `tl.sqrt` are the hardware's approximations, and so is libdevice's plain `sqrt` as Triton
# links it. So functions come from libdevice, as PyTorch's do, and `_rn` asks for the nearest float.
# Triton's minus sign is a subtraction from zero, which would lose the sign of -0.0.
ELEMENTWISE_SOURCE = {
    Op.CAST: "{0}.to({dtype})",
    Op.NEG: "{0} * -1",
    Op.ABS: "tl.abs({0})",
    Op.SIGN: "({0} > 0).to({dtype}) - ({0} < 0).to({dtype})",
    Op.FLOOR: "libdevice.floor({0})",
    Op.SQRT: "libdevice.sqrt_rn({0})",
    Op.EXP: "libdevice.exp({0})",
    Op.EXPM1: "libdevice.expm1({0})",
    Op.LOG: "libdevice.log({0})",
    Op.LOG1P: "libdevice.log1p({0})",
    Op.TANH: "libdevice.tanh({0})",
    Op.SIGMOID: "libdevice.rcp_rn(1.0 + libdevice.exp(-{0}))",
    Op.SIN: "libdevice.sin({0})",
    Op.COS: "libdevice.cos({0})",
    Op.ATAN: "libdevice.atan({0})",
    Op.ERF: "libdevice.erf({0})",
    Op.ERFC: "libdevice.erfc({0})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "libdevice.div_rn({0}, {1})",
    Op.POW: "libdevice.pow({0}, {1})",
    Op.FMOD: "libdevice.fmod({0}, {1})",
    Op.MAXIMUM: "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    Op.MINIMUM: "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.WHERE: "tl.where({0}, {1}, {2})",
}

# To LLVM, dividing by zero is undefined even on a spare lane, and so is dividing the least integer by -1.
_SAFE_DIVISOR = "tl.where(({1} == 0) | ({1} == -1), 1, {1})"
_FOR_ONE_DTYPE = {
    (Op.CAST, DType.BOOL): "{0} != 0",
    (Op.QUOTIENT, DType.INT64): "tl.where({1} == -1, -{0}, {0} // " + _SAFE_DIVISOR + ")",
    (Op.FMOD, DType.INT64): "{0} % " + _SAFE_DIVISOR,
}

# `tl.dot` only drops the 13 bits that TF32 lacks, so every factor would shrink, and a state with it at each
# step. PyTorch's products round to the nearest. The carry could turn a NaN into a zero.
NEAREST_TF32 = (
    "tl.where({0} != {0}, float('nan'), "
    "(({0}.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True))"
)

# The op that combines two terms of each reduction.
COMBINED_BY = {Op.SUM: Op.ADD, Op.MAX: Op.MAXIMUM}

# What `tl.reduce` is given. `tl.max` would drop a NaN.
COMBINERS = "".join(
    f"@jit\ndef {op.value}(a, b):\n    return {ELEMENTWISE_SOURCE[op].format('a', 'b')}\n\n"
    for op in COMBINED_BY.values()
)


def elementwise_source(op: Op, dtype: DType) -> str:
    """A template with a numbered field for each argument. `dtype` is the result's."""
    return (_FOR_ONE_DTYPE.get((op, dtype)) or ELEMENTWISE_SOURCE[op]).replace("{dtype}", TYPES[dtype])


def neutral_term(op: Op, dtype: DType) -> float:
    """The term that does not change a reduction."""
    if op is Op.SUM:
        return 0
    return -math.inf if dtype.is_float else -(2**63)


def constant_source(number: float, dtype: DType) -> str:
    if number == 0 and math.copysign(1, number) < 0:
        return ELEMENTWISE_SOURCE[Op.NEG].format(constant_source(0, dtype))
    exact = bool(number) if dtype is DType.BOOL else float(number) if dtype.is_float else number
    literal = repr(exact) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full((1, 1), {literal}, {TYPES[dtype]})"
