"""Turns the `lengths=` argument of `scan` and of the layers into a mask of the steps that are not padding."""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._functional.options import from_numpy
from anyorder._lowering.devices import on_device
from anyorder._torch import is_recording

Lengths = Tensor | Sequence[int] | int


def live_steps(lengths: Lengths, steps: int, batch: int | None, device: torch.device) -> Tensor:
    """A (steps, batch) mask, true before each row's end. Unbatched input, `batch=None`, has one column."""
    try:
        lengths = lengths_as_tensor(lengths)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"lengths: expected a tensor or a sequence of integers, got {reprlib.repr(lengths)}"
        ) from None
    if lengths.numel() != 1 if batch is None else lengths.shape != (batch,):
        expected = "one number for unbatched input" if batch is None else f"one length per row, ({batch},)"
        raise ValueError(f"lengths: expected {expected}, got shape {tuple(lengths.shape)}")
    if lengths.numel() and (
        lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool
    ):
        raise TypeError(f"lengths: expected integers, got {lengths.dtype}")
    # Reading values would stall an accelerator and break a compiled graph. There the mask clamps them.
    if lengths.is_cpu and not torch.compiler.is_compiling() and not is_recording():
        values = torch.func.debug_unwrap(lengths).flatten().tolist()  # Under vmap, those of every sample.
        if values and not 0 <= min(values) <= max(values) <= steps:
            raise ValueError(
                f"lengths: expected values from 0 to the number of steps, {steps}, "
                f"got values from {min(values)} to {max(values)}"
            )
    return torch.arange(steps, device=device)[:, None] < on_device(lengths, device).flatten().long()


def lengths_as_tensor(lengths: Any) -> Tensor:
    """Arrays go by way of Python's integers, since PyTorch refuses some of their dtypes and strides."""
    if not isinstance(lengths, Tensor) and not torch.compiler.is_dynamo_compiling():
        if hasattr(lengths, "tolist"):
            lengths = lengths.tolist()
        if isinstance(lengths, (list, tuple)):
            lengths = [from_numpy(length) for length in lengths]
    # A default device would move them to where they cannot be read.
    return lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
