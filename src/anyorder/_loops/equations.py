"""Programs for steps of our own, which are pure functions of their arguments, and so are recorded once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.program import Looping, Program, assemble
from anyorder._lowering.tape import Kind, Leaf, Spec, Trace
from anyorder._tracing.recording.recorder import Recorder

# The body is that of one row, and no size is taken for the batch's, so any batch of more than one will do.
_SOME_BATCH = 2


def with_rows(shape: Sequence[int], dtype: torch.dtype, kind: Kind) -> Leaf:
    return Leaf(Spec((_SOME_BATCH, *map(int, shape)), dtype), kind, 0)


def shared(shape: Sequence[int], dtype: torch.dtype) -> Leaf:
    return Leaf(Spec(tuple(map(int, shape)), dtype), Kind.CONSTANT)


def program_of(
    step: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]], leaves: Sequence[Leaf], looping: Looping
) -> Program:
    """`step` takes a tensor for each leaf, whose slots are in that order, and returns carries and outputs."""
    recorder = Recorder(torch.device("cpu"), static_numbers=True)
    with _torch.undisturbed(), torch.set_grad_enabled(True), recorder:
        results: Any = step(*map(recorder.argument, leaves))
    slots = [tuple(map(recorder.slot_of, tensors)) for tensors in results]
    recorder.is_open = False
    if recorder.given:
        raise TypeError(
            "a built-in step must take every tensor as an argument, since it is recorded only once"
        )
    program = assemble(
        Trace(tuple(recorder.tape), _SOME_BATCH, slots[0], slots[1]), looping._replace(static_numbers=True)
    )
    if program.is_one_row:
        raise TypeError("a built-in step must keep its rows apart, since it serves every batch")
    return program
