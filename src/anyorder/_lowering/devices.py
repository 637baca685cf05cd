"""Moves masks, lengths and scalars to the device of a scan, in ways that a CUDA graph can repeat."""

import torch
from torch import Tensor

from anyorder import _torch

_read_by_graphs: dict[int, object] = {}


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for a GPU. A clone is never pinned, so it has been read by the time this returns."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and not (tensor.ndim or tensor.is_complex() or _torch.transforms_active()):
        return torch.ones((), dtype=tensor.dtype, device=device) * tensor  # It is a kernel's argument.
    if tensor.is_cpu and device.type == "cuda":
        return tensor.clone().to(device, non_blocking=True)
    return tensor.to(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work for the device is going into the caller's CUDA graph, and is not yet done."""
    return device.type == "cuda" and not _torch.is_recording() and torch.cuda.is_current_stream_capturing()


def keep_for_graphs(constants: object, device: torch.device) -> None:
    """A graph holds only the addresses of what it reads, and may outlive any cache of ours."""
    if is_capturing(device):
        _read_by_graphs[id(constants)] = constants
