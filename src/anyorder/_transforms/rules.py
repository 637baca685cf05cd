"""The derivative of each op, written in the IR's own ops, so that higher orders need no further rules.

At kinks and at NaN the rules follow PyTorch.
"""

import math
from collections.abc import Callable

from anyorder._ir.graph import Value
from anyorder._ir.ops import Form, Op, with_size

# One rule for each differentiable argument, by position: (seed, result, *arguments) -> its share.
Rules = dict[int, Callable[..., Value]]


def _power_by_base(seed: Value, out: Value, base: Value, exponent: Value) -> Value:
    if exponent.node.op is Op.CONST:
        fixed = exponent.node.number
        return seed * (fixed * base.power(fixed - 1)) if fixed else seed.full(0)
    is_flat = exponent.equals(0)  # An infinite 0 ** -1 would spoil the next derivative, though not this one.
    return is_flat.where(0, seed * (exponent * base.apply(Op.POW, is_flat.where(0, exponent - 1))))


def _power_by_exponent(seed: Value, out: Value, base: Value, exponent: Value) -> Value:
    flat = base.equals(0) & (exponent >= 0)
    return seed * flat.where(0, out * base.apply(Op.LOG))


def _unless_below(seed: Value, a: Value, b: Value) -> Value:
    return (a < b).where(0, a.equals(b).where(seed * 0.5, seed))


