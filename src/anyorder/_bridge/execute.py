"""Runs one scan on plain tensors, outside autograd. Every tensor is vetted here before a kernel sees it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyorder._backends.kernel import Extent, Unsupported
from anyorder._bridge.choice import choose, report_fallback
from anyorder._bridge.explain import Launch, Recorder, record, recorders
from anyorder._bridge.torch_private import is_zero_tensor
from anyorder._ir.ops import Shape
from anyorder._ir.scan import Scan

Operands = Sequence[Tensor | None]

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class Call:
    """All that a launch needs but its tensors."""

    scan: Scan
    visible: int  # The results from here on are saved for the backward, and never reach the user.
    extent: Extent
    order: int
    forced: str | None
    recorders: tuple[Recorder, ...]

    def of(self, scan: Scan, visible: int) -> "Call":
        return Call(scan, visible, self.extent, self.order, self.forced, self.recorders)


def execute(call: Call, operands: Operands) -> list[Tensor]:
    scan, extent = call.scan, call.extent
    model = next(operand for operand in operands if operand is not None)
    dtype, device = model.dtype, model.device
    forced, reason = call.forced, None
    vetted: list[Tensor | None] = []
    for operand, shape in zip(operands, _operand_shapes(scan, extent), strict=True):
        if operand is not None:
            if operand.shape != shape or operand.dtype is not dtype or operand.device != device:
                raise RuntimeError(
                    f"a scan expected a {dtype} tensor of shape {shape} on {device}, but got a "
                    f"{operand.dtype} tensor of shape {tuple(operand.shape)} on {operand.device}"
                )
            if type(operand) in _PLAIN or _is_plain_subclass(operand):
                operand = _with_memory(operand)
            elif forced != "eager":
                reason = f"a tensor of type {type(operand).__name__} has no memory that a kernel can read"
        vetted.append(operand)
    if 0 in extent or model.is_meta:
        return _without_work(scan, extent, vetted, model)
    if reason is not None:
        report_fallback(reason, "the eager backend", forced)
        forced = "eager"

    choice = choose(scan, dtype, device, forced)
    try:
        results = choice.kernel(vetted, extent)
    except Unsupported as error:
        choice.fall_back(str(error))
        results = choice.kernel(vetted, extent)
    if call.recorders or recorders.get():
        saved = tuple(tuple(result.shape) for result in results[call.visible :])
        sizes = f"{extent.steps} steps × {extent.batch} rows" + "".join(
            f" × {n} groups" for n in extent.group_axis
        )
        launch = Launch(choice.backend, call.order, saved, reason or choice.reason, f"{sizes} of {dtype}")
        record(launch, call.recorders)
    return results


@functools.lru_cache(maxsize=256)
def _operand_shapes(scan: Scan, extent: Extent) -> list[Shape]:
    return [extent.group_axis + role.leading_axes(*extent[:2]) + shape for role, shape in scan.inputs]


def _is_plain_subclass(tensor: Tensor) -> bool:
    """Subclasses that only add Python behaviour keep their numbers in ordinary storage."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _with_memory(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, whose values are exactly what its storage holds."""
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum(
            [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        )
    if span and tensor.untyped_storage().nbytes() < (int(tensor.storage_offset()) + span) * tensor.itemsize:
        raise RuntimeError(
            f"a scan was given a tensor of shape {tuple(tensor.shape)} whose storage has been freed. Under "
            "FSDP2, call set_reshard_after_backward(False) before taking a gradient of a gradient."
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _without_work(scan: Scan, extent: Extent, operands: Operands, model: Tensor) -> list[Tensor]:
    results = [model.new_zeros(extent.group_axis + shape) for shape in scan.result_shapes(*extent[:2])]
    for carry, position in scan.carries.items():
        initial = operands[carry]
        if initial is not None:
            results[position].copy_(initial)
    return results
