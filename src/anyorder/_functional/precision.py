"""What autocast does to a scan. It decides the dtypes of results, and of a GPU's large products."""

import torch
from torch import Tensor

from anyorder._torch import is_any_autocast_enabled


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on this tensor's device, if autocast is on there."""
    if not is_any_autocast_enabled():
        return None
    kind = tensor.device.type
    # Older releases of Dynamo cannot trace the general question.
    has_autocast = kind in ("cpu", "cuda") or torch.amp.autocast_mode.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if has_autocast and torch.is_autocast_enabled(kind) else None
