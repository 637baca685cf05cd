"""Where each operand of a launch comes from, and how a result becomes the tensor that the user expects."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.capture import exporting_to_onnx
from anyorder._ir.ops import Shape
from anyorder._ir.scan import Input, Role
from anyorder._lowering.axes import Placement
from anyorder._lowering.complex.parts import split
from anyorder._lowering.devices import on_device
from anyorder._lowering.noise import FILLS, Draw
from anyorder._lowering.results import standalone
from anyorder._lowering.tape import ANY_BATCH
from anyorder._lowering.terms import Application, Term

aten = torch.ops.aten

_ROWS_FIRST = Placement(0)


class Port(NamedTuple):
    """A term's value, with the batch moved from `placement` to the front, or with its axes reordered."""

    term: Term
    placement: Placement | None = None
    permutation: tuple[int, ...] | None = None

    def slot_as_it_is(self, port: Input) -> int | None:
        """The slot, if its tensor is the operand with nothing done to it."""
        term = self.term
        has_rows = self.placement == _ROWS_FIRST and term.shape[1:] == port.shape
        is_shared = port.role is Role.INVARIANT and term.shape == port.shape and self.permutation is None
        is_ready = not term.is_number and (
            term.dtype.is_floating_point or term.dtype in TORCH_DTYPES.values()
        )
        is_whole = term.leaf is not None and term.part is None
        return term.position if is_whole and is_ready and (has_rows or is_shared) else None


class Gathering:
    """Makes one launch's operands. Work that is the same at every step runs here, as ordinary PyTorch."""

    def __init__(self, given: Mapping[int, Any], steps: int, batch: int, device: torch.device) -> None:
        self._given, self._steps, self._batch, self._device = given, steps, batch, device
        self._values: dict[Any, Any] = {}

    def operand(self, port: Port, wanted: Input) -> Tensor | None:
        given: Tensor | float | None = self.value(port.term)
        lead = int(wanted.role is Role.SEQUENCE)
        if given is None:
            return None
        if not isinstance(given, Tensor):
            return number_operand(given, TORCH_DTYPES[wanted.dtype], self._device)
        x = given if given.is_floating_point() else given.to(TORCH_DTYPES[wanted.dtype])
        x = on_device(x, self._device)
        shape = wanted.role.leading_axes(self._steps, self._batch) + wanted.shape
        if port.permutation is not None:
            x = x.permute(port.permutation)
        if port.placement is not None:
            axis, inner = port.placement.axis + lead, port.placement.inner
            if x.shape[axis] != self._batch:
                x, axis = x.unflatten(axis, (-1, self._batch, inner)), axis + 1
            x = x.movedim(axis, lead)
        elif wanted.role is not Role.INVARIANT:  # Every row gets the same.
            return x.reshape(*shape[:lead], 1, *wanted.shape).expand(shape)
        return x.reshape(shape)

    def value(self, term: Term) -> Any:
        application = term.application
        if application is None:
            given = self._given[term.position]
            if term.part is None or given is None:
                return given
            if term.position not in self._values:
                self._values[term.position] = split(given)
            return self._values[term.position][term.part]
        if application not in self._values:
            op = aten.reshape.default if application.op is aten.view.default else application.op
            args, kwargs = self._arguments(application)
            if "device" in kwargs:
                kwargs["device"] = self._device
            with _torch.without_autocast():  # Its casts are among the terms.
                self._values[application] = op(*args, **kwargs)
        result = self._values[application]
        return result[term.position] if isinstance(result, (tuple, list)) else result

    def draw(self, application: Application) -> Draw:
        (term,) = application.results
        args, options = self._arguments(application, skipped=application.op in FILLS)
        generator = options.pop("generator")
        return Draw(application.op, tuple(self._argument(term.shape)), term.dtype, args, options, generator)

    def take_noise(self, draws: Sequence[Application], noise: Sequence[Tensor], steps: int) -> None:
        self._values.update(zip(draws, noise, strict=True))
        self._steps = steps

    def _arguments(self, application: Application, skipped: int = 0) -> tuple[Any, dict[str, Any]]:
        parameters = _torch.schema_of(application.op).arguments
        args, kwargs = [], {}
        for parameter, value in list(zip(parameters, application.arguments.values(), strict=True))[skipped:]:
            if parameter.kwarg_only or parameter.name == "generator":
                kwargs[parameter.name] = self._argument(value)
            else:
                args.append(self._argument(value))
        return tuple(args), kwargs

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # A constant, which a compiler's modes must see being made.
            return on_device(torch.tensor(value.tolist(), dtype=value.dtype, device="cpu"), self._device)
        if type(value) is int and value and value % ANY_BATCH == 0:
            return self._batch * (value // ANY_BATCH)
        if isinstance(value, Term):
            return self.value(value)
        return [self._argument(item) for item in value] if isinstance(value, (list, tuple)) else value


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


class Outlet(NamedTuple):
    """A carry or an output, as the step returned it."""

    shape: Shape
    dtype: torch.dtype
    placement: Placement | None

    def is_as_launched(self, features: Shape) -> bool:
        return self.placement == _ROWS_FIRST and self.shape[1:] == features

    def restore(self, result: Tensor, lead: int, batch: int) -> Tensor:
        """`lead` is 1 for a sequence. The tensor is no view, as those of a plain loop are not."""
        if self.placement is None:
            result = result.select(lead, 0).clone() if batch != 1 else _reshaped(result, lead, self.shape)
        elif not self.is_as_launched(result.shape[lead + 1 :]):
            axis, inner = self.placement
            size = self.shape[axis] if self.shape[axis] < ANY_BATCH else self.shape[axis] // ANY_BATCH * batch
            before, after = self.shape[:axis], self.shape[axis + 1 :]
            apart = result.reshape(*result.shape[: lead + 1], *before, size // batch // inner, inner, *after)
            whole = apart.movedim(lead, lead + axis + 1).clone(memory_format=torch.contiguous_format)
            result = _reshaped(whole, lead, (*before, size, *after))
        return result if result.dtype is self.dtype else result.to(self.dtype)


def _reshaped(fresh: Tensor, lead: int, shape: Shape) -> Tensor:
    return standalone(fresh.reshape((*fresh.shape[:lead], *shape)))
