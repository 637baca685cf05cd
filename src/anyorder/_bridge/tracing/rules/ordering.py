"""Sorting, and the largest and smallest along an axis. Ties go to the lower index."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from anyorder._bridge.tracing.rules.arithmetic import maximum, minimum
from anyorder._bridge.tracing.rules.indexing import along_axis, backwards, gather
from anyorder._bridge.tracing.rules.movement import flatten, narrow, squeeze
from anyorder._bridge.tracing.rules.reductions import amax, amin
from anyorder._bridge.tracing.symbols import Symbol
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op


class Ranked(NamedTuple):
    values: Any
    indices: Any


@rule("argsort")
def argsort(x: Symbol, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Symbol:
    def formula(keys: Value) -> Value:
        width = keys.shape[-1]
        # Negating the keys would leave NaN last. Reversing twice puts it first, and keeps ties in order.
        order = width - 1 - backwards(x, backwards(x, keys).argsort()) if descending else keys.argsort()
        return x.builder.as_index(order, width)

    return along_axis(formula, dim, x, dtype=torch.int64)


@rule("sort")
def sort(x: Symbol, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Ranked:
    order = argsort(x, dim, descending)
    return Ranked(gather(x, dim, order), order)


@rule("topk")
def topk(x: Symbol, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    order = narrow(argsort(x, dim, descending=largest), dim, 0, k)
    return Ranked(gather(x, dim, order), order)


def _first_extreme(x: Symbol, dim: int, largest: bool) -> Symbol:
    def formula(keys: Value) -> Value:
        keys, last, width = keys if largest else -keys, [len(keys.shape) - 1], keys.shape[-1]
        is_extreme = keys.apply(Op.EQ, keys.max(last)) + keys.apply(Op.NE, keys)
        first = 0 - is_extreme.where(-x.builder.positions(width), 1 - width).max(last)
        return x.builder.as_index(first.apply(Op.DETACH), width)

    return along_axis(formula, dim, x, dtype=torch.int64)


def _arg_extreme(largest: bool) -> Callable[..., Symbol]:
    def restate(x: Symbol, dim: int | None = None, keepdim: bool = False) -> Symbol:
        if dim is None and not keepdim:
            return restate(flatten(x), 0)
        index = _first_extreme(x, dim, largest)  # type: ignore[arg-type]
        return index if keepdim else squeeze(index, dim)

    return restate


def _extreme(largest: bool) -> Callable[..., Symbol | Ranked]:
    def restate(
        x: Symbol, dim: Symbol | int | None = None, keepdim: bool = False, *, other: Symbol | None = None
    ) -> Symbol | Ranked:
        dim = dim if other is None else other
        if isinstance(dim, Symbol):
            return (maximum if largest else minimum)(x, dim)
        if dim is None:
            return (amax if largest else amin)(x)
        # Unlike amax, this gives the whole gradient to the first of several that tie.
        index = _first_extreme(x, dim, largest)
        return Ranked(*[part if keepdim else squeeze(part, dim) for part in (gather(x, dim, index), index)])

    return restate


for _name, _largest in (("max", True), ("min", False)):
    rule(_name)(_extreme(_largest))
    rule(f"arg{_name}")(_arg_extreme(_largest))
