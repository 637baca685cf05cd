"""A launch has no views, so what a loop changes in place must share memory with nothing else that it uses."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from anyorder._lowering.operators import CUSTOM
from anyorder._lowering.tape import Entry, Leaf
from anyorder._lowering.terms import Terms


def overlap(written: Sequence[Tensor], read: Sequence[Tensor]) -> bool:
    """Whether one that is written may share memory with any other."""
    extents = list(map(_extent, written))
    others = set(map(_extent, read))
    return any(
        space == other and start < end and begin < stop
        for at, (space, start, stop) in enumerate(extents)
        for other, begin, end in (*others, *extents[:at])
    )


def _extent(tensor: Tensor) -> tuple[Hashable, int, int]:
    """A space of addresses, and those in it from the tensor's first element to its last."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None, 0, 0
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    if tensor.is_cpu or tensor.is_cuda:  # Here two storages may cover the same memory, as by `from_dlpack`.
        space, start = None, tensor.data_ptr()
    else:  # On MPS `data_ptr` is a buffer's handle plus an offset, and on `meta` only the offset.
        storage = tensor.untyped_storage()
        space, start = storage.data_ptr() or id(storage), int(tensor.storage_offset()) * tensor.itemsize
    return space, start, start + (last + 1) * tensor.itemsize


@functools.lru_cache(maxsize=256)
def memories(tape: tuple[Leaf | Entry, ...]) -> list[tuple[int, bool]]:
    """For each slot: a number that those share which may share memory, and whether that is written."""
    terms, count = Terms(), 0
    twins: list[tuple[int, int]] = []  # An autograd.Function's result, and what its forward returned.
    for entry in tape:
        terms.replay(entry)
        made = range(count, count := count + (1 if isinstance(entry, Leaf) else len(entry.call.returned)))
        if isinstance(entry, Entry) and any(each.op is CUSTOM for each in entry.call.instructions):
            twins += zip(made, entry.slots, strict=False)
    roots = terms.memories()
    for result, returned in twins:
        old, new = roots[result], (roots[returned][0], roots[result][1] or roots[returned][1])
        roots = [new if root[0] in (old[0], new[0]) else root for root in roots]
    return roots
