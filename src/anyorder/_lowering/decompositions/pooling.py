"""Pooling, one axis at a time from the last. Of several maxima, PyTorch too keeps the first in that order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.decompositions.windows import Sweep, cut, shape_given_by, sweeps
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.table import decomposition

aten = torch.ops.aten
Maxima = tuple[Tensor, Tensor]  # Values, and their positions in the flattened image.


def _inside(sweep: Sweep, width: int) -> list[range]:
    """Each window without its padding."""
    windows = [[at for at in sweep.window(number) if 0 <= at < width] for number in range(sweep.windows)]
    if not all(windows):
        raise Unfusable("pools over a window that holds nothing but padding", "use less padding")
    return [range(window[0], window[-1] + 1, sweep.dilation) for window in windows]


def _adapted(width: int, count: int) -> list[range]:
    return [range(at * width // count, -(-(at + 1) * width // count)) for at in range(count)]


def _along(numbers: Sequence[float], x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor(numbers, dtype=dtype).view(-1, *[1] * (x.ndim - 1 - dim))


def _with_positions(x: Tensor, rank: int) -> Maxima:
    image = x.shape[-rank:]
    return x, torch.zeros_like(x, dtype=torch.int64) + torch.arange(math.prod(image)).view(image)


def _max_by_window(x: Tensor, positions: Tensor, dim: int, windows: Sequence[range]) -> Maxima:
    found = [cut(x, dim, window).max(dim, keepdim=True) for window in windows]
    places = [
        cut(positions, dim, window).gather(dim, at) for window, (_, at) in zip(windows, found, strict=True)
    ]
    return torch.cat([value for value, _ in found], dim), torch.cat(places, dim)


def _max_by_tap(x: Tensor, positions: Tensor, sweep: Sweep) -> Maxima:
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    (best, place), *others = zip(sweep.taps(x, lowest), sweep.taps(positions), strict=True)
    for previous, (value, at) in enumerate(others):
        wins = (value > best) | (value != value)
        was_padding = [sweep.window(number)[previous] < 0 for number in range(sweep.windows)]
        if any(was_padding):  # Padding must lose even to -inf.
            wins = wins | _along(was_padding, x, sweep.dim, torch.bool)
        best, place = value.where(wins, best), at.where(wins, place)
    return best, place


def _sum_by_window(x: Tensor, dim: int, windows: Sequence[range]) -> Tensor:
    return torch.cat([cut(x, dim, window).sum(dim, keepdim=True) for window in windows], dim)


def _divided(x: Tensor, dim: int, counts: Sequence[int]) -> Tensor:
    return x / (counts[0] if len(set(counts)) == 1 else _along(counts, x, dim, x.dtype))


def _max_pool(op: Any, rank: int) -> Any:
    def pool(
        x: Tensor,
        size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> Maxima:
        counts = shape_given_by(op, x, size, stride, padding, dilation, ceil_mode)[-rank:]
        found = _with_positions(x, rank)
        for sweep in sweeps(x.ndim - rank, counts, size, stride or size, padding, dilation):
            windows, is_wide = _inside(sweep, x.shape[sweep.dim]), sweep.size > 2 * sweep.windows
            found = _max_by_window(*found, sweep.dim, windows) if is_wide else _max_by_tap(*found, sweep)
        return found

    return pool


def _average_pool(op: Any, rank: int) -> Any:
    def pool(
        x: Tensor,
        size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> Any:
        counts = shape_given_by(op, x, size, stride, padding, ceil_mode, counts_padding, divisor)[-rank:]
        if not x.is_floating_point():
            raise Unfusable("averages integers", "convert them to floats")
        for sweep in sweeps(x.ndim - rank, counts, size, stride or size, padding):
            windows, end = _inside(sweep, x.shape[sweep.dim]), x.shape[sweep.dim] + sweep.padding
            if sweep.size > sweep.windows:
                x = _sum_by_window(x, sweep.dim, windows)
            else:
                first, *others = sweep.taps(x)
                x = sum(others, first)
            if counts_padding:
                windows = [
                    range(each.start, min(each.stop, end)) for each in map(sweep.window, range(sweep.windows))
                ]
            x = x if divisor else _divided(x, sweep.dim, list(map(len, windows)))
        return x / divisor if divisor else x

    return pool


def _adaptive_max_pool(op: Any, rank: int) -> Any:
    def pool(x: Tensor, size: Sequence[int]) -> Maxima:
        shape, found = shape_given_by(op, x, size), _with_positions(x, rank)
        for dim in range(x.ndim)[::-1][:rank]:
            found = _max_by_window(*found, dim, _adapted(x.shape[dim], shape[dim]))
        return found

    return pool


def _adaptive_average_pool(op: Any, rank: int) -> Any:
    def pool(x: Tensor, size: Sequence[int]) -> Tensor:
        shape = shape_given_by(op, x, size)
        for dim in range(x.ndim)[::-1][:rank]:
            windows = _adapted(x.shape[dim], shape[dim])
            x = _divided(_sum_by_window(x, dim, windows), dim, list(map(len, windows)))
        return x

    return pool


def _register(name: str, make: Any) -> None:
    """PyTorch states the forms of one axis in those of two."""
    for rank in (2, 3):
        op = getattr(aten, name.format(rank)).default
        decomposition(op.__name__)(make(op, rank))


_register("max_pool{}d_with_indices", _max_pool)
_register("avg_pool{}d", _average_pool)
_register("adaptive_max_pool{}d", _adaptive_max_pool)
_register("adaptive_avg_pool{}d", _adaptive_average_pool)
# Without gradients, these would take a short cut to a kernel of their own.
decomposition("max_pool1d.default")(lambda *args: aten.max_pool1d_with_indices(*args)[0])
decomposition("max_pool2d.default")(lambda *args: aten.max_pool2d_with_indices(*args)[0])
