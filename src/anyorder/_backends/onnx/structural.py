"""The ops that move, reduce or multiply whole values.

A value has two axes before its own, time and batch, each of size 1 where the value does not vary with it.
"""

import math
from collections.abc import Callable

from anyorder._backends.onnx import linear_algebra
from anyorder._backends.onnx.builder import Array, broadcast
from anyorder._ir.ops import DType, Node, Op

LEADING = 2


def _axes(node: Node) -> list[int]:
    return [LEADING + axis for axis in node.attrs]


def _aligned(*values: Array) -> list[Array]:
    leading = broadcast(*[x.shape[:LEADING] for x in values])
    return [x.expand(leading + x.shape[LEADING:]) for x in values]


def _join(node: Node, *pieces: Array) -> Array:
    first, *others = _aligned(*pieces)
    return first.join(others, _axes(node)[0])


def _max(node: Node, x: Array) -> Array:
    largest = x.reduce("ReduceMax", _axes(node))
    if not x.dtype.is_float:
        return largest
    return largest + x.is_nan().where(x, 0).sum(_axes(node))  # ReduceMax may skip NaN.


def _by_head(x: Array) -> Array:
    return x.move_axis(LEADING, 0).reshape((x.shape[LEADING], -1, x.shape[-1]))


def _matmul(node: Node, x: Array, matrix: Array) -> Array:
    if len(matrix.shape) == 2:
        return x @ matrix
    heads, *rest = node.shape
    return (_by_head(x) @ matrix).reshape((heads, *x.shape[:LEADING], *rest)).move_axis(0, LEADING)


def _outer(node: Node, a: Array, b: Array) -> Array:
    a, b = (_by_head(x) if node.attrs[0] else x.reshape((-1, x.shape[-1])) for x in (a, b))
    return a.move_axis(-1, -2) @ b


def _put(node: Node, x: Array, index: Array) -> Array:
    rows = x.reshape((-1, x.shape[-1]))
    index = index.clamp(0, node.shape[0] - 1).reshape((*index.shape, 1)).expand(x.shape).reshape(rows.shape)
    return _add_into_zeros(rows, index, node.shape, 0)


def _add_into_zeros(x: Array, index: Array, shape: tuple[int, ...], axis: int) -> Array:
    return x.like(0).expand(shape).into(shape, "ScatterElements", index, x, axis=axis, reduction="add")


def _gather(node: Node, x: Array, index: Array) -> Array:
    x, index = _aligned(x, index.clamp(0, x.shape[-1] - 1))
    return x.gather(index, -1)


def _scatter(node: Node, x: Array, index: Array) -> Array:
    (width,) = node.attrs
    x, index = _aligned(x, index.clamp(0, width - 1))
    return _add_into_zeros(x, index, (*x.shape[:-1], width), -1)


def _overwrite(node: Node, x: Array, index: Array, values: Array) -> Array:
    """ScatterElements does not say which of several writes stays."""
    x, index, values = _aligned(x, index.clamp(0, x.shape[-1] - 1), values)
    turns, unwritten = (
        x.builder.positions(index.shape[-1]).expand(index.shape),
        index.like(-1).expand(x.shape),
    )
    last = unwritten.into(x.shape, "ScatterElements", index, turns, axis=-1, reduction="max")
    return last.equals(-1).where(x, values.gather(last.clamp(0, index.shape[-1] - 1), -1))


def _solve(node: Node, a: Array, b: Array) -> Array:
    a, b = _aligned(a, b)
    return linear_algebra.solve(a, b, node.attrs[0])


def _argsort(node: Node, x: Array) -> Array:
    """TopK is stable, but has no place for NaN. So that is sorted as infinity, and then moved past it."""
    if not x.dtype.is_float:
        return x.order()
    is_nan = x.is_nan()
    order = is_nan.where(math.inf, x).order()
    return order.gather(is_nan.cast(DType.INT64).gather(order, -1).order(), -1)


def _recur(node: Node, a: Array, b: Array) -> Array:
    (reverse,), width = node.attrs, node.shape[-1]
    a, b = _aligned(a, b)
    a = a.builder.positions(width).equals(width - 1 if reverse else 0).where(0, a)  # It may be infinite.
    a, b = a.move_axis(-1, 0), b.move_axis(-1, 0)

    def step(position: Array, carries: list[Array]) -> tuple[list[Array], list[Array]]:
        state = a.take(position, 0) * carries[0] + b.take(position, 0)
        return [state], [state]

    start = b.builder.constant(0, b.dtype).expand(b.shape[1:])
    _, (states,) = b.builder.loop(width, [start], step, bool(reverse))
    return states.move_axis(0, -1)


# MATMUL's matrix, as (K, N), and TAKE's table have no leading axes. OUTER and PUT take arguments with all
# their steps and rows, and give a total that has none.
RULES: dict[Op, Callable[..., Array]] = {
    Op.RESHAPE: lambda node, x: x.reshape(x.shape[:LEADING] + node.shape),
    Op.TRANSPOSE: lambda node, x: x.transpose([*range(LEADING), *_axes(node)]),
    Op.SLICE: lambda node, x: x.slice(_axes(node)[0], *node.attrs[1:]),
    Op.JOIN: _join,
    Op.SUM: lambda node, x: x.sum(_axes(node)),
    Op.MAX: _max,
    Op.MATMUL: _matmul,
    Op.TAKE: lambda node, table, index: table.take(index.clamp(0, table.shape[0] - 1), 0),
    Op.OUTER: _outer,
    Op.PUT: _put,
    Op.ARGSORT: _argsort,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.OVERWRITE: _overwrite,
    Op.RECUR: _recur,
    Op.BMM: lambda node, a, b: a @ b,
    Op.SOLVE: _solve,
    Op.CHOLESKY: lambda node, a: linear_algebra.cholesky(a),
    Op.LOGDET: lambda node, a: linear_algebra.log_determinant(a),
    Op.DETSIGN: lambda node, a: linear_algebra.determinant_sign(a),
}