def _bell(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * (-(x * x)).apply(Op.EXP)


def truncate(x: Value) -> Value:
    return (x < 0).where(-(-x).apply(Op.FLOOR), x.apply(Op.FLOOR))


# An elementwise op has a diagonal Jacobian, so one rule serves both modes.
ELEMENTWISE: dict[Op, Rules] = {
    Op.NEG: {0: lambda g, out, x: -g},
    Op.ABS: {0: lambda g, out, x: g * x.apply(Op.SIGN)},
    Op.SQRT: {0: lambda g, out, x: g / (2 * out)},
    Op.EXP: {0: lambda g, out, x: g * out},
    Op.EXPM1: {0: lambda g, out, x: g * (out + 1)},
    Op.LOG: {0: lambda g, out, x: g / x},
    Op.LOG1P: {0: lambda g, out, x: g / (x + 1)},
    Op.TANH: {0: lambda g, out, x: g * (1 - out * out)},
    Op.SIGMOID: {0: lambda g, out, x: g * (out * (1 - out))},
    Op.SIN: {0: lambda g, out, x: g * x.apply(Op.COS)},
    Op.COS: {0: lambda g, out, x: -(g * x.apply(Op.SIN))},
    Op.ERF: {0: lambda g, out, x: g * _bell(x)},
    Op.ERFC: {0: lambda g, out, x: -(g * _bell(x))},
    Op.ATAN: {0: lambda g, out, x: g / (x * x + 1)},
    Op.ALIAS: {0: lambda g, out, x: g},
    Op.ADD: {0: lambda g, out, a, b: g, 1: lambda g, out, a, b: g},
    Op.SUB: {0: lambda g, out, a, b: g, 1: lambda g, out, a, b: -g},
    Op.MUL: {0: lambda g, out, a, b: g * b, 1: lambda g, out, a, b: g * a},
    Op.DIV: {0: lambda g, out, a, b: g / b, 1: lambda g, out, a, b: -(g / b * out)},
    Op.FMOD: {0: lambda g, out, a, b: g, 1: lambda g, out, a, b: -(g * truncate(a / b))},
    Op.POW: {0: _power_by_base, 1: _power_by_exponent},
    Op.MAXIMUM: {
        0: lambda g, out, a, b: _unless_below(g, a, b),
        1: lambda g, out, a, b: _unless_below(g, b, a),
    },
    Op.MINIMUM: {
        0: lambda g, out, a, b: _unless_below(g, b, a),
        1: lambda g, out, a, b: _unless_below(g, a, b),
    },
    Op.WHERE: {1: lambda g, out, c, a, b: c.where(g, 0), 2: lambda g, out, c, a, b: c.where(0, g)},
}


def _flag(out: Value) -> bool:
    return bool(out.node.attrs[0])


def _share_of_max(out: Value, x: Value) -> Value:
    """Ties share evenly."""
    is_max = x.equals(out).cast(x.dtype)
    return is_max / is_max.sum(out.node.attrs)


def _matmul_by_matrix(seed: Value, out: Value, x: Value, matrix: Value) -> Value:
    left, right = (seed, x) if _flag(out) else (x, seed)
    return left.outer(right, heads=len(matrix.shape) == 3)


def _recur_by_addend(seed: Value, out: Value, a: Value, b: Value) -> Value:
    backwards = not _flag(out)
    return a.shift(0, backwards).recur(seed, backwards)


def _recur_by_factor(seed: Value, out: Value, a: Value, b: Value) -> Value:
    return _recur_by_addend(seed, out, a, b) * out.shift(0, _flag(out))


def _solve_by_target(seed: Value, out: Value, a: Value, b: Value) -> Value:
    transposed = {Form.LOWER: Form.UPPER, Form.UPPER: Form.LOWER}.get(out.node.attrs[0], Form.GENERAL)
    return a.mT.solve(seed, transposed)


def _below_diagonal(like: Value) -> Value:
    """How far each element of a square matrix is below its diagonal."""
    ones = like.graph.const(1, like.shape[-1:], like.dtype)
    count = ones.recur(ones)
    return count.reshape((*count.shape, 1)) - count


def _lower_half(x: Value) -> Value:
    gap = _below_diagonal(x)
    return (gap < 0).where(0, gap.equals(0).where(x * 0.5, x))


def _between_inverses(factor: Value, x: Value, form: int) -> Value:
    """factor⁻¹ x factor⁻ᵀ"""
    return factor.solve(factor.solve(x, form).mT, form).mT


def _cholesky_reverse(seed: Value, out: Value, a: Value) -> Value:
    half = _lower_half(out.mT @ seed)
    return _between_inverses(out.mT, (half + half.mT) * 0.5, Form.UPPER)


def _logdet_slope(a: Value) -> Value:
    return a.mT.solve(_below_diagonal(a).equals(0).cast(a.dtype).broadcast(a.shape))


def _last_two(x: Value) -> range:
    return range(len(x.shape) - 2, len(x.shape))


# `vjp` itself handles GUARD, and SLICE, JOIN and CUSTOM, which give or take any number of pieces.
REVERSE: dict[Op, Rules] = ELEMENTWISE | {
    Op.CAST: {0: lambda g, out, x: g.cast(x.dtype)},
    Op.BROADCAST: {0: lambda g, out, x: g.sum([i for i, size in enumerate(x.shape) if size != out.shape[i]])},
    Op.RESHAPE: {0: lambda g, out, x: g.reshape(x.shape)},
    Op.TRANSPOSE: {0: lambda g, out, x: g.transpose([out.node.attrs.index(i) for i in range(len(x.shape))])},
    Op.SUM: {0: lambda g, out, x: g.broadcast(x.shape)},
    Op.MAX: {0: lambda g, out, x: g * _share_of_max(out, x)},
    Op.MATMUL: {0: lambda g, out, x, matrix: g.matmul(matrix, not _flag(out)), 1: _matmul_by_matrix},
    Op.OUTER: {0: lambda g, out, a, b: b.matmul(g, transposed=True), 1: lambda g, out, a, b: a.matmul(g)},
    Op.GATHER: {0: lambda g, out, x, index: g.scatter(index, x.shape[-1])},
    Op.SCATTER: {0: lambda g, out, x, index: g.gather(index)},
    # As in PyTorch, a write that a later one replaces still gets the gradient of its place.
    Op.OVERWRITE: {
        0: lambda g, out, x, index, values: g.overwrite(index, values.full(0)),
        2: lambda g, out, x, index, values: g.gather(index),
    },
    Op.RECUR: {0: _recur_by_factor, 1: _recur_by_addend},
    Op.TAKE: {0: lambda g, out, table, index: g.put(index, table.shape[0])},
    Op.PUT: {0: lambda g, out, x, index: g.take(index)},
    Op.BMM: {0: lambda g, out, a, b: g @ b.mT, 1: lambda g, out, a, b: a.mT @ g},
    Op.SOLVE: {0: lambda g, out, a, b: -(_solve_by_target(g, out, a, b) @ out.mT), 1: _solve_by_target},
    Op.CHOLESKY: {0: _cholesky_reverse},
    Op.LOGDET: {0: lambda g, out, a: g * _logdet_slope(a)},
}


def _linear_in(*positions: int) -> Rules:
    def rule(position: int) -> Callable[..., Value]:
        return lambda t, out, *args: t.graph.copy(out.node, [*args[:position], t, *args[position + 1 :]])

    return {position: rule(position) for position in positions}


FORWARD: dict[Op, Rules] = ELEMENTWISE | {
    **dict.fromkeys(
        (Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE, Op.SUM, Op.GATHER, Op.SCATTER), _linear_in(0)
    ),
    Op.MAX: {0: lambda t, out, x: (t * _share_of_max(out, x)).sum(out.node.attrs)},
    **dict.fromkeys((Op.CAST, Op.TAKE, Op.PUT), _linear_in(0)),
    **dict.fromkeys((Op.MATMUL, Op.OUTER, Op.BMM), _linear_in(0, 1)),
    Op.SOLVE: {0: lambda t, out, a, b: -a.solve(t @ out, out.node.attrs[0]), **_linear_in(1)},
    Op.CHOLESKY: {0: lambda t, out, a: out @ _lower_half(_between_inverses(out, t, Form.LOWER))},
    Op.LOGDET: {0: lambda t, out, a: (t * _logdet_slope(a)).sum(_last_two(a))},
    Op.OVERWRITE: {
        0: lambda t, out, x, index, values: t.overwrite(index, values.full(0)),
        2: lambda t, out, x, index, values: x.full(0).overwrite(index, t),
    },
    Op.RECUR: {0: lambda t, out, a, b: a.recur(t * out.shift(0, _flag(out)), _flag(out)), **_linear_in(1)},
}


def spread(value: Value, axis: int, step: int) -> Value:
    """Puts `step - 1` zeros between neighbours along an axis: the transpose of a slice with that step."""
    shape, size = value.shape, value.shape[axis]
    if step == 1 or size == 1:
        return value
    column = value.reshape((*shape[: axis + 1], 1, *shape[axis + 1 :]))
    zeros = value.graph.const(0, with_size(column.shape, axis + 1, step - 1), value.dtype)
    padded = value.graph.join([column, zeros], axis + 1).reshape(with_size(shape, axis, size * step))
    return padded.slice(axis, 0, (size - 1) * step + 1)
