"""Sums and extremes over axes, and what is made of them where a decomposition's derivative would differ."""

import math
from collections.abc import Callable, Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType, Op
from anyorder._lowering.axes import along, axes_named
from anyorder._lowering.rows import Site
from anyorder._lowering.rules.elementwise import as_numbers
from anyorder._lowering.table import rule

Dims = int | Sequence[int] | None
Formula = Callable[[Value, Sequence[int]], Value]


def _over(formula: Formula) -> Callable[..., Value]:
    def restate(site: Site, x: Value, dim: Dims = None, half_to_float: bool = False) -> Value:
        return formula(site.value_of(x, as_numbers(site)), axes_named(dim, len(x.shape)))

    return restate


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return x.sum(axes) / _count(x, axes)


def _least(x: Value, axes: Sequence[int]) -> Value:
    return -(-x).max(axes) if x.dtype.is_float else ~(~x).max(axes)


def _below_peak(x: Value, axes: Sequence[int]) -> Value:
    # The shift cancels, so no derivative of any order needs it.
    return x - x.max(axes).detach()


def _softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = _below_peak(x, axes).apply(Op.EXP)
    return weights / weights.sum(axes)


def _safe_softmax(x: Value, axes: Sequence[int]) -> Value:
    """A query whose keys are all masked attends to nothing."""
    is_masked = x.max(axes).equals(-math.inf)
    return is_masked.where(0, _softmax(is_masked.where(0, x), axes))


def _log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = _below_peak(x, axes)
    return shifted - shifted.apply(Op.EXP).sum(axes).apply(Op.LOG)


def _logsumexp(x: Value, axes: Sequence[int]) -> Value:
    """Where all is -inf, as for a state that no path reaches, derivatives are zero. PyTorch's are NaN."""
    peak = x.max(axes).detach()
    shift = abs(peak).equals(math.inf).where(0, peak)
    is_empty, total = peak.equals(-math.inf), (x - shift).apply(Op.EXP).sum(axes)
    return is_empty.where(-math.inf, is_empty.where(1, total).apply(Op.LOG) + shift)


for _names, _formula in {
    ("sum",): Value.sum,
    ("mean",): _mean,
    ("amax", "max.default"): Value.max,
    ("amin", "min.default"): _least,
    ("_softmax",): _softmax,
    ("_safe_softmax",): _safe_softmax,
    ("_log_softmax",): _log_softmax,
    ("logsumexp",): _logsumexp,
}.items():
    rule(*_names, axes=along())(_over(_formula))


def _truth(formula: Formula) -> Callable[..., Value]:
    def restate(site: Site, x: Value, dim: Dims = None) -> Value:
        axes = [] if dim == [] else axes_named(dim, len(x.shape))
        return formula(site.value_of(x, DType.BOOL).cast(DType.INT64), axes)

    return restate


rule("any", axes=along())(_truth(Value.max))
rule("all", "_is_all_true", axes=along())(_truth(_least))


def _root(x: Value, degree: float = 2) -> Value:
    """A root whose derivatives at zero are zero, as those of PyTorch's norms are."""
    is_zero = x.equals(0)
    return is_zero.where(0, is_zero.where(1, x).power(1 / degree))


def _spread(as_root: bool, with_mean: bool) -> Callable[..., list[Value]]:
    def restate(site: Site, x: Value, dim: Dims, correction: float | None) -> list[Value]:
        axes = axes_named(dim, len(x.shape))
        freedom = _count(x, axes) - (1 if correction is None else correction)
        variance = (x - _mean(x, axes)).power(2).sum(axes) / max(freedom, 0)
        return [_root(variance) if as_root else variance, _mean(x, axes)][: 1 + with_mean]

    return restate


for _name in ("var", "std", "var_mean", "std_mean"):
    rule(f"{_name}.correction", axes=along())(_spread(_name.startswith("std"), _name.endswith("mean")))


@rule("linalg_vector_norm", axes=along())
def vector_norm(site: Site, x: Value, ord: float, dim: Dims) -> Value:
    axes, x = axes_named(dim, len(x.shape)), site.value_of(x)
    if abs(ord) == math.inf:
        return abs(x).max(axes) if ord > 0 else _least(abs(x), axes)
    if ord == 1:
        return abs(x).sum(axes)
    if ord < 1:
        raise site.refuse(f"with order {ord}")
    return _root((x if ord == 2 else abs(x)).power(ord).sum(axes), ord)
