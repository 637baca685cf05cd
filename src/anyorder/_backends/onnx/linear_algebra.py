"""ONNX has no solver and no factorisation, so these are loops over the columns of many matrices at once."""

import math

from anyorder._backends.onnx.builder import Array
from anyorder._ir.ops import DType, Form

Step = tuple[list[Array], list[Array]]


def solve(a: Array, b: Array, form: int) -> Array:
    size = a.shape[-1]
    if form == Form.GENERAL:
        both, _ = _eliminate(a.join([b], -1))
        a, b = both.slice(-1, 0, size), both.slice(-1, size, both.shape[-1])
    rows, is_upper = _row_numbers(a), form != Form.LOWER

    def step(k: Array, carries: list[Array]) -> Step:
        (x,), column = carries, _line(a, k, -1)
        solved = _line(x, k, -2) / _line(column, k, -2)
        is_open = rows < k if is_upper else rows > k
        return [is_open.where(x - column * solved, rows.equals(k).where(solved, x))], []

    return a.builder.loop(size, [b], step, reverse=is_upper)[0][0]


def cholesky(a: Array) -> Array:
    rows, columns = _row_numbers(a), a.builder.positions(a.shape[-1])

    def step(k: Array, carries: list[Array]) -> Step:
        (x,) = carries
        column = _line(x, k, -1)
        pivot = _line(column, k, -2)
        column = (rows < k).where(0, column / (pivot > 0).where(pivot, math.nan).apply("Sqrt"))
        rest = x - column * column.move_axis(-1, -2)
        return [(columns > k).where(rest, columns.equals(k).where(column, x))], []

    return a.builder.loop(a.shape[-1], [a], step)[0][0]


def log_determinant(a: Array) -> Array:
    upper, _ = _eliminate(a)
    is_diagonal = _row_numbers(a).equals(a.builder.positions(a.shape[-1]))
    rank = len(a.shape)
    return is_diagonal.where(abs(upper).apply("Log"), 0).sum([rank - 2, rank - 1])


def determinant_sign(a: Array) -> Array:
    return _eliminate(a)[1]


def _eliminate(a: Array) -> list[Array]:
    """Clears what is below the diagonal, with partial pivoting. Also gives the sign of the determinant."""
    rows = _row_numbers(a)
    one_each = (*a.shape[:-2], 1, 1)

    def step(k: Array, carries: list[Array]) -> Step:
        x, sign = carries
        sizes = (rows < k).where(-1, abs(_line(x, k, -1)))
        best = a.builder.add("ArgMax", [sizes], DType.INT64, one_each, axis=len(a.shape) - 2, keepdims=1)
        x = x.gather(rows.equals(k).where(best, rows.equals(best).where(k, rows)).expand(x.shape), -2)
        column = _line(x, k, -1)
        pivot = _line(column, k, -2)
        x = ((rows > k) & ~pivot.equals(0)).where(x - column / pivot * _line(x, k, -2), x)
        return [x, best.equals(k).where(sign, -sign) * pivot.sign()], []

    return a.builder.loop(a.shape[-2], [a, a.like(1).expand(one_each)], step)[0]


def _row_numbers(a: Array) -> Array:
    return a.builder.positions(a.shape[-2]).reshape((a.shape[-2], 1))


def _line(x: Array, position: Array, axis: int) -> Array:
    """A row or a column, which keeps its axis."""
    return x.take(position.reshape((1,)), axis)
