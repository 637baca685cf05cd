"""Finds the bodies in which a zero cannot stand for a derivative that is absent.

It can while every value and slope is finite. So we look for an op that could make an infinity or NaN of
finite numbers, and for work that a result needs at some steps only: the others' data may hold anything.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import LINEAR, VIEWS
from anyorder._transforms.analysis import differentiable_reads

# Nearer to zero than this, the higher slopes of a root or a quotient overflow in float32.
_CLEAR_OF_ZERO = 1e-9
_LARGEST_EXPONENT = 80


class _Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


def tracking_absence(scan: Scan) -> Scan:
    """The scan, marked if its derivatives must track absence."""
    has_branches = any(node.op is Op.GUARD for node in scan.nodes)
    # Without branches or carries, all steps are alike.
    if has_branches or (scan.carries and (has_hazard(scan) or _has_unused_steps(scan))):
        return dataclasses.replace(scan, tracks_absence=True)
    return scan


def _has_unused_steps(scan: Scan) -> bool:
    """Whether the gradient of some result passes through a product or a function at some steps only.

    The last step is let off if the result is a final carry that reads all of that step's data, as an LSTM's
    cell state does. A NaN in the data then makes the loop's gradient NaN as well.
    """
    behind: list[int] = []  # These are all sets of nodes, with one bit for each.
    slopes = data = 0
    for index, node in enumerate(scan.nodes):
        behind.append(
            functools.reduce(operator.or_, [behind[i] for i in differentiable_reads(node)], 1 << index)
        )
        if node.op not in LINEAR:
            slopes |= 1 << index
        elif index in scan.positions[Role.SEQUENCE] or (len(node.args) == 1 and data >> node.args[0] & 1):
            data |= 1 << index
    for role, terms in scan.results:
        last = functools.reduce(operator.or_, [behind[term] for term in terms])
        history = [last]  # What has a gradient at each step, from the last one back.
        for _ in range(len(scan.carries) + 1):
            carried = [behind[scan.next_value(carry)] for carry in scan.carries if history[-1] >> carry & 1]
            history.append(functools.reduce(operator.or_, carried, 0 if role is Role.CARRY else last))
        if role is Role.CARRY and not (last ^ history[1]) & data and not last & ~history[1]:
            del history[0]
        if any((earlier ^ history[0]) & slopes for earlier in history):
            return True
    return False


def has_hazard(scan: Scan) -> bool:
    bounds: list[_Bounds] = []
    for node in scan.nodes:
        args = [bounds[arg] for arg in node.args]
        if node.dtype.is_float and _is_hazard(node, args):
            return True
        bounds.append(_bounds(scan, node, args))
    return False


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
