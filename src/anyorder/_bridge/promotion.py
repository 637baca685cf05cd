"""PyTorch's type promotion, in a form that leaves no mark on a traced graph."""

import torch

_COMMON_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
_PROMOTED = {(a, b): torch.promote_types(a, b) for a in _COMMON_DTYPES for b in _COMMON_DTYPES}


def common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """`torch.export` records `torch.promote_types`, and `torch.compile` refuses a graph that holds it."""
    return _PROMOTED.get((a, b)) or torch.promote_types(a, b)
