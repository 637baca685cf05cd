"""Rows of like length form a bucket, which is run alone and only as far as its longest row.

Rows never meet, so the buckets' results are the batch's. Each is an ordinary launch between ordinary copies,
which is why this serves every backend, order and transform.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anyorder import _torch

Integers = NDArray[np.int64]

# Rough nanoseconds on one core. Only their ratios matter.
_MULTIPLY_ADD, _ELEMENTWISE, _COPY, _LAUNCH = 0.025, 0.1, 0.5, 200_000.0
# Fetching the weights takes as long as this many rows. An accelerator has the lanes for many more.
_IDLE_ROWS, _IDLE_ROWS_OF_ACCELERATOR = 3, 256


class Costs(NamedTuple):
    """They hold nothing that differs when `checkpoint` repeats a call, which must draw the same masks."""

    row: float  # Of one row at one step.
    step: float  # Of a step, whatever its rows.
    launch: float
    copy: float  # Of moving one row's step into its bucket and back.

    @classmethod
    def of(
        cls, *, multiply_adds: int, computed: int, moved: int, weights: int, launches: int, is_cpu: bool
    ) -> "Costs":
        """The first three count numbers, for one row at one step."""
        row = multiply_adds * _MULTIPLY_ADD + computed * _ELEMENTWISE
        idle_rows = _IDLE_ROWS if is_cpu else _IDLE_ROWS_OF_ACCELERATOR
        return cls(row, idle_rows * row, launches * _LAUNCH + weights * _COPY, moved * _COPY)

    def may_repay(self, padding: int) -> bool:
        return padding * self.row > self.launch


class Bucket(NamedTuple):
    start: int  # Among the rows in order of length.
    stop: int
    steps: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def choose_buckets(lengths: Integers, steps: int, costs: Costs) -> list[Bucket] | None:
    """`lengths` descend. None if the batch is best run whole."""
    lengths, cell = np.maximum(lengths, 1), costs.row + costs.copy

    def split(start: int, stop: int) -> list[Bucket]:
        longest, shorter = int(lengths[start]), lengths[start:stop]
        gains = (longest - shorter) * np.arange(stop - start, 0, -1) * cell - shorter * costs.step
        best = int(gains.argmax())
        if gains[best] <= costs.launch:
            return [Bucket(start, stop, longest)]
        return split(start, start + best) + split(start + best, stop)

    buckets = split(0, len(lengths))
    cost = sum(costs.launch + own.steps * (own.rows * cell + costs.step) for own in buckets)
    return buckets if cost < steps * (len(lengths) * costs.row + costs.step) else None


class Buckets:
    """Moves tensors into buckets and back. A cell is one step of one row, and they are counted by bucket."""

    def __init__(self, buckets: list[Bucket], order: Tensor, ranks: Tensor) -> None:
        """`order` lists the rows from the longest down, and `ranks` is its inverse."""
        self.buckets, self._order, self._ranks = buckets, order, ranks
        self.cell_times = np.concatenate([np.arange(own.steps).repeat(own.rows) for own in buckets])
        self.cell_ranks = np.concatenate([np.tile(np.arange(*own[:2]), own.steps) for own in buckets])

    def split_rows(self, x: Tensor) -> Sequence[Tensor]:
        """Of a (B, ...) tensor."""
        return x.index_select(0, self._order).split_with_sizes([own.rows for own in self.buckets])

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(tuple(parts)).index_select(0, self._ranks)

    def split_cells(self, cells: Tensor) -> list[Tensor]:
        """From (cells, ...) to a (steps, rows, ...) tensor for each bucket."""
        parts = cells.split_with_sizes([own.steps * own.rows for own in self.buckets])
        return [x.view(own.steps, own.rows, *x.shape[1:]) for x, own in zip(parts, self.buckets, strict=True)]

    def join_cells(self, parts: Sequence[Tensor]) -> Tensor:
        cells = [part.flatten(0, 1) for part in parts]
        return cells[0] if len(cells) == 1 else torch.cat(cells)

    def split_padded(self, x: Tensor) -> list[Tensor]:
        """Of a (T, B, ...) tensor. Its padding is never copied, whatever its strides."""
        (steps, batch), (times, rows) = x.shape[:2], self._places()
        if x.stride(0) == batch * x.stride(1):
            return self.split_cells(x.flatten(0, 1).index_select(0, times * batch + rows))
        if x.stride(1) == steps * x.stride(0):
            return self.split_cells(x.transpose(0, 1).flatten(0, 1).index_select(0, rows * steps + times))
        return self.split_cells(x[times, rows])

    def join_padded(self, parts: Sequence[Tensor], steps: int) -> Tensor:
        cells = self.join_cells(parts)
        return cells.new_zeros((steps, len(self._order), *cells.shape[1:])).index_put_(self._places(), cells)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._order.device, non_blocking=True)

    def _places(self) -> tuple[Tensor, Tensor]:
        return self.tensor(self.cell_times), self._order.index_select(0, self.tensor(self.cell_ranks))


def buckets_of_mask(live: Tensor, costs: Costs) -> Buckets | None:
    """For a (T, B) mask of any pattern, where each row ends at its last live step."""
    mask = on_host(live) if costs.may_repay(live.numel()) else None
    if mask is None or not costs.may_repay(mask.size - int(np.count_nonzero(mask))):
        return None
    lengths = (len(mask) - mask[::-1].argmax(0)) * mask.any(0)
    order = np.argsort(-lengths, kind="stable")
    buckets = choose_buckets(lengths[order], len(mask), costs)
    return None if buckets is None else Buckets(buckets, *map(torch.from_numpy, (order, order.argsort())))


def on_host(tensor: Tensor) -> NDArray[Any] | None:
    """Its values. None if that would wait for a device, or if `vmap` gives each sample its own."""
    if not _torch.transforms_active():
        return tensor.numpy() if tensor.is_cpu and type(tensor) is Tensor else None
    inner = torch.func.debug_unwrap(tensor)
    if not inner.is_cpu or type(inner) is not Tensor or inner.shape != tensor.shape:
        return None
    with _torch.undisturbed():
        return inner.numpy()


def can_be_split(tensors: Sequence[Tensor | None]) -> bool:
    """A tracer must record what is right for any lengths, and a subclass may lack the ops that copy."""
    if torch.compiler.is_compiling() or _torch.is_recording() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return all(
        x is None or (type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided) for x in tensors
    )
