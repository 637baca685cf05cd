"""Runs a whole stack of layers in buckets of like length, so that nothing is padded between its layers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyorder._bridge.buckets import Buckets, Costs, buckets_of_mask, can_be_split, choose_buckets, on_host
from anyorder._torch import has_hooks
from anyorder.nn._driver import Input, State, Timeline

States = Sequence[Any]  # For each unit: a (B, ...) tensor, a tuple of them, or None.
# (the input, the initial states, those after a reset) -> (the time-major output, each unit's final state)
Stack = Callable[[Timeline, States, States], tuple[Tensor, list[State]]]

_COMPUTED_FOR_EACH_OUTPUT = 30  # About an LSTM's gates.
_ROW_WISE = (nn.Linear, nn.LayerNorm, nn.RNNCell, nn.GRUCell, nn.LSTMCell)


def buckets_for(
    timeline: Timeline, weights: Iterable[Tensor | None], units: int, width: int
) -> Buckets | None:
    """None if the batch is best run whole. `width` is that of one unit's output."""
    packed, live, x = timeline.packed, timeline.live, timeline.x
    if not timeline.batched or not can_be_split([x]):
        return None
    count = sum(weight.numel() for weight in weights if weight is not None)
    costs = Costs.of(
        multiply_adds=count,
        computed=_COMPUTED_FOR_EACH_OUTPUT * units * width,
        moved=x.shape[2] + width,
        weights=count,
        launches=units,
        is_cpu=x.is_cpu,
    )
    if packed is None:
        return None if live is None else buckets_of_mask(live, costs)
    (steps, batch), sizes = x.shape[:2], on_host(packed.batch_sizes)
    costs = costs._replace(row=costs.row + costs.copy, copy=0)  # Packed data is copied either way.
    if sizes is None or not costs.may_repay(steps * batch - len(packed.data)):
        return None
    buckets = choose_buckets(np.searchsorted(-sizes, -np.arange(batch)), steps, costs)
    ranks = (
        torch.arange(batch, device=x.device) if packed.unsorted_indices is None else packed.unsorted_indices
    )
    return None if buckets is None else Buckets(buckets, ranks.argsort(), ranks)


def buckets_for_cells(timeline: Timeline, cells: Iterable[nn.Module], width: int) -> Buckets | None:
    """Only for code that is known to treat each row alone. A user's may hold a tensor for the whole batch.

    Its scans still run in buckets, where the compiler knows what belongs to which row.
    """
    if not timeline.is_ragged() or not can_be_split([]):
        return None
    cells = list(cells)
    buckets = buckets_for(timeline, [w for cell in cells for w in cell.parameters()], len(cells), width)
    return buckets if buckets and all(_is_known(part) for cell in cells for part in cell.modules()) else None


def _is_known(module: nn.Module) -> bool:
    cls, own = type(module), vars(module)
    is_patched = any(callable(getattr(cls, name, None)) for name in own)
    is_watched = has_hooks(module) or own.get("_opacus") is not None
    return (cls in _ROW_WISE or cls.__module__.startswith("anyorder.nn")) and not (is_patched or is_watched)


def run_stack(
    stack: Stack,
    timeline: Timeline,
    buckets: Buckets | None,
    initial: States,
    after_reset: States,
    is_shared: bool = False,
) -> tuple[Input, list[State]]:
    """The output in the form of the input, and each unit's final state. `is_shared` is `restore`'s."""
    if buckets is None:
        timeline = timeline.padded()
        output, finals = stack(timeline, initial, after_reset)
        return timeline.restore(output, is_shared), finals
    packed, count = timeline.packed, len(buckets.buckets)
    if packed is None:
        assert timeline.live is not None
        xs, lives = buckets.split_padded(timeline.x), buckets.split_padded(timeline.live)
    else:
        sizes = on_host(packed.batch_sizes)
        assert sizes is not None
        is_live = buckets.cell_ranks < sizes[buckets.cell_times]
        # Padding holds a copy of the first step, which nothing may read.
        sources = ((sizes.cumsum() - sizes)[buckets.cell_times] + buckets.cell_ranks) * is_live
        xs = buckets.split_cells(packed.data.index_select(0, buckets.tensor(sources)))
        lives = buckets.split_cells(buckets.tensor(is_live))
    resets = [None] * count if timeline.reset is None else buckets.split_padded(timeline.reset)
    states = _split(buckets, (initial, after_reset))
    results = [
        stack(Timeline(x, live, reset, batched=True, batch_first=False), *own)
        for x, live, reset, own in zip(xs, lives, resets, states, strict=True)
    ]
    outputs, by_bucket = zip(*results, strict=True)
    finals = [tuple(map(buckets.join_rows, zip(*unit, strict=True))) for unit in zip(*by_bucket, strict=True)]
    if packed is None:
        return timeline.restore(buckets.join_padded(outputs, len(timeline.x))), finals
    cells = np.empty(np.count_nonzero(is_live), np.int64)
    cells[sources[is_live]] = np.flatnonzero(is_live)
    return PackedSequence(
        buckets.join_cells(outputs).index_select(0, buckets.tensor(cells)), *packed[1:]
    ), finals


def _split(buckets: Buckets, tree: Any) -> Sequence[Any]:
    if tree is None:
        return [None] * len(buckets.buckets)
    if isinstance(tree, Tensor):
        return buckets.split_rows(tree)
    return list(zip(*[_split(buckets, branch) for branch in tree], strict=True))
