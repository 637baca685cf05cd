"""Constant tensors as `full`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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
