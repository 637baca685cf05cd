"""Writes the tape. This runs for every op on every call of `scan`, so it does as little as it can."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import torch

from anyorder._bridge.torch_private import is_forward_grad_enabled, make_tensor_subclass, version_of
from anyorder._bridge.tracing.proxy import Proxy, TensorProxy
from anyorder._bridge.tracing.symbols import Context, Kind, Spec, Unfusable
from anyorder._bridge.tracing.table import RULES, Spelling
from anyorder._bridge.tracing.tape import Entry, Literal, Tape, result_specs

_NO_DATA = torch.empty(0, device="meta")
_HASHABLE = (type(None), type(...), str, torch.dtype, torch.memory_format, torch.layout)


class Recorder:
    """One run of a step. With `static_numbers`, all its Python numbers are compiled into the body."""

    def __init__(self, context: Context, device: torch.device, *, static_numbers: bool = False) -> None:
        self.context = context
        self.device = device
        self._tape: list[Entry] = []
        self.captured: dict[int, torch.Tensor] = {}
        self.numbers: dict[int, float] = {}
        # Kept, since the step may catch the exception and carry on.
        self._refusal: str | None = None
        self._static_numbers = static_numbers
        self._is_eager = not torch.compiler.is_compiling()
        self._autograd_modes = _autograd_modes()
        self._specs: list[Spec] = []
        # For each slot, the first slot that has the same memory.
        self._owners: list[int] = []
        self._versions: list[int] = []  # Of the captured tensors, when each was first used.
        self._outside: set[int] = set()
        self._overwritten: set[int] = set()

    def argument(self, spec: Spec) -> Proxy:
        """A proxy to pass to the step."""
        return self._proxy(self._leaf(spec))

    def slot_of(self, tensor: Any) -> int:
        """The slot of a proxy, or of a tensor that the step closes over."""
        if isinstance(tensor, Proxy):
            if tensor.recorder is not self:
                self.refuse("uses a tensor that it kept from another step")
            if tensor.slot in self._overwritten:
                self.refuse("changes a tensor in place and then uses another view of it")
            return tensor.slot
        for slot, known in self.captured.items():
            if known is tensor:
                return slot
        if tensor.device != self.device and (tensor.ndim or not tensor.is_cpu):
            self.refuse(f"uses a tensor on {tensor.device} beside a state on {self.device}")
        if tensor.layout is not torch.strided or tensor.is_complex():
            self.refuse("uses a sparse or complex tensor")
        slot = self._leaf(Spec(tuple(tensor.shape), None, tensor.dtype, Kind.CAPTURED))
        self.captured[slot] = tensor
        if self._is_eager:
            self._versions.append(version_of(tensor))
        return slot

    def finish(self) -> Tape:
        if self._refusal is not None:
            raise Unfusable(self._refusal)
        if self._is_eager and self._versions != [version_of(tensor) for tensor in self.captured.values()]:
            raise Unfusable("changes a tensor in place after using it")
        return tuple(self._tape)

    def spec_of(self, slot: int) -> Spec:
        return self._specs[slot]

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason
        raise Unfusable(reason)

    def record(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Notes one call, and returns proxies for its results."""
        name, in_place, reflected = spelling
        _, is_static, is_view = RULES[name]
        if _autograd_modes() != self._autograd_modes:
            self.refuse("uses an autograd.Function or switches gradients off or on")
        if "inplace" in kwargs:
            kwargs = dict(kwargs)
            in_place = kwargs.pop("inplace") and kwargs.get("training", True)
        slots: list[int] = []
        frozen = self._freeze(args[::-1] if reflected else args, slots, is_static)
        values = self._freeze(tuple(kwargs.values()), slots, is_static) if kwargs else ()
        call = (name, frozen, tuple(kwargs), values)
        try:
            container, specs = result_specs(call, self.context)
        except Unfusable as error:
            self.refuse(str(error))
        self._tape.append((call, tuple(slots)))
        first = len(self._specs)
        for spec in specs:
            self._owners.append(self._owners[slots[0]] if is_view else len(self._specs))
            self._specs.append(spec)
        if in_place:
            return self._overwrite(args[0], first)
        if container is None:
            return self._proxy(first)
        proxies = [self._proxy(first + offset) for offset in range(len(specs))]
        return tuple(proxies) if container is tuple else container(*proxies)

    def _freeze(
        self, items: Sequence[Any], slots: list[int], is_static: Callable[[float], bool]
    ) -> tuple[Any, ...]:
        frozen: list[Any] = []
        for item in items:
            if isinstance(item, Proxy) and item.recorder is self and not self._overwritten:
                slots.append(item.slot)
                item = item.spec
            elif type(item) is int and is_static(item):
                pass
            elif isinstance(item, (Proxy, torch.Tensor)):
                slots.append(self.slot_of(item))
                item = self._specs[slots[-1]]
            elif isinstance(item, bool):
                item = Literal(bool, (item,))
            elif isinstance(item, (tuple, list)):
                item = self._freeze(item, slots, is_static)
            elif isinstance(item, slice):
                bounds = [None if part is None else int(part) for part in (item.start, item.stop, item.step)]
                item = Literal(slice, tuple(bounds))
            elif isinstance(item, (int, float, Real)):
                item = self._freeze_number(item, slots, is_static)
            elif isinstance(item, torch.device):
                if item.type != self.device.type or item.index not in (None, self.device.index):
                    self.refuse(f"moves a tensor to {item}")
            elif isinstance(item, str) and item in (self.device.type, str(self.device)):
                item = self.device
            elif not isinstance(item, _HASHABLE):
                self.refuse(f"passes a {type(item).__name__} to an op")
            frozen.append(item)
        return tuple(frozen)

    def _freeze_number(self, item: Any, slots: list[int], is_static: Callable[[float], bool]) -> Any:
        whole = not isinstance(item, float) and isinstance(item, (int, Integral))
        number = int(item) if whole else float(item)
        if self._static_numbers or is_static(number):
            return number if whole else Literal(float, (number,))
        spec = Spec((), None, torch.int64 if whole else self.context.default_dtype, Kind.NUMBER)
        slots.append(self._leaf(spec))
        self.numbers[slots[-1]] = number
        return spec

    def _overwrite(self, target: Any, result: int) -> Any:
        """An in-place op is its ordinary form, after which the target stands for the result."""
        if not isinstance(target, Proxy) or self._owners[target.slot] in self._outside:
            self.refuse("changes in place a tensor that it did not compute")
        spec = self._specs[result]
        if (spec.shape, spec.dtype) != (target.spec.shape, target.spec.dtype):
            self.refuse("changes a tensor in place with a result of another shape or dtype")
        owner = self._owners[target.slot]
        self._overwritten.update([slot for slot in range(result) if self._owners[slot] == owner])
        target.slot, target.spec = result, spec
        return target

    def _leaf(self, spec: Spec) -> int:
        slot = len(self._specs)
        self._tape.append(spec)
        self._specs.append(spec)
        self._owners.append(slot)
        self._outside.add(slot)
        return slot

    def _proxy(self, slot: int) -> Proxy:
        proxy = make_tensor_subclass(TensorProxy, _NO_DATA) if self._is_eager else Proxy()
        proxy.recorder, proxy.slot, proxy.spec = self, slot, self._specs[slot]
        return proxy


def _autograd_modes() -> tuple[bool, bool]:
    """The forward of an `autograd.Function` runs with both modes off."""
    return torch.is_grad_enabled(), is_forward_grad_enabled()
