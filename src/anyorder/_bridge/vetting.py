"""The one place that checks a tensor before a kernel may take its pointer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._backends.kernel import Extent
from anyorder._bridge import torch_private
from anyorder._ir.scan import Scan

Operands = Sequence[Tensor | None]

_MOST_REMEMBERED = 256


class Vetted(NamedTuple):
    operands: Operands
    dtype: torch.dtype
    device: torch.device
    obstacle: str | None = None  # Why only PyTorch's own operators can read them.


class _Passed(NamedTuple):
    """Tensors that look like ones that passed need only their storage checked, which is much quicker."""

    look_alike: Callable[..., bool]
    spans: list[int]
    dtype: torch.dtype
    device: torch.device


_passed: dict[object, _Passed] = {}


def vet(scan: Scan, extent: Extent, operands: Operands) -> Vetted:
    """Raises for a tensor that does not fit the scan, and copies one whose values are not in memory."""
    tensors = [operand for operand in operands if operand is not None]
    key = (scan, extent, *[operand is None for operand in operands])
    known = _passed.get(key)
    if known is not None and known.look_alike(*tensors):
        _check_storage(tensors, known.spans, known.dtype.itemsize)
        return Vetted(operands, known.dtype, known.device)

    dtype, device = tensors[0].dtype, tensors[0].device
    _check_kinds(scan, extent, operands, dtype, device)
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            obstacle = f"a tensor of type {type(tensor).__name__} has no memory that a kernel can read"
            return Vetted(operands, dtype, device, obstacle)
    plain = [operand if operand is None else _in_memory(operand) for operand in operands]
    tensors = [operand for operand in plain if operand is not None]
    spans = list(map(_span, tensors))
    _check_storage(tensors, spans, dtype.itemsize)
    if all(new is old for new, old in zip(plain, operands, strict=True)):
        if len(_passed) >= _MOST_REMEMBERED:
            _passed.clear()
        _passed[key] = _Passed(torch_private.likeness_test(tensors), spans, dtype, device)
    return Vetted(plain, dtype, device)


def _check_kinds(
    scan: Scan, extent: Extent, operands: Operands, dtype: torch.dtype, device: torch.device
) -> None:
    for position, ((role, features), operand) in enumerate(zip(scan.inputs, operands, strict=True)):
        shape = extent.group_axis + role.leading_axes(extent.steps, extent.batch) + features
        if operand is None:
            if position not in scan.carries:
                raise RuntimeError(
                    f"a scan expected a tensor for its {role.value} input {position}, but got None"
                )
        elif operand.shape != shape or operand.dtype is not dtype or operand.device != device:
            raise RuntimeError(
                f"a scan expected a {dtype} tensor of shape {shape} on {device}, but got a "
                f"{operand.dtype} tensor of shape {tuple(operand.shape)} on {operand.device}"
            )


def _in_memory(tensor: Tensor) -> Tensor:
    tensor = torch_private.alive(tensor)
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if torch_private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _span(tensor: Tensor) -> int:
    """From the first element to just past the last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _check_storage(tensors: Sequence[Tensor], spans: Sequence[int], itemsize: int) -> None:
    for tensor, span in zip(tensors, spans, strict=True):
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * itemsize and span:
            raise RuntimeError(
                f"a scan was given a tensor of shape {tuple(tensor.shape)} whose storage has been freed. "
                "Under FSDP2, call set_reshard_after_backward(False) before taking a gradient of a gradient."
            )
