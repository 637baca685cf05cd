"""The one place that checks a tensor before a kernel may take its pointer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._ir.scan import Scan

Operands = Sequence[Tensor | None]

HALF = (torch.float16, torch.bfloat16)

# The operands, their device, and why only PyTorch's own operators can read them, if so.
Vetted = tuple[Operands, torch.device, str | None]
# For each operand with elements: its position, the bytes that it spans, and those of one element.
Spans = list[tuple[int, int, int]]


def vet(scan: Scan, extent: Extent, operands: Operands) -> Vetted:
    """Raises for a tensor that does not fit the scan, and copies one that a kernel cannot read as it is."""
    tensors = [operand for operand in operands if operand is not None]
    device = tensors[0].device
    _check_kinds(scan, extent, operands, device)
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            obstacle = f"a tensor of type {type(tensor).__name__} has no memory that a kernel can read"
            return [_widened(x) for x in operands], device, obstacle
    plain = [operand if operand is None else _in_memory(operand) for operand in operands]
    check_storage(plain, spans_of(plain))
    return [_widened(x) for x in plain], device, None


def stores(stored: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether a tensor of one dtype may be the operand of an input of the other."""
    return stored is dtype or (dtype is torch.float32 and stored in HALF)


def _widened(tensor: Tensor | None) -> Tensor | None:
    """What the groups or the rows share is widened once."""
    if tensor is None or tensor.dtype not in HALF:
        return tensor
    if 0 not in tensor.stride():
        return tensor.float()
    once = tensor[tuple([slice(None if stride else 1) for stride in tensor.stride()])]
    return once.float().expand(tensor.shape)


def _check_kinds(scan: Scan, extent: Extent, operands: Operands, device: torch.device) -> None:
    for position, ((role, features, kind), operand) in enumerate(zip(scan.inputs, operands, strict=True)):
        dtype = TORCH_DTYPES[kind]
        shape = extent.group_axis + role.leading_axes(extent.steps, extent.batch) + features
        if operand is None:
            if position not in scan.carries:
                raise RuntimeError(
                    f"a scan expected a tensor for its {role.value} input {position}, but got None"
                )
        elif operand.shape != shape or not stores(operand.dtype, dtype) or operand.device != device:
            raise RuntimeError(
                f"a scan expected a {dtype} tensor of shape {shape} on {device}, but got a "
                f"{operand.dtype} tensor of shape {tuple(operand.shape)} on {operand.device}"
            )


def _in_memory(tensor: Tensor) -> Tensor:
    tensor = _torch.alive(tensor)
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if _torch.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def spans_of(operands: Operands) -> Spans:
    return [
        (at, _span(x) * x.itemsize, x.itemsize)
        for at, x in enumerate(operands)
        if x is not None and x.numel()
    ]


def _span(tensor: Tensor) -> int:
    """From the first element to just past the last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_storage(operands: Sequence[Any], spans: Spans) -> None:
    for position, span, itemsize in spans:
        tensor = operands[position]
        if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + span:
            raise RuntimeError(
                f"a scan was given a tensor of shape {tuple(tensor.shape)} whose storage has been freed. "
                "Under FSDP2, call set_reshard_after_backward(False) before taking a gradient of a gradient."
            )
