"""PyTorch's broadcasting and type promotion, with the batch axis taken out."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from anyorder._bridge.promotion import common_dtype
from anyorder._bridge.tracing.symbols import Builder, Number, Operand, Symbol, Unfusable
from anyorder._ir.graph import Value, broadcast_shapes


def pointwise(formula: Callable[..., Value], *operands: Operand, dtype: torch.dtype | None = None) -> Symbol:
    """Applies a formula of IR values to operands that broadcast."""
    symbols = [operand for operand in operands if isinstance(operand, Symbol)]
    builder = symbols[0].builder
    shape = broadcast_shapes([symbol.shape for symbol in symbols])
    axis = batch_axis(symbols, shape)
    values = [
        row_of(operand, len(shape), axis) if isinstance(operand, Symbol) else builder.graph.const(operand)
        for operand in operands
    ]
    result = formula(*values).broadcast(broadcast_shapes([value.shape for value in values]))
    return Symbol(builder, result, axis, dtype or promoted(operands))


def real_pointwise(formula: Callable[..., Value], *operands: Operand) -> Symbol:
    """`pointwise` for an op that gives floats even for integers."""
    dtype = promoted(operands)
    default = builder_of(operands).context.default_dtype
    return pointwise(formula, *operands, dtype=dtype if dtype.is_floating_point else default)


def batch_axis(symbols: Sequence[Symbol], shape: Sequence[int]) -> int | None:
    """Where the batch is in a result of this shape, whose last axes line up with the symbols'."""
    for symbol in symbols:
        if symbol.axis is not None:
            axis = symbol.axis + len(shape) - symbol.rank
            # A batch of one may have been stretched, and is then an axis like any other.
            return axis if shape[axis] == symbol.builder.context.batch else None
    return None


def sharing_batch(*symbols: Symbol) -> list[Symbol]:
    """Tensors of one rank, each with the batch axis that any of them has."""
    axis = batch_axis(symbols, symbols[0].shape)
    return [Symbol(x.builder, x.per_row(axis), axis, x.dtype) for x in symbols]


def row_of(symbol: Symbol, rank: int, axis: int | None) -> Value:
    """One row's value, when the symbol is broadcast to `rank` axes of which `axis` is the batch."""
    missing = rank - symbol.rank
    return symbol.per_row(None if axis is None or axis < missing else axis - missing)


def builder_of(operands: Sequence[Operand]) -> Builder:
    return next(operand.builder for operand in operands if isinstance(operand, Symbol))


def promoted(operands: Sequence[Operand]) -> torch.dtype:
    """Tensors with axes decide. Scalar tensors, then numbers, count only if of a higher category."""
    default = builder_of(operands).context.default_dtype
    tensors, scalars, numbers = [], [], []
    for operand in operands:
        if not isinstance(operand, Symbol):
            numbers.append({bool: torch.bool, int: torch.int64}.get(type(operand), default))
        elif isinstance(operand, Number):
            numbers.append(operand.dtype)
        elif operand.rank:
            tensors.append(operand.dtype)
        else:
            scalars.append(operand.dtype)
    candidates = [reduce(common_dtype, group) for group in (tensors, scalars, numbers) if group]
    return max(candidates, key=lambda dtype: (dtype.is_floating_point, dtype is not torch.bool))


def require_floats(*symbols: Symbol) -> None:
    """Integers are held as floats, so sums and products of them could round."""
    if not all(symbol.dtype.is_floating_point for symbol in symbols):
        raise Unfusable("does arithmetic on integers")


def require_bools(*operands: Operand) -> None:
    if not all(x.dtype is torch.bool if isinstance(x, Symbol) else isinstance(x, bool) for x in operands):
        raise Unfusable("uses a tensor that is not boolean as a mask")
