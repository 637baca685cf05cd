"""Each op of the IR as ordinary PyTorch.

A value has three axes before its own: group, time and batch. Time and batch have size 1 where the value does
not vary with them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder._ir.ops import COMPARISONS, Node, Op

LEADING = 3

_ELEMENTWISE: dict[Op, Callable[..., Tensor]] = {
    Op.NEG: torch.neg,
    Op.ABS: torch.abs,
    Op.SIGN: torch.sign,
    Op.FLOOR: torch.floor,
    Op.SQRT: torch.sqrt,
    Op.EXP: torch.exp,
    Op.EXPM1: torch.expm1,
    Op.LOG: torch.log,
    Op.LOG1P: torch.log1p,
    Op.TANH: torch.tanh,
    Op.SIGMOID: torch.sigmoid,
    Op.SIN: torch.sin,
    Op.COS: torch.cos,
    Op.ERF: torch.erf,
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.POW: torch.pow,
    Op.MAXIMUM: torch.maximum,
    Op.MINIMUM: torch.minimum,
    Op.LT: torch.lt,
    Op.LE: torch.le,
    Op.EQ: torch.eq,
    Op.NE: torch.ne,
    Op.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
}


def evaluate(node: Node, args: Sequence[Tensor]) -> Tensor:
    """Any op that has arguments. OUTER comes out summed over the time and batch axes of its arguments."""
    if node.op in _ELEMENTWISE:
        result = _ELEMENTWISE[node.op](*args)
        return result.to(args[0].dtype) if node.op in COMPARISONS else result
    return _STRUCTURAL[node.op](node, *args)


def _axes(node: Node) -> list[int]:
    return [LEADING + axis for axis in node.attrs]


def _aligned(*values: Tensor) -> list[Tensor]:
    leading = [max(value.shape[axis] for value in values) for axis in range(LEADING)]
    return [value.expand(*leading, *value.shape[LEADING:]) for value in values]


def _slice(node: Node, x: Tensor) -> Tensor:
    axis, start, stop, step = node.attrs
    return x[(slice(None),) * (LEADING + axis) + (slice(start, stop, step),)]


def _matmul(node: Node, x: Tensor, matrix: Tensor) -> Tensor:
    matrix = (matrix.mT if node.attrs[0] else matrix)[:, 0, 0]
    if matrix.dim() == 3:
        return torch.unflatten(x.flatten(1, -2) @ matrix, 1, x.shape[1:-1])
    by_head = x.movedim(LEADING, 1)
    return torch.unflatten(by_head.flatten(2, -2) @ matrix, 2, by_head.shape[2:-1]).movedim(1, LEADING)


def _outer(node: Node, a: Tensor, b: Tensor) -> Tensor:
    (heads,) = node.attrs
    a, b = ((x.movedim(LEADING, 1) if heads else x).flatten(1 + heads, -2) for x in _aligned(a, b))
    return (a.mT @ b)[:, None, None]


def _indices(index: Tensor, width: int) -> Tensor:
    """Padding may hold anything, and its results are dropped."""
    return index.nan_to_num().clamp(0, width - 1).long()


def _gather(node: Node, x: Tensor, index: Tensor) -> Tensor:
    x, index = _aligned(x, index)
    return x.gather(-1, _indices(index, x.shape[-1]))


def _scatter(node: Node, x: Tensor, index: Tensor) -> Tensor:
    x, index = _aligned(x, index)
    (width,) = node.attrs
    return x.new_zeros(*x.shape[:-1], width).scatter_add(-1, _indices(index, width), x)


def _recur(node: Node, a: Tensor, b: Tensor) -> Tensor:
    order = slice(None, None, -1 if node.attrs[0] else 1)
    factors, addends = (x.unbind(-1)[order] for x in _aligned(a, b))
    states = [addends[0]]
    for factor, addend in zip(factors[1:], addends[1:], strict=True):
        states.append(factor * states[-1] + addend)
    return torch.stack(states[order], -1)


_OF_ONE_OPERAND: dict[Op, Callable[[Node, Tensor], Tensor]] = {
    Op.BROADCAST: lambda node, x: x.expand(*x.shape[:LEADING], *node.shape),
    Op.RESHAPE: lambda node, x: x.reshape(*x.shape[:LEADING], *node.shape),
    Op.TRANSPOSE: lambda node, x: x.permute(*range(LEADING), *_axes(node)),
    Op.SLICE: _slice,
    Op.SUM: lambda node, x: x.sum(_axes(node), keepdim=True),
    Op.MAX: lambda node, x: x.amax(_axes(node), keepdim=True),
    Op.ARGSORT: lambda node, x: x.argsort(dim=-1, stable=True).to(x.dtype),
}
_STRUCTURAL: dict[Op, Callable[..., Tensor]] = {
    **_OF_ONE_OPERAND,
    Op.JOIN: lambda node, *pieces: torch.cat(_aligned(*pieces), _axes(node)[0]),
    Op.MATMUL: _matmul,
    Op.OUTER: _outer,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.RECUR: _recur,
}
