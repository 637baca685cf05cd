"""Running sums and products. None divides, so they are exact at zero at every order."""

from functools import reduce

import torch
from torch import Tensor

from anyorder._lowering.operators import recur
from anyorder._lowering.table import decomposition

# Up to this many factors are multiplied as whole slices, which keeps the other axes in vectors.
_FEW_FACTORS = 8


def _accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


def _first(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return x.narrow(dim, -1 if reverse else 0, 1)


def _starting_with(first: Tensor, rest: Tensor, dim: int, reverse: bool, shift: bool = False) -> Tensor:
    """`rest`, with its first element replaced, or else moved on by one to make room."""
    others = rest.narrow(dim, int(reverse == shift), rest.shape[dim] - 1)
    return torch.cat([others, first] if reverse else [first, others], dim)


def linear_scan(a: Tensor, b: Tensor, init: Tensor | None, dim: int, reverse: bool) -> Tensor:
    """`init` has the scanned axis, with size one."""
    a, b, *start = torch.broadcast_tensors(a, b, *([] if init is None else [init]))
    if start:
        first = _first(a, dim, reverse) * _first(start[0], dim, reverse) + _first(b, dim, reverse)
        b = _starting_with(first, b, dim, reverse)
    return recur(a, b, dim, reverse)


def running_product(x: Tensor, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if not x.ndim:
        return x.clone()
    if exclusive:
        x = _starting_with(torch.ones_like(_first(x, dim, reverse)), x, dim, reverse, shift=True)
    return recur(x, _starting_with(_first(x, dim, reverse), torch.zeros_like(x), dim, reverse), dim, reverse)


@decomposition("cumprod.default")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return running_product(_accumulated(x, dtype), dim)


@decomposition("cumsum.default")
def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = _accumulated(x, dtype)
    return recur(torch.ones_like(x), x, dim, False) if x.ndim else x.clone()


@decomposition("prod.default", "prod.dim_int")
def prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if dim is None or not x.ndim:
        return prod(x.flatten(), 0, dtype=dtype)
    x = _accumulated(x, dtype)
    if x.shape[dim] <= _FEW_FACTORS:
        product: Tensor = reduce(torch.mul, x.split(1, dim)).clone()
    else:
        product = running_product(x, dim).narrow(dim, -1, 1)
    return product if keepdim else product.squeeze(dim)
