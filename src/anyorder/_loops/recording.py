"""A recorder that learns a loop's carries, inputs and outputs as the step comes to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyorder._loops import noise
from anyorder._loops.deferred import along
from anyorder._loops.indexing import selects_all
from anyorder._loops.verdicts import Learnt
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Entry, Kind, Leaf, Spec, mapped
from anyorder._torch import base_of, without_torch_function
from anyorder._tracing.recording.outside import Draws, Outside
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import Recorder, check_plain_class

# An inner loop is unrolled, and one that takes more calls than this is better fused by itself.
_MOST_CALLS = 4000
_ASK_ONLY_ITS_FORM = ("new_", "size", "dim", "numel", "__len__", "is_", "stride", "__get__")
_GIVE_VALUES = {"new_tensor", "is_nonzero"}


class Argument(NamedTuple):
    """`make` takes the direction in which the launch runs, 1 or -1, and gives the operand."""

    proxy: Proxy
    entry: int
    make: Callable[[int], Tensor]


class Write(NamedTuple):
    """`value` goes into `tensor[rest]`, where `rest` leaves out the axis that the index selects on."""

    tensor: Tensor
    axis: int
    positions: range
    width: int | None
    rest: tuple[Any, ...]
    value: Tensor

    def carry_out(self, stacked: Tensor, direction: int) -> None:
        positions = self.positions[::direction]
        if positions.step < 0:
            positions, stacked = positions[::-1], stacked.flip(0)
        is_whole = (
            self.width is None and selects_all(self.rest) and len(positions) == self.tensor.shape[self.axis]
        )
        if is_whole:  # Its derivative then copies nothing.
            self.tensor.copy_(stacked.movedim(0, self.axis))
        else:
            target = along(_steps_of(self.tensor, self.axis, self.width), positions)
            target[(slice(None), *self.rest)] = stacked


def _steps_of(tensor: Tensor, axis: int, width: int | None) -> Tensor:
    """A view with the place of each slice first."""
    if width is None:
        return tensor.movedim(axis, 0) if axis else tensor
    windows = tensor.unsqueeze(-1) if width == 1 else tensor.unfold(axis, width, 1)
    return windows.movedim(axis, 0).movedim(-1, axis + 1)


class _Outside(Outside):
    """Notes each call, since one may read memory that the loop turns out to write."""

    def __init__(self, changed: dict[int, Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[Any], Any]] = []
        self._changed = changed
        self.draws = False  # The last call did, and so is about to be recorded.

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = super().run(function, args, kwargs)
        except Draws:
            self.draws = True
            raise
        self.calls.append((getattr(function, "__name__", ""), [*args, *kwargs.values()], result))
        return result

    def is_made(self, tensor: Tensor) -> bool:
        return self._memory_of(tensor) is not None

    def check_write(self, tensor: Tensor) -> None:
        if not self.is_made(tensor):
            is_passing_view = any(result is tensor is not args[0] for _, args, result in self.calls if args)
            whole = _whole_of(tensor) if is_passing_view else tensor
            if is_passing_view and whole is tensor:
                raise Unfusable(
                    "changes a tensor through an untracked view, such as `data`", "keep it in a variable"
                )
            if id(whole) not in self._changed:
                self._changed[id(whole)] = whole
                raise Learnt
        super().check_write(tensor)


class LoopRecorder(Recorder):
    """It may add to the outside tensors that are `changed` in place or `filled` by the index, by address."""

    def __init__(
        self, device: torch.device, steps: int, changed: dict[int, Tensor], filled: set[int]
    ) -> None:
        super().__init__(device)
        self._filled = filled
        self._outside: _Outside = _Outside(changed)
        self.steps, self.has_gradients, self._changed = steps, torch.is_grad_enabled(), changed
        self.carries: list[Argument] = []
        self.inputs: list[Argument] = []
        self.writes: list[Write] = []
        self.noise = noise.Noise(steps, device)
        self.reads_arrays = False
        self.direction = 0  # That of the first tensor from which steps are selected.
        self.in_place: list[tuple[Tensor, Proxy, Proxy]] = []  # A tensor, its carry, and what stands for it.
        self.used_up: list[tuple[Tensor, Proxy, Proxy]] = []  # The same, where the step then replaces it.
        # The slots of a value, and of a copy in place of a view of it.
        self.picks: list[tuple[int, int]] = []
        self.indices: dict[int, tuple[Tensor, Sequence[int]]] = {}  # By slot, the items of integer vectors.
        self._selected: list[Tensor] = []
        self._known: dict[Any, Proxy] = {}

    def close(self) -> None:
        super().close()
        self.given, self.carries, self.inputs, self.writes, self.in_place = {}, [], [], [], []
        self.used_up = []
        self._known.clear()

    def is_made(self, tensor: Tensor) -> bool:
        return self._outside.is_made(tensor)

    def stands_for(self, tensor: Tensor) -> Tensor:
        return self._taken_over.get(id(tensor), tensor)

    def check_device(self, tensor: Tensor) -> Spec:
        check_plain_class(tensor)
        with without_torch_function():
            return self._freezer.spec_of(tensor)

    def carry(self, start: Tensor, spec: Spec | None = None) -> Proxy:
        if spec is None and start.device != self.device:
            raise Unfusable(f"keeps a tensor on {start.device} beside a state on {self.device}")
        proxy = self.argument(Leaf(spec or self.check_device(start), Kind.CARRY))
        # What the launch saves must outlive a later change to the user's tensor.
        self.carries.append(Argument(proxy, len(self.tape) - 1, lambda _: start.clone()))
        self.starts[proxy.slot] = start
        return proxy

    def _writable_carry(self, tensor: Tensor) -> tuple[Proxy, Proxy]:
        with without_torch_function():
            _check_writable(tensor)
        carry = self.carry(tensor)
        with torch.set_grad_enabled(self.has_gradients):
            return carry, self.record(Tensor.clone, (carry,), {})

    def carry_in_place(self, tensor: Tensor) -> None:
        carry, own = self._writable_carry(tensor)
        self._taken_over[id(tensor)], self._changed[id(tensor)] = own, tensor
        self.in_place.append((tensor, carry, own))

    def carry_to_use_up(self, tensor: Tensor) -> Proxy:
        """For `h += x` and then `h = f(h)`. Only the first step changes this tensor."""
        carry, own = self._writable_carry(tensor)
        self.used_up.append((tensor, carry, own))
        return own

    def sequence(self, spec: Spec, make: Callable[[int], Tensor]) -> Proxy:
        proxy = self.argument(Leaf(spec, Kind.SEQUENCE))
        self.inputs.append(Argument(proxy, len(self.tape) - 1, make))
        return proxy

    def numbers(self, values: Sequence[Any], dtype: torch.dtype) -> Proxy:
        """Each step's value is a number, or a tuple of them."""
        device, shape = self.device, (len(values[0]),) if type(values[0]) is tuple else ()

        def make(direction: int) -> Tensor:
            numbers = np.array(values[::direction])
            is_whole = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
            limits = torch.iinfo(dtype) if is_whole else None
            if numbers.dtype == object or (
                limits and not limits.min <= numbers.min().item() <= numbers.max().item() <= limits.max
            ):
                raise Unfusable(f"has a number that a {dtype} tensor cannot hold")
            return torch.from_numpy(numbers).to(dtype).to(device)

        return self.sequence(Spec(shape, dtype), make)

    def stacked(self, tensors: Sequence[Tensor]) -> Proxy:
        self._selected += tensors
        spec = self.check_device(tensors[0])
        return self.sequence(spec, lambda direction: torch.stack(list(tensors[::direction])))

    def select(self, tensor: Tensor, axis: int, positions: Sequence[int], width: int | None) -> Tensor:
        if self.is_traced(tensor):
            places: Tensor = self.numbers(positions, torch.int64)[None]
            places = places if width is None else places + torch.arange(width, device=self.device)
            picked = tensor.index_select(axis, places)
            self.picks.append((self.slot_of(tensor), self.slot_of(picked)))
            return picked.squeeze(axis) if width is None else picked
        key = id(tensor), axis, positions if isinstance(positions, range) else tuple(positions), width
        if key not in self._known:
            self._outside.note_read(tensor)
            self._selected.append(tensor)
            self.direction = self.direction or (-1 if getattr(positions, "step", 1) < 0 else 1)
            self._known[key] = self.sequence(
                self._step_of(tensor, axis, width),
                lambda direction: along(_steps_of(tensor, axis, width), positions[::direction]),
            )
            if self._known[key].spec == ((), torch.int64):
                self.indices[self._known[key].slot] = tensor, positions
        return self._known[key]

    def _step_of(self, tensor: Tensor, axis: int, width: int | None) -> Spec:
        shape, dtype = self.check_device(tensor)
        assert shape is not None
        return Spec((*shape[:axis], *([] if width is None else [width]), *shape[axis + 1 :]), dtype)

    def fill(
        self, tensor: Tensor, axis: int, positions: Sequence[int], width: int | None, rest: Any, value: Any
    ) -> None:
        if (
            type(tensor) is Proxy and tensor.slot in self.starts
        ):  # A first step made it, so it seemed a state.
            self._filled.add(id(self.starts[tensor.slot]))
            raise Learnt
        if self.is_traced(tensor) or self.is_made(tensor):
            raise Unfusable("writes by the index to a tensor that it changes or makes", "use torch.where")
        if not isinstance(positions, range) or (width or 1) > abs(positions.step):
            raise Unfusable("writes to steps that overlap or are not evenly spaced", "append to a list")
        if torch.is_grad_enabled() != self.has_gradients:
            raise Unfusable("writes an output with gradients switched off or on", "use detach")
        shape, dtype = self._step_of(tensor, axis, width)
        with without_torch_function():
            _check_writable(tensor)
        if type(value) is Proxy and value.spec == (shape, dtype) and selects_all(rest):
            own = value.clone()
        else:
            own = torch.zeros(shape or (), dtype=dtype, device=self.device)[rest].clone()
            own[...] = value
        self.writes.append(Write(tensor, axis, positions, width, rest, own))

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.tape) > _MOST_CALLS:
            raise Unfusable(f"makes more than {_MOST_CALLS:,} calls of PyTorch")
        draws, self._outside.draws = self._outside.draws, False
        drawn = noise.respelled(self, function, args, kwargs)
        if drawn is not NotImplemented:
            return drawn
        if draws and not function.__name__.endswith("_") and not kwargs.keys() & {"out", "inplace"}:
            return self.draw(function, args, kwargs)
        result = super().record(function, args, kwargs)
        entry = self.tape[-1]
        assert isinstance(entry, Entry)
        written = {entry.slots[position] for position in entry.call.written}
        if written and any(proxy.slot in written for proxy in self._known.values()):
            remedy = "compute a new tensor, and write it with one subscript, as in out[:, t] = y"
            raise Unfusable("changes in place a step that it selected from a tensor", remedy)
        for start in [self.starts.get(slot) for slot in sorted(written)]:
            if start is not None:
                self._changed[id(start)] = start
                raise Learnt
        return result

    def draw(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Proxy:
        """A call with no value of the step among its arguments, which is made once for each step."""
        mapped([*args, *kwargs.values()], Tensor, self._outside.note_read)
        mapped([*args, *kwargs.values()], Tensor, self._selected.append)
        spec, make = self.noise.add(functools.partial(function, *args, **kwargs), kwargs.get("generator"))
        own: Proxy = self.record(Tensor.clone, (self.sequence(spec, make),), {})
        return own

    def tensors_read(self) -> list[Tensor]:
        """All outside tensors whose values the step may depend on, but for those that it changes in place."""
        found = [*self._selected, *[x for x in self.given.values() if isinstance(x, Tensor)]]
        used_up = {carry.slot for _, carry, _ in self.used_up}
        found += [x for slot, x in self.starts.items() if id(x) not in self._changed and slot not in used_up]
        for name, args, result in self._outside.calls:
            is_view = isinstance(result, Tensor) and not self.is_made(result) and name not in _GIVE_VALUES
            asks_form = (
                name.startswith(_ASK_ONLY_ITS_FORM) or name.endswith("_like")
            ) and name not in _GIVE_VALUES
            mapped(args[is_view or asks_form :], Tensor, found.append)  # An index or a fill value is read.
        return found


def _whole_of(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base


def _check_writable(tensor: Tensor) -> None:
    is_shared = any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    whole = _whole_of(tensor)
    is_frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    if is_shared or is_frozen or (whole.requires_grad and whole.is_leaf):
        raise Unfusable("changes in place a parameter, an input or an expanded tensor", "change a clone")
