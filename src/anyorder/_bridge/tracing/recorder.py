"""Writes the tape. This runs for every op on every call of `scan`, so it does as little as it can."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import torch

from anyorder._bridge.torch_private import (
    example_of,
    is_forward_grad_enabled,
    make_tensor_subclass,
    version_of,
)
from anyorder._bridge.tracing.proxy import Proxy, TensorProxy
from anyorder._bridge.tracing.symbols import ANY_BATCH, LARGEST_INTEGER, Context, Kind, Spec, Unfusable
from anyorder._bridge.tracing.table import RULES, Spelling
from anyorder._bridge.tracing.tape import Entry, Literal, Tape, result_specs

_NO_DATA = torch.empty(0, device="meta")
_SOME_SIZE = 5  # Any that is no special exponent.
_HASHABLE = (type(None), type(...), str, torch.dtype, torch.memory_format, torch.layout)


class Recorder:
    """One run of a step.

    With `static_numbers`, all its Python numbers are compiled into the body. `free_batch` is the symbolic
    size that the step sees wherever the tape has `ANY_BATCH`.
    """

    def __init__(
        self,
        context: Context,
        device: torch.device,
        *,
        static_numbers: bool = False,
        free_batch: torch.SymInt | None = None,
    ) -> None:
        self.context = context
        self._free_batch = free_batch
        self.device = device
        self._tape: list[Entry] = []
        self.captured: dict[int, torch.Tensor] = {}
        self.numbers: dict[int, float] = {}
        # Kept, since the step may catch the exception and carry on.
        self._refusal: str | None = None
        self._static_numbers = static_numbers
        self._autograd_modes = _autograd_modes()
        self._specs: list[Spec] = []
        # For each slot, the first slot that has the same memory.
        self._owners: list[int] = []
        self._versions: list[int] = []  # Of the captured tensors, when each was first used.
        self._outside: set[int] = set()
        self._overwritten: set[int] = set()
        self._has_large_number = False  # Among the arguments of the call that is being recorded.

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
        slot = self._leaf(Spec(tuple(map(self._fixed, tensor.shape)), None, tensor.dtype, Kind.CAPTURED))
        self.captured[slot] = tensor
        self._versions.append(version_of(tensor))
        return slot

    def finish(self) -> Tape:
        if self._refusal is not None:
            raise Unfusable(self._refusal)
        if self._versions != [version_of(tensor) for tensor in self.captured.values()]:
            raise Unfusable("changes a tensor in place after using it")
        return tuple(self._tape)

    def spec_of(self, slot: int) -> Spec:
        return self._specs[slot]

    def shape_shown(self, spec: Spec) -> torch.Size:
        if self._free_batch is None:
            return torch.Size(spec.shape)
        sizes: list[Any] = [self._free_batch if size == ANY_BATCH else size for size in spec.shape]
        return torch.Size(sizes)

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
        if in_place and (not isinstance(args[0], Proxy) or self._owners[args[0].slot] in self._outside):
            self.refuse("changes in place a tensor that it did not compute")
        slots: list[int] = []
        self._has_large_number = False
        frozen = self._freeze(args[::-1] if reflected else args, slots, is_static)
        values = self._freeze(tuple(kwargs.values()), slots, is_static) if kwargs else ()
        call = (name, frozen, tuple(kwargs), values)
        try:
            container, specs = result_specs(call, self._context_now())
        except Unfusable as error:
            self.refuse(str(error))
        if self._has_large_number and any(_holds_integers(spec.dtype) for spec in specs):
            self.refuse(f"puts a number beyond {LARGEST_INTEGER:,} in a tensor of integers")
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
                self._has_large_number |= abs(item) > LARGEST_INTEGER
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
            elif isinstance(item, (torch.SymInt, torch.SymFloat)):
                item = self._freeze_symbol(item, slots, is_static)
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
        self._has_large_number |= abs(number) > LARGEST_INTEGER
        if self._static_numbers or is_static(number):
            return number if whole else Literal(float, (number,))
        return self._run_time_number(number, whole, slots)

    def _freeze_symbol(self, item: Any, slots: list[int], is_static: Callable[[float], bool]) -> Any:
        """A size or a float that a compiler has left free. It stays free unless the body needs its value."""
        if isinstance(item, torch.SymInt):
            return self._fixed(item) if is_static(_SOME_SIZE) else self._run_time_number(item, True, slots)
        return (
            Literal(float, (float(item),)) if is_static(item) else self._run_time_number(item, False, slots)
        )

    def _run_time_number(self, number: Any, whole: bool, slots: list[int]) -> Spec:
        spec = Spec((), None, torch.int64 if whole else self.context.default_dtype, Kind.NUMBER)
        slots.append(self._leaf(spec))
        self.numbers[slots[-1]] = number
        return spec

    def _fixed(self, size: int | torch.SymInt) -> int:
        """A size as the tape has it. Taking a symbol's value makes the compiler specialise on that."""
        batch = self._free_batch
        # Examples are compared first, since asking a symbol would rule out batches that equal a width.
        if batch is not None and isinstance(size, torch.SymInt) and example_of(size) == example_of(batch):
            return ANY_BATCH if size == batch else int(size)
        return int(size)

    def _context_now(self) -> Context:
        """A step may switch autocast off for some of its ops, whose results then keep their dtype."""
        if self.context.autocast is None or torch.is_autocast_enabled(self.device.type):
            return self.context
        return self.context._replace(autocast=None)

    def _overwrite(self, target: Proxy, result: int) -> Proxy:
        """An in-place op is its ordinary form, after which the target stands for the result."""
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
        proxy: Proxy = make_tensor_subclass(TensorProxy, _NO_DATA)
        proxy.recorder, proxy.slot, proxy.spec = self, slot, self._specs[slot]
        return proxy


def _holds_integers(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype is not torch.bool


def _autograd_modes() -> tuple[bool, bool]:
    """The forward of an `autograd.Function` runs with both modes off."""
    return torch.is_grad_enabled(), is_forward_grad_enabled()
