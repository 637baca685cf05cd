"""Copies, casts, constant tensors and random draws."""

from collections.abc import Callable
from typing import Any

import torch

from anyorder._bridge.tracing.rules.arithmetic import elementwise_rule, truncate
from anyorder._bridge.tracing.rules.broadcasting import pointwise, real_pointwise, require_floats
from anyorder._bridge.tracing.rules.movement import expand_as, sizes_of
from anyorder._bridge.tracing.symbols import Operand, Port, Symbol, Unfusable, without
from anyorder._bridge.tracing.table import rule
from anyorder._ir.ops import Op, Shape
from anyorder._ir.scan import Role


@rule("contiguous", "positive", view=True)
def unchanged(x: Symbol, memory_format: torch.memory_format | None = None) -> Symbol:
    return x


rule("clone")(unchanged)


@rule("detach", view=True)
def detach(x: Symbol) -> Symbol:
    return x.holding(x.value.apply(Op.DETACH))


def cast(x: Symbol, dtype: torch.dtype | None) -> Symbol:
    """A body computes in one dtype, so a cast changes values only where it must round them."""
    if dtype is None or dtype is x.dtype:
        return x
    if dtype is torch.bool:
        return x.holding(x.value.apply(Op.NE, 0), dtype)
    if dtype.is_floating_point:
        # Returning to the state's precision, or autocast's, is bookkeeping. Going below is quantisation.
        precisions = [torch.finfo(d).eps for d in (x.dtype, x.builder.context.dtype) if d.is_floating_point]
        is_bookkeeping = dtype is x.builder.context.autocast or torch.finfo(dtype).eps <= max(
            precisions, default=0
        )
        if not x.dtype.is_floating_point or is_bookkeeping:
            return x.holding(x.value, dtype)
    elif dtype is torch.int64 or (x.dtype is torch.bool and not dtype.is_complex):
        return x.holding(truncate(x.value) if x.dtype.is_floating_point else x.value, dtype)
    raise Unfusable(f"rounds {x.dtype} to {dtype}")


@rule("Tensor.to", "Tensor.type", "type_as", view=True)
def to(x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
    for target in (*args, *kwargs.values()):
        if isinstance(target, str):
            raise Unfusable("names another device, or a type by a string")
        if isinstance(target, (Symbol, torch.dtype)):
            return cast(x, target.dtype if isinstance(target, Symbol) else target)
    if not args and not kwargs:
        raise Unfusable("asks for the name of a tensor's type")
    return x


def _caster(dtype: torch.dtype) -> Callable[[Symbol], Symbol]:
    return lambda x: cast(x, dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "int", "long"):
    rule(f"Tensor.{_name}", view=True)(_caster(getattr(torch, _name)))


@elementwise_rule("full_like")
def full_like(
    x: Symbol,
    fill_value: Operand,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Symbol:
    if isinstance(device, str) or requires_grad:
        raise Unfusable("makes a tensor on another device, or one that requires a gradient")
    fill = fill_value.value if isinstance(fill_value, Symbol) else x.builder.graph.const(fill_value)
    dtype = dtype or x.dtype
    if not dtype.is_floating_point and (isinstance(fill_value, Symbol) or fill_value not in (0, 1)):
        fill = fill.apply(Op.NE, 0) if dtype is torch.bool else truncate(fill)
    return x.holding(fill.broadcast(without(x.shape, x.axis)), dtype)


@rule("zeros_like", "empty_like", "Tensor.zero_")
def zeros_like(x: Symbol, **options: Any) -> Symbol:
    return full_like(x, 0, **options)


@rule("ones_like")
def ones_like(x: Symbol, **options: Any) -> Symbol:
    return full_like(x, 1, **options)


@elementwise_rule("Tensor.fill_")
def fill(x: Symbol, value: Operand) -> Symbol:
    return full_like(x, value)


@rule("Tensor.copy_")
def copy(x: Symbol, source: Symbol) -> Symbol:
    return cast(expand_as(source, x), x.dtype)


@rule("new_full")
def new_full(x: Symbol, size: Shape, fill_value: Operand, **options: Any) -> Symbol:
    # Taking an axis for the batch is never wrong: at worst a later op finds that it mixes rows.
    batch = x.builder.context.batch
    has_batch = x.axis is not None and batch in size and (len(size) > 1 or x.rank == 1)
    axis = size.index(batch) if has_batch else None
    if 0 in size:
        raise Unfusable("uses an empty tensor")
    blank = Symbol(x.builder, x.builder.graph.const(0, without(size, axis)), axis, x.dtype)
    return full_like(blank, fill_value, **options)


@rule("new_zeros", "new_empty")
def new_zeros(x: Symbol, *sizes: Any, size: Shape = (), **options: Any) -> Symbol:
    return new_full(x, sizes_of(*sizes) or size, 0, **options)


@rule("new_ones")
def new_ones(x: Symbol, *sizes: Any, size: Shape = (), **options: Any) -> Symbol:
    return new_full(x, sizes_of(*sizes) or size, 1, **options)


def _draw(distribution: str, like: Symbol) -> Symbol:
    """Fresh numbers for each step and row, drawn before the launch."""
    require_floats(like)
    if like.axis is None and like.builder.context.batch > 1:
        raise Unfusable("draws random numbers that all rows share")
    return like.holding(like.builder.new_input(Port(distribution), Role.SEQUENCE, like.value.shape))


@rule("rand_like")
def rand_like(x: Symbol, **options: Any) -> Symbol:
    return _draw("uniform", zeros_like(x, **options))


@rule("randn_like")
def randn_like(x: Symbol, **options: Any) -> Symbol:
    return _draw("normal", zeros_like(x, **options))


@elementwise_rule("Tensor.uniform_")
def uniform(x: Symbol, low: Operand = 0, to: Operand = 1) -> Symbol:
    return real_pointwise(lambda draw, low, high: draw * (high - low) + low, rand_like(x), low, to)


@elementwise_rule("Tensor.normal_")
def normal(x: Symbol, mean: Operand = 0, std: Operand = 1) -> Symbol:
    return real_pointwise(lambda draw, mean, std: draw * std + mean, randn_like(x), mean, std)


@elementwise_rule("bernoulli")
def bernoulli(x: Symbol, p: Operand | None = None) -> Symbol:
    draw = rand_like(x, dtype=x.builder.context.dtype)
    return pointwise(lambda draw, p: draw.apply(Op.LT, p), draw, x if p is None else p, dtype=x.dtype)


@elementwise_rule("Tensor.bernoulli_")
def bernoulli_in_place(x: Symbol, p: Operand = 0.5) -> Symbol:
    return bernoulli(x, p)


@rule("dropout", static=lambda p: not 0 < p < 1, view=True)
def dropout(x: Symbol, p: Operand = 0.5, training: bool = True, train: bool = True) -> Symbol:
    if not isinstance(p, Symbol) and not 0 <= p <= 1:
        raise Unfusable("drops out with a probability outside [0, 1]")
    if not (training and train) or p == 0:
        return x
    return pointwise(lambda x, draw, p: x * draw.apply(Op.LT, p).where(0, 1 / (1 - p)), x, rand_like(x), p)
