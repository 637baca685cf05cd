"""Spells out small products, lookups and linear algebra as elementwise ops, views and sums.

Nothing in these forms branches or computes an address from data, so many rows can take them side by side.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Form, Node, Op, Shape
from anyorder._ir.scan import Scan
from anyorder._transforms.rewrite import Rewrite, rewrite

# Past these sizes, the number of ops outgrows what is saved.
_LONGEST_LINE = 32
_LARGEST_MATRIX = 6
_LONGEST_CHAIN = 4  # Of terms that are added one by one, and not by SUM.

Matrix = list[list[Value]]


def unroll(scan: Scan) -> Scan:
    """An op that is too large stays as it is."""

    def rule(work: Rewrite, index: int) -> Value:
        node = scan.nodes[index]
        form = _FORMS[node.op](node, *work.args(index)) if node.op in _FORMS else None
        return work.copy(index) if form is None else form

    return rewrite(scan, rule)


def _pieces(x: Value, axis: int) -> list[Value]:
    axis %= len(x.shape)
    return [x.slice(axis, at, at + 1) for at in range(x.shape[axis])]


def _added(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _bmm(node: Node, a: Value, b: Value) -> Value:
    if a.shape[-1] <= _LONGEST_CHAIN:
        return _added([column * row for column, row in zip(_pieces(a, -1), _pieces(b, -2), strict=True)])
    products = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return products.sum([len(a.shape) - 1]).reshape(node.shape)


def _chosen(options: Sequence[Value], index: Value, shape: Shape) -> Value:
    value = options[0]
    for position, option in enumerate(options[1:], 1):
        value = (index < position).where(value, option)
    return value.broadcast(shape)


def _gather(node: Node, x: Value, index: Value) -> Value | None:
    return _chosen(_pieces(x, -1), index, node.shape) if x.shape[-1] <= _LONGEST_LINE else None


def _take(node: Node, table: Value, index: Value) -> Value | None:
    if table.shape[0] > _LONGEST_LINE:
        return None
    rows = [row.reshape(table.shape[1:]) for row in _pieces(table, 0)]
    return _chosen(rows, index.reshape((*index.shape, 1)), node.shape)


def _hits(index: Value, size: int) -> Value:
    """Whether each index names each position, along a new last axis."""
    positions = index.graph.join([index.graph.const(at, (1,), DType.INT64) for at in range(size)], 0)
    nearest = index.apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, size - 1)
    return nearest.reshape((*index.shape, 1)).equals(positions)


def _scatter(node: Node, x: Value, index: Value) -> Value | None:
    if node.shape[-1] > _LONGEST_LINE:
        return None
    spread = _hits(index, node.shape[-1]).where(x.reshape((*x.shape, 1)), 0)
    return spread.sum([len(x.shape) - 1]).reshape(node.shape)


def _put(node: Node, x: Value, index: Value) -> Value | None:
    rows, width = node.shape
    if rows > _LONGEST_LINE:
        return None
    spread = _hits(index, rows).reshape((*index.shape, rows, 1)).where(x.reshape((*index.shape, 1, width)), 0)
    return spread.sum(range(len(index.shape))).reshape(node.shape)


def _recur(node: Node, a: Value, b: Value) -> Value | None:
    if node.shape[-1] > _LONGEST_LINE:
        return None
    order = slice(None, None, -1 if node.attrs[0] else 1)
    factors, states = _pieces(a, -1)[order], _pieces(b, -1)[order]
    for at in range(1, len(states)):
        states[at] = factors[at] * states[at - 1] + states[at]
    return a.graph.join(states[order], len(node.shape) - 1)


def _on_elements(form: Callable[..., Matrix]) -> Callable[..., Value | None]:
    """Runs a form on nested lists of single elements."""

    def on_values(node: Node, *args: Value) -> Value | None:
        if max(size for arg in args for size in arg.shape[-2:]) > _LARGEST_MATRIX:
            return None
        rows = form(node, *[[_pieces(row, -1) for row in _pieces(arg, -2)] for arg in args])
        flat = args[0].graph.join([element for row in rows for element in row], len(node.shape) - 1)
        return flat.reshape(node.shape)

    return on_values


def _eliminate(rows: Matrix) -> Value:
    """Makes the leading square upper triangular with partial pivoting. Returns the permutation's sign."""
    sign = rows[0][0].full(1)
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            is_better = (abs(rows[k][k]) < abs(rows[i][k])) | rows[i][k].differs(rows[i][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k], rows[i] = (
                [is_better.where(y, x) for x, y in pairs],
                [is_better.where(x, y) for x, y in pairs],
            )
            sign = is_better.where(-sign, sign)
        pivot = rows[k][k].equals(0).where(1, rows[k][k])  # Then all that is below it is zero too.
        for i in range(k + 1, len(rows)):
            factor = rows[i][k] / pivot
            rows[i] = [x - factor * y for x, y in zip(rows[i], rows[k], strict=True)]
    return sign


def _solve(node: Node, a: Matrix, b: Matrix) -> Matrix:
    size, (form,) = len(a), node.attrs
    if form == Form.GENERAL:
        a = [left + right for left, right in zip(a, b, strict=True)]
        _eliminate(a)
        b = [row[size:] for row in a]
    order = range(size)[:: 1 if form == Form.LOWER else -1]
    for done, k in enumerate(order, 1):
        b[k] = [x / a[k][k] for x in b[k]]
        for i in order[done:]:
            b[i] = [x - a[i][k] * y for x, y in zip(b[i], b[k], strict=True)]
    return b


def _cholesky(node: Node, a: Matrix) -> Matrix:
    size = len(a)
    factor = [[a[0][0].full(0)] * size for _ in a]
    for k in range(size):
        column = [a[i][k] for i in range(k, size)]
        for j in range(k):
            column = [x - factor[i][j] * factor[k][j] for i, x in enumerate(column, k)]
        factor[k][k] = column[0].apply(Op.SQRT)
        for i, x in enumerate(column[1:], k + 1):
            factor[i][k] = x / factor[k][k]
    is_positive = functools.reduce(operator.and_, [factor[k][k] > 0 for k in range(size)])
    return [[is_positive.where(x, math.nan) for x in row] for row in factor]


def _logdet(node: Node, a: Matrix) -> Matrix:
    _eliminate(a)
    return [[_added([abs(row[k]).apply(Op.LOG) for k, row in enumerate(a)])]]


def _detsign(node: Node, a: Matrix) -> Matrix:
    sign = _eliminate(a)
    for k, row in enumerate(a):
        sign = sign * row[k].differs(row[k]).where(row[k], row[k].apply(Op.SIGN))
    return [[sign]]


_FORMS: dict[Op, Callable[..., Value | None]] = {
    Op.BMM: _bmm,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.TAKE: _take,
    Op.PUT: _put,
    Op.RECUR: _recur,
    Op.SOLVE: _on_elements(_solve),
    Op.CHOLESKY: _on_elements(_cholesky),
    Op.LOGDET: _on_elements(_logdet),
    Op.DETSIGN: _on_elements(_detsign),
}
