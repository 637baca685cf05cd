"""Turns the arguments of a torch call into hashable data, with a `Spec` for each tensor."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import ANY_BATCH, GENERATOR, Autocast, Call, Literal, Spec
from anyorder._torch import example_of, is_any_autocast_enabled, is_compiling, is_recording
from anyorder._tracing.purity.looks import TAKE_ANY_NUMBER
from anyorder._tracing.recording.proxy import Proxy

_PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
_ANY_FLOAT = Spec(None, torch.float64)
_HASHABLE = {int, type(None), type(...), torch.dtype, torch.memory_format, torch.layout}
_CPU = torch.device("cpu")


def _list(*items: Any) -> list[Any]:
    return list(items)


def _size(*sizes: int) -> torch.Size:
    return torch.Size(sizes)


def _float(text: str) -> float:
    return float(text)


def _autocast(kind: str) -> Autocast | None:
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return Autocast(kind, torch.get_autocast_dtype(kind)) if is_on else None


def device_named(argument: Any) -> torch.device | None:
    is_name = isinstance(argument, str) and argument.partition(":")[0] in _DEVICES
    if not (is_name or isinstance(argument, torch.device)):
        return None
    device = torch.device(argument)
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


class Freezer:
    """`free_batch` is the symbolic size that the step sees wherever the tape has `ANY_BATCH`."""

    def __init__(self, device: torch.device, free_batch: torch.SymInt | None, static_numbers: bool) -> None:
        self._device, self._free_batch, self._static_numbers = device, free_batch, static_numbers
        self._is_on_cpu, self._has_plain_sizes = device == _CPU, not (is_recording() or is_compiling())

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_detached: bool, is_on_host: bool
    ) -> tuple[Call, list[Any]]:
        """Also returns the tensors, and the numbers that are given at launch, in the order of their specs."""
        operands: list[Any] = []
        frees_numbers = function in TAKE_ANY_NUMBER and not self._static_numbers
        frozen = self._freeze(args, operands, frees_numbers)
        values = self._freeze(tuple(kwargs.values()), operands, False) if kwargs else ()
        autocast = (
            _autocast("cpu" if is_on_host else self._device.type) if is_any_autocast_enabled() else None
        )
        parts = (function, frozen, tuple(kwargs), values, is_detached, autocast, torch.get_default_dtype())
        return tuple.__new__(Call, parts), operands  # Thrice as quick as `Call(...)`.

    def spec_of(self, tensor: Tensor) -> Spec:
        if not (self._is_on_cpu and tensor.is_cpu):
            self._check_device(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unfusable("uses a sparse, nested or quantized tensor", "make it dense before the loop")
        shape = tensor.shape if self._has_plain_sizes else map(self.fixed, tensor.shape)
        return tuple.__new__(Spec, (tuple(shape), tensor.dtype))

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device != self._device and (tensor.ndim or not tensor.is_cpu):
            raise Unfusable(
                f"uses a tensor on {tensor.device} beside a state on {self._device}",
                "move it before the loop",
            )

    def fixed(self, size: int | torch.SymInt) -> int:
        """A size as the tape has it. Taking a symbol's value makes the compiler specialise on that."""
        batch = self._free_batch
        # Examples are compared first, since asking a symbol would rule out batches that equal a width.
        if batch is not None and isinstance(size, torch.SymInt) and example_of(size) == example_of(batch):
            return ANY_BATCH if size == batch else int(size)
        return int(size)

    def _freeze(self, items: Sequence[Any], operands: list[Any], frees_numbers: bool) -> tuple[Any, ...]:
        frozen = []
        for item in items:
            kind = type(item)
            if kind is Proxy:
                operands.append(item)
                item = item.spec
            elif kind in _PLAIN_TENSORS:
                operands.append(item)
                item = self.spec_of(item)
            elif kind is float and frees_numbers:
                operands.append(item)
                item = _ANY_FLOAT
            elif kind is tuple:
                item = self._freeze(item, operands, False)
            elif kind not in _HASHABLE:
                item = self._freeze_other(item, operands, frees_numbers)
            frozen.append(item)
        return tuple(frozen)

    def _freeze_other(self, item: Any, operands: list[Any], frees_numbers: bool) -> Any:
        if isinstance(item, Tensor):
            operands.append(item)
            return self.spec_of(item)
        if isinstance(item, torch.Generator):
            operands.append(item)
            return GENERATOR
        if isinstance(item, (tuple, list)):
            members = self._freeze(item, operands, False)
            if type(item) is torch.Size:  # `new` takes it for a shape, and a tuple for data.
                return Literal(_size, members)
            return members if isinstance(item, tuple) else Literal(_list, members)
        if isinstance(item, (bool, np.bool_)):
            return Literal(bool, (int(item),))
        if isinstance(item, (float, torch.SymFloat, torch.SymInt)) and frees_numbers:
            operands.append(item)
            return Spec(None, torch.int64 if isinstance(item, torch.SymInt) else torch.float64)
        if type(item) is not float and isinstance(item, (Integral, torch.SymInt)):
            return self.fixed(item)  # type: ignore[arg-type]
        if isinstance(item, (float, Real, torch.SymFloat)):
            return Literal(_float, (repr(float(item)),))  # Text, since -0.0 equals 0.0, and NaN nothing.
        if isinstance(item, complex):
            return Literal(complex, (repr(complex(item)),))
        if isinstance(item, slice):
            return Literal(slice, self._freeze((item.start, item.stop, item.step), operands, False))
        if isinstance(item, (range, np.ndarray)):
            return self._freeze_other(np.asarray(item).tolist(), operands, False)
        if device := device_named(item):
            is_ours = device.type == self._device.type and device.index in (None, self._device.index)
            if not is_ours and device.type != "cpu":
                raise Unfusable(f"moves a tensor to {device}", "move it before or after the loop")
            return _CPU  # Where stand-ins are.
        if type(item) is str or item in (bool, int, float):
            return item
        raise Unfusable(f"passes a {type(item).__name__} to an op", "convert it to a tensor or a number")


_DEVICES = {"cpu", "cuda", "mps", "xpu", "meta"}
