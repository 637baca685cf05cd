"""Finds the bodies in which a zero cannot stand for a derivative that is absent.

It can while every value and slope is finite. We take the operands to be finite, and sums and products not to
overflow, and then look for an op that could make an infinity or NaN of them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import VIEWS

# Nearer to zero than this, the higher slopes of a root or a quotient overflow in float32.
_CLEAR_OF_ZERO = 1e-9
_LARGEST_EXPONENT = 80


class _Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


def tracking_absence(scan: Scan) -> Scan:
    """The scan, marked if its derivatives must track absence. Without carries or branches none need."""
    if any(node.op is Op.GUARD for node in scan.nodes):  # The side of a branch that is not taken.
        return dataclasses.replace(scan, tracks_absence=True)
    bounds: list[_Bounds] = []
    for node in scan.nodes if scan.carries else ():
        args = [bounds[arg] for arg in node.args]
        if node.dtype.is_float and _is_hazard(node, args):
            return dataclasses.replace(scan, tracks_absence=True)
        bounds.append(_bounds(scan, node, args))
    return scan


def _is_hazard(node: Node, args: Sequence[_Bounds]) -> bool:
    match node.op:
        case Op.CONST:
            return not math.isfinite(node.number)
        case Op.SQRT | Op.LOG:
            return args[0].low < _CLEAR_OF_ZERO
        case Op.LOG1P:
            return args[0].low + 1 < _CLEAR_OF_ZERO
        case Op.DIV | Op.FMOD:
            return args[1].low < _CLEAR_OF_ZERO and args[1].high > -_CLEAR_OF_ZERO
        case Op.EXP | Op.EXPM1:
            return args[0].high > _LARGEST_EXPONENT
    return node.op in (Op.POW, Op.SOLVE, Op.CHOLESKY, Op.LOGDET, Op.CUSTOM)


def _product(a: _Bounds, b: _Bounds) -> _Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return _Bounds(min(corners), max(corners))


def _size(x: _Bounds) -> _Bounds:
    return _Bounds(max(x.low, -x.high, 0), max(x.high, -x.low))


def _hull(*args: _Bounds) -> _Bounds:
    return _Bounds(min(x.low for x in args), max(x.high for x in args))


# The arguments are those of an op that is no hazard.
_RULES: dict[Op, Callable[..., _Bounds]] = {
    **dict.fromkeys((*VIEWS, Op.JOIN, Op.MAX, Op.DETACH, Op.ALIAS, Op.CAST), _hull),
    **dict.fromkeys((Op.TANH, Op.SIN, Op.COS, Op.ERF), lambda x: _Bounds(-1, 1)),
    Op.SIGMOID: lambda x: _Bounds(0, 1),
    Op.EXP: lambda x: _Bounds(math.exp(x.low), math.exp(x.high)),
    Op.SQRT: lambda x: _Bounds(math.sqrt(x.low), math.sqrt(x.high)),
    Op.ABS: _size,
    Op.NEG: lambda x: _Bounds(-x.high, -x.low),
    Op.ADD: lambda a, b: _Bounds(a.low + b.low, a.high + b.high),
    Op.SUB: lambda a, b: _Bounds(a.low - b.high, a.high - b.low),
    Op.MUL: _product,
    Op.DIV: lambda a, b: _product(a, _Bounds(1 / b.high, 1 / b.low)),
    Op.MAXIMUM: lambda a, b: _Bounds(max(a.low, b.low), max(a.high, b.high)),
    Op.MINIMUM: lambda a, b: _Bounds(min(a.low, b.low), min(a.high, b.high)),
    Op.WHERE: lambda condition, a, b: _hull(a, b),
}


def _bounds(scan: Scan, node: Node, args: Sequence[_Bounds]) -> _Bounds:
    if not node.dtype.is_float:
        return _Bounds(0, 1) if node.dtype is DType.BOOL else _Bounds()
    if node.op is Op.CONST:
        return _Bounds(node.number, node.number)
    if node.op is Op.MUL and node.args[0] == node.args[1]:
        return _product(_size(args[0]), _size(args[0]))
    if node.op is Op.SUM:
        count = math.prod(scan.nodes[node.args[0]].shape) // math.prod(node.shape)
        return _product(args[0], _Bounds(count, count))
    return _RULES[node.op](*args) if node.op in _RULES else _Bounds()
