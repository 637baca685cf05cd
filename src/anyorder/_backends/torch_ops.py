"""Each op of the IR as ordinary PyTorch.

A value has three axes before its own: group, time and batch. Time and batch have size 1 where the value does
not vary with them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._ir.ops import Form, Node, Op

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
    Op.ATAN: torch.atan,
    Op.ERF: torch.erf,
    Op.ERFC: torch.erfc,
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.POW: torch.pow,
    Op.QUOTIENT: lambda a, b: (
        torch.div(a, _safe_divisor(b), rounding_mode="trunc") * torch.where(b == -1, -1, 1)
    ),
    Op.FMOD: lambda a, b: torch.fmod(a, b if b.is_floating_point() else _safe_divisor(b)),
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.MAXIMUM: torch.maximum,
    Op.MINIMUM: torch.minimum,
    Op.LT: torch.lt,
    Op.LE: torch.le,
    Op.EQ: torch.eq,
    Op.NE: torch.ne,
    Op.WHERE: torch.where,
}


def evaluate(node: Node, args: Sequence[Tensor]) -> Tensor:
    """Any op that has arguments. OUTER and PUT come out summed over their arguments' time and batch."""
    if node.op in _ELEMENTWISE:
        return _ELEMENTWISE[node.op](*args)
    return _STRUCTURAL[node.op](node, *args)


def _safe_divisor(divisor: Tensor) -> Tensor:
    """The processor traps on zero, and on the least integer over -1."""
    return torch.where((divisor == 0) | (divisor == -1), 1, divisor)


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
    return index.clamp(0, width - 1)


def _gather(node: Node, x: Tensor, index: Tensor) -> Tensor:
    x, index = _aligned(x, index)
    return x.gather(-1, _indices(index, x.shape[-1]))


def _scatter(node: Node, x: Tensor, index: Tensor) -> Tensor:
    x, index = _aligned(x, index)
    (width,) = node.attrs
    return x.new_zeros(*x.shape[:-1], width).scatter_add(-1, _indices(index, width), x)


def _overwrite(node: Node, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """On a GPU, `scatter` does not say which of several writes stays."""
    x, index, values = _aligned(x, index, values)
    turns = torch.arange(index.shape[-1], device=index.device).expand(index.shape)
    last = index.new_full(x.shape, -1).scatter_reduce(-1, _indices(index, x.shape[-1]), turns, "amax")
    return torch.where(last < 0, x, values.gather(-1, last.clamp_min(0)))


def _rows_of_groups(index: Tensor, rows: int) -> Tensor:
    """Positions in the tables of all the groups, laid end to end."""
    starts = torch.arange(len(index), device=index.device) * rows
    return (_indices(index, rows).flatten(1) + starts[:, None]).flatten()


def _take(node: Node, table: Tensor, index: Tensor) -> Tensor:
    rows = table.flatten(0, -2).index_select(0, _rows_of_groups(index, table.shape[-2]))
    return rows.view(*index.shape, -1)


def _put(node: Node, x: Tensor, index: Tensor) -> Tensor:
    x, index = _aligned(x, index)
    table = x.new_zeros(len(x), 1, 1, *node.shape)
    table.flatten(0, -2).index_put_(
        (_rows_of_groups(index, node.shape[0]),), x.flatten(0, -2), accumulate=True
    )
    return table


def _solve(node: Node, a: Tensor, b: Tensor) -> Tensor:
    a, b = _aligned(a, b)
    solution: Tensor
    if node.attrs[0] == Form.GENERAL:
        solution, _ = torch.linalg.solve_ex(a, b)
    else:
        solution = torch.linalg.solve_triangular(a, b, upper=node.attrs[0] == Form.UPPER)
    return solution


def _cholesky(node: Node, a: Tensor) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(a)
    return torch.where(failure[..., None, None] == 0, factor, torch.nan)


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
    Op.ARGSORT: lambda node, x: x.argsort(dim=-1, stable=True),
    Op.CAST: lambda node, x: x.to(TORCH_DTYPES[node.dtype]),
    Op.CHOLESKY: _cholesky,
    Op.LOGDET: lambda node, a: torch.slogdet(a)[1][..., None, None],
    Op.DETSIGN: lambda node, a: torch.slogdet(a)[0][..., None, None],
}
_STRUCTURAL: dict[Op, Callable[..., Tensor]] = {
    **_OF_ONE_OPERAND,
    Op.JOIN: lambda node, *pieces: torch.cat(_aligned(*pieces), _axes(node)[0]),
    Op.MATMUL: _matmul,
    Op.OUTER: _outer,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.OVERWRITE: _overwrite,
    Op.RECUR: _recur,
    Op.TAKE: _take,
    Op.PUT: _put,
    Op.BMM: lambda node, a, b: a @ b,
    Op.SOLVE: _solve,
}
