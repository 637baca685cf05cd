"""cuDNN reads all the weights of a call from one block of memory. PyTorch warns if they lie elsewhere."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._functional.native import copy_each, flatten_for_cudnn, runs_cudnn_rnn, undisturbed
from anyorder.nn._native.stack import Stack


class Block(NamedTuple):
    """In elements."""

    size: int
    offsets: tuple[int, ...]

    def holds(self, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
        storage = weights[0].untyped_storage()
        return storage.nbytes() == self.size * dtype.itemsize and all(
            w.dtype is dtype
            and w.is_contiguous()
            and w.data_ptr() == storage.data_ptr() + offset * dtype.itemsize
            for w, offset in zip(weights, self.offsets, strict=True)
        )

    def filled_with(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        # It has room for biases, even if there are none.
        memory = weights[0].new_zeros(self.size, dtype=dtype)
        pairs = zip(weights, self.offsets, strict=True)
        places = [memory[offset : offset + w.numel()].view(w.shape) for w, offset in pairs]
        copy_each(places, list(weights))
        return [place.detach() for place in places]


def as_the_op_wants(stack: Stack, weights: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Takes detached weights, and leaves them where they are."""
    block = block_for(stack, dtype, weights[0].device)
    if block is None:
        return [w.to(dtype).contiguous() for w in weights]
    return weights if block.holds(weights, dtype) else block.filled_with(weights, dtype)


def block_for(stack: Stack, dtype: torch.dtype, device: torch.device) -> Block | None:
    return _block(stack, dtype, device) if runs_cudnn_rnn(device, dtype) else None


@lru_cache(maxsize=256)
def _block(stack: Stack, dtype: torch.dtype, device: torch.device) -> Block:
    """The layout is cuDNN's to choose, so it is read from weights that PyTorch has moved there."""
    with undisturbed():
        weights = [torch.empty(shape, dtype=dtype, device=device) for shape in stack.weight_shapes()]
        sizes = (stack.input_size, stack.hidden_size, stack.proj_size, stack.layers)
        memory = flatten_for_cudnn(weights, stack.mode, *sizes, stack.bidirectional)
    return Block(memory.numel(), tuple([int(w.storage_offset()) for w in weights]))
