"""Elementary functions on vectors of floats or doubles, written out as plain LLVM arithmetic.

Each takes the target and registers of any lane count. The stated errors hold with or without fused
multiply-add, and with or without flush-to-zero, under which a subnormal result may become zero. NaN,
infinities and signed zeros are treated as in C.
"""

from collections.abc import Callable

from anyorder._backends.cpu.elementary.exponential import erf, erfc, exp, expm1, sigmoid, tanh
from anyorder._backends.cpu.elementary.logarithm import log, log1p
from anyorder._backends.cpu.elementary.power import power
from anyorder._backends.cpu.elementary.remainder import fmod
from anyorder._backends.cpu.elementary.trigonometric import atan, cos, sin
from anyorder._backends.cpu.llvm import Register
from anyorder._ir.ops import Op

FUNCTIONS: dict[Op, Callable[..., Register]] = {
    Op.EXP: exp,
    Op.EXPM1: expm1,
    Op.LOG: log,
    Op.LOG1P: log1p,
    Op.TANH: tanh,
    Op.SIGMOID: sigmoid,
    Op.SIN: sin,
    Op.COS: cos,
    Op.ATAN: atan,
    Op.ERF: erf,
    Op.ERFC: erfc,
    Op.FLOOR: lambda target, x: x.intrinsic("floor"),
    Op.POW: power,
    Op.FMOD: fmod,
}
