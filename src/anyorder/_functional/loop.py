"""The plain Python loop, with padding and resets: what a scan means, and what an unfusable step gets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
FlatStep = Callable[[Tensors, Tensors], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Masks(NamedTuple):
    """`live` and `reset` are (T, B), or (T,) where there is no batch axis. Non-zero is true."""

    live: Tensor | None = None
    reset: Tensor | None = None
    reset_state: Sequence[Tensor] | None = None


def plain_steps(
    step: FlatStep, state: Sequence[Tensor], inputs: Sequence[Tensor], steps: int, reverse: bool, masks: Masks
) -> tuple[Tensors, Tensors]:
    """Returns the final state and the stacked outputs of at least one step."""
    state = tuple(state)
    slices = [x.unbind() for x in inputs]
    live, reset = [None if mask is None else mask != 0 for mask in (masks.live, masks.reset)]
    fresh = masks.reset_state or [torch.zeros_like(part) for part in (state if reset is not None else ())]
    pending = None if reset is None else torch.zeros_like(reset[0])
    outputs = []
    for t in reversed(range(steps)) if reverse else range(steps):
        entering, x = state, tuple([pieces[t] for pieces in slices])
        if reset is not None and pending is not None:
            # Backwards, the boundary comes after the marked step, so the mark waits for the next live one.
            entering = _select(pending if reverse else reset[t], fresh, state)
            pending = reset[t] if live is None else torch.where(live[t], reset[t], pending)
        if live is None:
            new_state, y = step(entering, x)
            state = tuple(new_state)
        else:
            new_state, y = step(_without_padding(entering, live[t]), _without_padding(x, live[t]))
            state = _select(live[t], new_state, state)
            y = _select(live[t], y, [torch.zeros_like(part) for part in y])
        outputs.append(y)
    ordered = outputs[::-1] if reverse else outputs
    return state, tuple([torch.stack(parts) for parts in zip(*ordered, strict=True)])


def _select(rows: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> Tensors:
    pairs = zip(chosen, others, strict=True)
    return tuple([torch.where(_lined_up(rows, second), first, second) for first, second in pairs])


def _lined_up(rows: Tensor, tensor: Tensor) -> Tensor:
    """A mask of rows, on the tensor's first axis of that size. With no such axis, any marked row counts."""
    if not rows.ndim or len(rows) not in tensor.shape:
        return rows.any()
    return rows.reshape((len(rows),) + (1,) * (tensor.ndim - 1 - tuple(tensor.shape).index(len(rows))))


def _without_padding(tensors: Tensors, live: Tensor) -> Tensors:
    """Dead rows take a live row's values, cut from the graph.

    The step still runs on them, and a zero gradient times a NaN or an infinity there would reach the weights.
    Zeros would not do: think of x / ‖x‖.
    """
    if not live.ndim or not len(live):
        return _select(live, tensors, [torch.ones_like(tensor) for tensor in tensors])
    donor = live.to(torch.uint8).argmax(0, keepdim=True)
    spare = [tensor.detach().index_select(0, donor) for tensor in tensors]
    return _select(live, tensors, _select(live.any(), spare, [torch.ones_like(tensor) for tensor in tensors]))
