"""What PyTorch's own recurrent ops leave to cuDNN and oneDNN."""

import torch
from torch import Tensor

from anyorder._torch.names import optional

# Without these, the layers are scans on a GPU too.
_can_flatten = optional("torch._use_cudnn_rnn_flatten_weight", lambda: False)
_flatten = optional("torch._cudnn_rnn_flatten_weight", None)

HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()
HAS_ONEDNN_FLOAT16: bool = HAS_ONEDNN and optional("torch.ops.mkldnn._is_mkldnn_fp16_supported", bool)()


def runs_cudnn_rnn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.lstm` and its kin call cuDNN for such tensors. ROCm's devices are named "cuda" too."""
    if device.type != "cuda" or not torch.backends.cudnn.enabled or _flatten is None or not _can_flatten():
        return False
    if dtype is not torch.bfloat16:
        return True
    version = torch.backends.cudnn.version()
    return bool(version >= 91300) and torch.cuda.get_device_capability(device)[0] >= 8


def flatten_for_cudnn(
    weights: list[Tensor], mode: str, inputs: int, hidden: int, projected: int, layers: int, two_ways: bool
) -> Tensor:
    """Moves the weights into one new block, and returns it."""
    from torch.backends.cudnn.rnn import get_cudnn_mode

    each, code = len(weights) // (layers * (1 + two_ways)), get_cudnn_mode(mode)
    with torch.cuda.device_of(weights[0]):
        block: Tensor = _flatten(weights, each, inputs, code, hidden, projected, layers, False, two_ways)
    return block
