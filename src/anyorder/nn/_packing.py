"""Pads a PackedSequence and packs it again.

Each way is one `index_select`, whose derivatives of every order are linear in the number of steps. PyTorch's
own functions copy step by step, which makes their second derivative quadratic.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from anyorder._lowering.devices import on_device


class Packing(NamedTuple):
    """Where each step of each row lies in packed data. Rows are in the caller's order, not sorted."""

    packed: PackedSequence
    live: Tensor  # (T, B)
    source: Tensor  # (T, B): the row of packed data for each padded position; 0 at padding

    def pad(self, data: Tensor) -> Tensor:
        """Padding holds a copy of the first step, which nothing may read."""
        return data.index_select(0, self.source.flatten()).view(*self.source.shape, *data.shape[1:])

    def pack(self, padded: Tensor) -> PackedSequence:
        count = self.packed.data.shape[0]
        slots = torch.where(self.live, self.source, count).flatten()  # All padding lands in one spare slot.
        positions = torch.arange(slots.shape[0], device=slots.device)
        order = slots.new_empty(count + 1).scatter(0, slots, positions)[:count]
        return PackedSequence(padded.flatten(0, 1).index_select(0, order), *self.packed[1:])


def packing_of(packed: PackedSequence) -> Packing:
    device = packed.data.device
    ranks = packed.unsorted_indices
    if ranks is None:
        ranks = torch.arange(int(packed.batch_sizes[0]), device=device)
    sizes = on_device(packed.batch_sizes, device)[:, None]
    live = ranks < sizes
    return Packing(packed, live, (sizes.cumsum(0) - sizes + ranks) * live)


def outline_of(packed: PackedSequence) -> Tensor:
    """Has the shape, dtype and device of the padded tensor, and takes no memory."""
    ranks = packed.unsorted_indices
    batch = int(packed.batch_sizes[0]) if ranks is None else ranks.shape[0]
    return packed.data[:1].expand(packed.batch_sizes.shape[0], batch, -1)
