"""Sums over feature axes, and what is made of them: moments, norms and softmax."""

import math
from collections.abc import Callable, Sequence

import torch

from anyorder._bridge.tracing.rules.arithmetic import clamp_min, div, mul
from anyorder._bridge.tracing.rules.broadcasting import batch_axis, pointwise, require_floats
from anyorder._bridge.tracing.rules.creation import cast
from anyorder._bridge.tracing.rules.movement import broadcast, sizes_of, squeeze
from anyorder._bridge.tracing.symbols import Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value, broadcast_shapes
from anyorder._ir.ops import Op

Dims = int | Sequence[int] | None
Formula = Callable[[Value, Sequence[int]], Value]


def over(formula: Formula, x: Symbol, dim: Dims, keepdim: bool = True) -> Symbol:
    """Applies a formula that leaves each reduced axis in place."""
    dims = tuple(range(x.rank)) if dim is None or dim == () else sizes_of(dim)
    x, axes = x.along(*dims)
    result = x.holding(formula(x.value, axes))
    return result if keepdim else squeeze(result, dims)


def _over_floats(
    formula: Formula, x: Symbol, dim: Dims, keepdim: bool = True, dtype: torch.dtype | None = None
) -> Symbol:
    x = cast(x, dtype)
    require_floats(x)
    return over(formula, x, dim, keepdim)


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return x.sum(axes) / _count(x, axes)


def _root(x: Value, degree: float = 2) -> Value:
    """A root whose derivatives at zero are zero, as those of PyTorch's norms are."""
    is_zero = x.apply(Op.EQ, 0)
    return is_zero.where(0, is_zero.where(1, x).power(1 / degree))


@rule("sum")
def total(x: Symbol, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Symbol:
    if x.dtype is torch.bool:
        return over(Value.sum, cast(x, dtype or torch.int64), dim, keepdim)
    return _over_floats(Value.sum, x, dim, keepdim, dtype)


@rule("mean")
def mean(x: Symbol, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Symbol:
    return _over_floats(_mean, x, dim, keepdim, dtype)


@rule("amax")
def amax(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return over(Value.max, x, dim, keepdim)


@rule("amin")
def amin(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return over(lambda x, axes: -(-x).max(axes), x, dim, keepdim)


@rule("any")
def any_true(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return amax(cast(x, torch.bool), dim, keepdim)


@rule("all")
def all_true(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return amin(cast(x, torch.bool), dim, keepdim)


@rule("var")
def var(
    x: Symbol,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Symbol:
    def formula(x: Value, axes: Sequence[int]) -> Value:
        freedom = _count(x, axes) - (unbiased if correction is None else correction)
        return (x - _mean(x, axes)).power(2).sum(axes) / max(freedom, 0)

    if isinstance(dim, bool):
        return var(x, None, dim)
    return _over_floats(formula, x, dim, keepdim)


@rule("std")
def std(
    x: Symbol,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Symbol:
    return pointwise(_root, var(x, dim, unbiased, keepdim, correction=correction))


def _with_mean(spread: Callable[..., Symbol]) -> Callable[..., tuple[Symbol, Symbol]]:
    def restate(
        x: Symbol, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, **options: int | None
    ) -> tuple[Symbol, Symbol]:
        return spread(x, dim, unbiased, keepdim, **options), mean(x, dim, keepdim)

    return restate


rule("var_mean")(_with_mean(var))
rule("std_mean")(_with_mean(std))


@rule("vecdot")
def vecdot(x: Symbol, y: Symbol, *, dim: int = -1) -> Symbol:
    return total(mul(x, y), dim)


def _is_axis_or_order(number: float) -> bool:
    """An epsilon is neither."""
    return isinstance(number, int) or number >= 1 or number == -math.inf


@rule("vector_norm", static=_is_axis_or_order)
def vector_norm(
    x: Symbol, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Symbol:
    def formula(x: Value, axes: Sequence[int]) -> Value:
        size = x.apply(Op.ABS)
        if abs(ord) == math.inf:
            return size.max(axes) if ord > 0 else -(-size).max(axes)
        if ord < 1:
            raise Unfusable(f"takes a norm of order {ord}")
        return size.sum(axes) if ord == 1 else _root((x if ord == 2 else size).power(ord).sum(axes), ord)

    return _over_floats(formula, x, dim, keepdim, dtype)


@rule("norm", static=_is_axis_or_order)
def norm(
    x: Symbol,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Symbol:
    if p == "nuc" or out is not None:
        raise Unfusable("takes a nuclear norm, or one with out=")
    return vector_norm(x, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@rule("linalg.norm", static=_is_axis_or_order)
def linalg_norm(x: Symbol, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False) -> Symbol:
    if ord not in (None, "fro") and (x.rank if dim is None else len(sizes_of(dim))) > 1:
        raise Unfusable("takes a matrix norm")
    return norm(x, ord, dim, keepdim)


@rule("normalize", static=_is_axis_or_order)
def normalize(x: Symbol, p: float = 2, dim: Dims = 1, eps: Operand = 1e-12, out: None = None) -> Symbol:
    return div(x, clamp_min(norm(x, p, dim, True, out), eps))


@rule("cosine_similarity")
def cosine_similarity(x1: Symbol, x2: Symbol, dim: int = 1, eps: Operand = 1e-8) -> Symbol:
    shape = broadcast_shapes([x1.shape, x2.shape])
    axis = batch_axis([x1, x2], shape)

    def floored(length: Value, eps: Value) -> Value:
        # PyTorch raises the length to eps behind autograd's back, so its derivative stays.
        return length.apply(Op.LT, eps).where(length - length.apply(Op.DETACH) + eps, length)

    whole = [broadcast(x, shape, axis) for x in (x1, x2)]
    first, second = [div(x, pointwise(floored, vector_norm(x, 2, dim, True), eps)) for x in whole]
    return total(mul(first, second), dim)


def _below_peak(x: Value, axes: Sequence[int]) -> Value:
    # The shift cancels, so no derivative of any order needs it.
    return x - x.max(axes).apply(Op.DETACH)


def softmax_of(x: Value, axes: Sequence[int]) -> Value:
    weights = _below_peak(x, axes).apply(Op.EXP)
    return weights / weights.sum(axes)


def _log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = _below_peak(x, axes)
    return shifted - shifted.apply(Op.EXP).sum(axes).apply(Op.LOG)


def _logsumexp(x: Value, axes: Sequence[int]) -> Value:
    peak = x.max(axes).apply(Op.DETACH)
    shift = peak.apply(Op.ABS).apply(Op.EQ, math.inf).where(0, peak)
    return (x - shift).apply(Op.EXP).sum(axes).apply(Op.LOG) + shift


def _normaliser(formula: Formula) -> Callable[..., Symbol]:
    def restate(x: Symbol, dim: int | None, dtype: torch.dtype | None = None, _stacklevel: int = 3) -> Symbol:
        implicit = 0 if x.rank in (0, 1, 3) else 1
        return _over_floats(formula, x, implicit if dim is None else dim, dtype=dtype)

    return restate


rule("softmax")(_normaliser(softmax_of))
rule("log_softmax")(_normaliser(_log_softmax))
rule("softmin")(_normaliser(lambda x, axes: softmax_of(-x, axes)))


@rule("logsumexp")
def logsumexp(x: Symbol, dim: Dims, keepdim: bool = False) -> Symbol:
    return _over_floats(_logsumexp, x, dim, keepdim)
