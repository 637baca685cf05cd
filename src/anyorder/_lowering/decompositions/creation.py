"""Constant tensors as `full`, and random ones as functions of uniform and normal noise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition

aten = torch.ops.aten


def _dtype(options: dict[str, Any], default: torch.dtype | None = None) -> torch.dtype:
    return options.get("dtype") or default or torch.get_default_dtype()


def _filled(number: int) -> Callable[..., Tensor]:
    return lambda size, *strides, **options: torch.full(size, number, dtype=_dtype(options))


def _filled_like(number: int) -> Callable[..., Tensor]:
    return lambda x, **options: torch.full_like(x, number, dtype=options.get("dtype"))


def _new_filled(number: int) -> Callable[..., Tensor]:
    return lambda x, size, *strides, **options: new_full(x, size, number, **options)


@decomposition("new_full")
def new_full(x: Tensor, size: Sequence[int], fill_value: float, **options: Any) -> Tensor:
    return torch.full(size, fill_value, dtype=_dtype(options, x.dtype))


decomposition("zeros.default", "empty.memory_format", "empty_strided", "empty_permuted")(_filled(0))
decomposition("ones.default")(_filled(1))
decomposition("zeros_like", "empty_like", "zero")(_filled_like(0))
decomposition("ones_like")(_filled_like(1))
decomposition("new_zeros", "new_empty", "new_empty_strided")(_new_filled(0))
decomposition("new_ones")(_new_filled(1))
decomposition("scalar_tensor")(lambda number, **options: torch.full((), number, dtype=_dtype(options)))
decomposition("arange.default")(lambda end, **options: aten.arange.start_step(0, end, 1, **options))
decomposition("arange.start")(lambda start, end, **options: aten.arange.start_step(start, end, 1, **options))


@decomposition("copy", "fill.Tensor")
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape).clone()


def _noise(draw: Callable[..., Tensor], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The zeros tell where the batch lies."""
    dtype = dtype or (like.dtype if like.is_floating_point() else torch.float32)
    return torch.zeros_like(like, dtype=dtype) + draw(like.shape, dtype=dtype)


def uniform_like(x: Tensor) -> Tensor:
    """In float32 at least."""
    return _noise(torch.rand, x, torch.promote_types(x.dtype, torch.float32))


decomposition("rand_like")(lambda x, **options: _noise(torch.rand, x, _dtype(options, x.dtype)))
decomposition("randn_like")(lambda x, **options: _noise(torch.randn, x, _dtype(options, x.dtype)))


@decomposition("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1, generator: None = None) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


@decomposition("normal_functional")
def normal_like(x: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Tensor:
    if std < 0:
        raise ValueError("std is negative")
    return torch.randn_like(x) * std + mean


@decomposition("bernoulli")
def bernoulli(x: Tensor, p: Tensor | float | None = None, generator: None = None) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        require((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    elif not 0 <= p <= 1:
        raise ValueError("p is not between 0 and 1")
    return (uniform_like(x) < p).to(x.dtype)
