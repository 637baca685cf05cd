"""Moves masks, lengths and scalars to the device of a scan."""

import torch
from torch import Tensor


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for a GPU. A clone is never pinned, so it has been read by the time this returns."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        return tensor.clone().to(device, non_blocking=True)
    return tensor.to(device)
