"""Running sums and products along a feature axis. None divides, so they are exact at zero at every order."""

from functools import reduce

import torch

from anyorder._bridge.tracing.rules.arithmetic import mul
from anyorder._bridge.tracing.rules.broadcasting import pointwise, require_floats
from anyorder._bridge.tracing.rules.creation import cast
from anyorder._bridge.tracing.rules.indexing import along_axis
from anyorder._bridge.tracing.rules.movement import flatten, narrow, split, squeeze
from anyorder._bridge.tracing.symbols import Symbol
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value

# Up to this many factors are multiplied as whole slices, which keeps the other axes in vectors.
_FEW_FACTORS = 8


def _first(x: Value, reverse: bool) -> Value:
    start = x.shape[-1] - 1 if reverse else 0
    return x.slice(len(x.shape) - 1, start, start + 1)


def _placed_first(x: Value, width: int, reverse: bool) -> Value:
    """A last axis of `width` that holds `x` where the scan starts, and zeros elsewhere."""
    if width == 1:
        return x
    zeros = x.graph.const(0, (*x.shape[:-1], width - 1))
    return x.graph.join([zeros, x] if reverse else [x, zeros], len(x.shape) - 1)


@rule("anyorder.linear_scan")
def linear_scan(a: Symbol, b: Symbol, init: Symbol | None, dim: int, reverse: bool) -> Symbol:
    """`init` has the scanned axis, with size one."""

    def formula(a: Value, b: Value, init: Value | None = None) -> Value:
        if init is not None:
            b = b + _placed_first(_first(a, reverse) * _first(init, reverse), b.shape[-1], reverse)
        return a.recur(b, reverse)

    given = [a, b] if init is None else [a, b, init]
    whole = [pointwise(lambda first, *_: first, x, *given) for x in given]
    return along_axis(formula, dim, *whole)


@rule("anyorder.cumprod")
def running_product(x: Symbol, dim: int, exclusive: bool = False, reverse: bool = False) -> Symbol:
    def formula(x: Value) -> Value:
        factors = x.shift(1, reverse) if exclusive else x
        return factors.recur(_placed_first(_first(factors, reverse), x.shape[-1], reverse), reverse)

    require_floats(x)
    return along_axis(formula, dim, x)


@rule("cumprod")
def cumprod(x: Symbol, dim: int, *, dtype: torch.dtype | None = None) -> Symbol:
    return running_product(cast(x, dtype), dim)


@rule("cumsum")
def cumsum(x: Symbol, dim: int, *, dtype: torch.dtype | None = None) -> Symbol:
    if x.dtype is not torch.bool:
        require_floats(cast(x, dtype))
    x = cast(x, dtype or (torch.int64 if x.dtype is torch.bool else None))
    return along_axis(lambda x: x.graph.const(1, x.shape).recur(x), dim, x)


@rule("prod")
def prod(
    x: Symbol, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Symbol:
    if dim is None:
        return prod(flatten(x), 0, dtype=dtype)
    x = cast(x, dtype)
    require_floats(x)
    if x.shape[dim] <= _FEW_FACTORS:
        product = reduce(mul, split(x, 1, dim))
    else:
        product = narrow(running_product(x, dim), dim, -1, 1)
    return product if keepdim else squeeze(product, dim)
