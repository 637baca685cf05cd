"""How each of PyTorch's dtypes is held in a body."""

import torch

from anyorder._ir.graph import Value
from anyorder._ir.ops import DType
from anyorder._lowering.refusal import Unfusable

_HELD_AS = {
    torch.bool: DType.BOOL,
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), DType.INT64),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), DType.FLOAT32),
    torch.float64: DType.FLOAT64,
}
HALF_NAMES: dict[torch.dtype | None, str] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


def is_held(dtype: torch.dtype) -> bool:
    return dtype in _HELD_AS


def held_as(dtype: torch.dtype) -> DType:
    if dtype not in _HELD_AS:
        raise Unfusable(f"uses a tensor of {dtype}", "convert it to a common dtype before the loop")
    return _HELD_AS[dtype]


def converted(value: Value, dtype: DType) -> Value:
    return value.differs(0) if dtype is DType.BOOL and value.dtype is not dtype else value.cast(dtype)


def stored_as(value: Value, dtype: torch.dtype) -> Value:
    """Narrow integers wrap round, as PyTorch's do. Half precision is never rounded within a body."""
    may_overflow = value.dtype is not DType.BOOL
    value = converted(value, held_as(dtype))
    if value.dtype is not DType.INT64 or dtype is torch.int64 or not may_overflow:
        return value
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return ((value - least) & (most - least)) + least
