"""A launch has no views, so what a loop changes in place must share memory with nothing else that it uses."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._loops.recording import LoopRecorder
from anyorder._loops.verdicts import WITHOUT_CHANGE, NotOverTime, reads_what_it_writes
from anyorder._lowering.operators import CUSTOM
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Entry, Leaf
from anyorder._lowering.terms import Terms
from anyorder._torch import is_borrowed


def check_memory(recorder: LoopRecorder) -> None:
    """Two writes may share a tensor if they are to the same step."""
    filled = {(id(write.tensor), write.axis, write.positions): write.tensor for write in recorder.writes}
    tensors = [*filled.values(), *[tensor for tensor, _, _ in (*recorder.in_place, *recorder.used_up)]]
    if recorder.reads_arrays and any(is_borrowed(torch.func.debug_unwrap(tensor)) for tensor in tensors):
        raise reads_what_it_writes()
    if tensors:
        written, read = list(map(_extent, tensors)), set(map(_extent, recorder.tensors_read()))
        for at, (start, stop) in enumerate(written):
            if any(start < end and begin < stop for begin, end in (*read, *written[:at])):
                raise reads_what_it_writes()


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its storage. One that has no memory is known by its own."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 0, 0
    storage = tensor.untyped_storage()
    if storage.device.type == "meta":
        return id(storage), id(storage) + 1
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def check_views(recorder: LoopRecorder, kept: Sequence[int]) -> list[bool]:
    """`kept` are the slots that outlive the step. Returns which of the tensors in place it does change."""
    if not recorder.in_place and not recorder.picks:
        return []
    roots = _roots(tuple(recorder.tape))
    changed = [roots[own.slot] for _, _, own in recorder.in_place]
    if any(roots[slot] in changed for slot in kept):
        raise Unfusable("keeps a view of a tensor that it changes in place", "keep a clone")
    if any(roots[slot][1] for pair in recorder.picks for slot in pair):
        raise Unfusable("selects by the index from a tensor that it changes in place", "select from a clone")
    return [is_written for _, is_written in changed]


def check_are_used_up(recorder: LoopRecorder, carried: dict[int, int], outputs: Sequence[int]) -> None:
    """What the next step changes in place must be new, and kept nowhere else. `carried` is by the carry."""
    roots = [root for root, _ in _roots(tuple(recorder.tape))]
    arguments = [each.proxy.slot for each in (*recorder.carries, *recorder.inputs)]
    picked = [slot for pair in recorder.picks for slot in pair]
    kept = [roots[slot] for slot in (*carried.values(), *outputs, *arguments, *recorder.given, *picked)]
    if any(kept.count(roots[carried[carry.slot]]) > 1 for _, carry, _ in recorder.used_up):
        raise Unfusable("changes in place a state that the step before also kept elsewhere", WITHOUT_CHANGE)


def check_are_apart(recorder: LoopRecorder, outputs: Sequence[int], finals: Sequence[int]) -> None:
    """What is kept would show a later change in place to another output, or to what the step was given."""
    roots = _roots(tuple(recorder.tape))
    outside = {roots[slot] for slot in (*recorder.given, *[each.proxy.slot for each in recorder.inputs])}
    own = {roots[slot] for slot in outputs} - outside - {roots[each.proxy.slot] for each in recorder.carries}
    if len(own) < len(outputs) or any(roots[slot] in outside for slot in finals):
        reason = "keeps one tensor in two places, and one may be changed after the loop"
        raise Unfusable(reason, "keep a clone")


def check_is_worth_it(recorder: LoopRecorder, kept: Sequence[int]) -> None:
    """For a step with no state. If all that it gives are views, copies would be slower, and not the same."""
    roots = _roots(tuple(recorder.tape))
    outside = {roots[slot] for slot in (*recorder.given, *[each.proxy.slot for each in recorder.inputs])}
    if all(roots[slot] in outside for slot in kept):
        raise NotOverTime("computes no tensor")


@functools.lru_cache(maxsize=256)
def _roots(tape: tuple[Leaf | Entry, ...]) -> list[tuple[int, bool]]:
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
