"""Where each operand of a launch comes from, and how a result becomes the tensor that the user expects."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._bridge.capture import exporting_to_onnx
from anyorder._ir.ops import Shape
from anyorder._lowering.axes import Placement
from anyorder._lowering.devices import on_device
from anyorder._lowering.results import standalone
from anyorder._lowering.tape import ANY_BATCH
from anyorder._lowering.terms import Term

_ROWS_FIRST = Placement(0)


class Port(NamedTuple):
    """A term's value, with the batch moved from `placement` to the front, or with its axes reordered."""

    term: Term
    placement: Placement | None = None
    permutation: tuple[int, ...] | None = None

    @property
    def is_borrowed(self) -> bool:
        """Whether the operand may share memory with a tensor of the caller's."""
        term = self.term
        while term.application is not None and term.application.op.is_view:
            term = term.application.operands[0]
        return term.leaf is not None and not term.is_number


def number_operand(number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Python number, or a compiler's symbol for one, as a tensor."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)):
        one: Any = torch.ones((), dtype=dtype, device=device)
        free: Tensor = one * number  # The form that compilers leave free.
        return free
    if dtype is torch.float32 and abs(number) > torch.finfo(dtype).max:  # `full` refuses to round it.
        return on_device(torch.full((), number, dtype=torch.float64, device="cpu").to(dtype), device)
    if dtype is not torch.float32 and exporting_to_onnx():  # Its `full` spoils float64 and complex numbers.
        if dtype.is_complex:
            parts = [number_operand(part, dtype.to_real(), device) for part in (number.real, number.imag)]
            return torch.complex(parts[0], parts[1])
        return torch.tensor(number, dtype=dtype, device=device)
    return torch.full((), number, dtype=dtype, device=device)


def number_on(device: torch.device | None, number: Any, dtype: torch.dtype | None) -> Tensor:
    """On an accelerator, `torch.tensor` would wait for a copy from the host."""
    if device is None or device.type == "cpu":
        return torch.tensor(number, dtype=dtype, device=device)
    return number_operand(number, dtype or torch.result_type(number, number), device)


class Outlet(NamedTuple):
    """A carry or an output, as the step returned it."""

    shape: Shape
    dtype: torch.dtype
    placement: Placement | None

    def is_as_launched(self, features: Shape) -> bool:
        return self.placement == _ROWS_FIRST and self.shape[1:] == features

    def changes(self, features: Shape, dtype: torch.dtype) -> bool:
        """Whether `restore` does anything to a result of the body's with this shape and dtype."""
        return dtype is not self.dtype or not self.is_as_launched(features)

    def restore(self, result: Tensor, lead: int, batch: int) -> Tensor:
        """`lead` is 1 for a sequence. The tensor is no view, as those of a plain loop are not."""
        if self.dtype.is_complex:
            result = standalone(torch.view_as_complex(result))
        if self.placement is None:
            result = result.select(lead, 0).clone() if batch != 1 else _reshaped(result, lead, self.shape)
        elif not self.is_as_launched(result.shape[lead + 1 :]):
            axis, inner = self.placement
            size = self.shape[axis] if self.shape[axis] < ANY_BATCH else self.shape[axis] // ANY_BATCH * batch
            before, after = self.shape[:axis], self.shape[axis + 1 :]
            apart = result.reshape(*result.shape[: lead + 1], *before, size // batch // inner, inner, *after)
            result = _reshaped(
                apart.movedim(lead, lead + axis + 1).contiguous(), lead, (*before, size, *after)
            )
        return result if result.dtype is self.dtype else result.to(self.dtype)


def _reshaped(fresh: Tensor, lead: int, shape: Shape) -> Tensor:
    return standalone(fresh.reshape((*fresh.shape[:lead], *shape)))
