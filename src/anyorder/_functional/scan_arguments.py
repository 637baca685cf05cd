"""Checks the arguments of `scan`, and what its step returns, and makes a `Loop` of them."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.promotion import common_dtype
from anyorder._functional.lengths import Lengths, live_steps
from anyorder._functional.precision import autocast_dtype
from anyorder._loops import carried_numbers as numbers
from anyorder._loops.loop import Axes, Invoke, Loop, Origin, directly, resetting
from anyorder._loops.running import with_rows_found
from anyorder._lowering.devices import on_device
from anyorder._lowering.ports import number_on
from anyorder._torch import is_recording
from anyorder._tracing.host import Host
from anyorder._tracing.trees import Structure, describe, flatten

_NO_BATCH = " Pass batched=False if there is no batch axis."
_RETURNED = "the carry that step returned"


@dataclass
class Stepping:
    """A user's step on flat lists. It checks that each carry leaves as it entered."""

    step: Callable[[Any, Any], Any]
    carries: Structure
    inputs: Structure
    unsettled: Sequence[int] = ()  # The carries that start as Python numbers, and may yet take any form.
    numbers: Sequence[int] = ()  # Those that the plain loop would still hold as numbers.
    # In which a step sees them. None where a tracer allows only tensors.
    precision: torch.dtype | None = None
    mismatch: str | None = None  # If no input has the batch, what to say of a step whose shapes then clash.

    def __call__(
        self, invoke: Invoke, carries: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], Any]:
        carry, y = self.returned(invoke, carries, inputs)
        return self.leaving(carries, carry), y

    def origin(self) -> Origin:
        numbers = self.numbers and (tuple(self.numbers), self.precision)
        key = self.carries, self.inputs, tuple(self.unsettled), numbers or None, self.mismatch
        return Origin((self.step,), key)

    def returned(self, invoke: Invoke, carries: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Any]:
        if self.numbers:
            carries = [self._as_number(x) if at in self.numbers else x for at, x in enumerate(carries)]
        arguments = self.carries.build(carries), self.inputs.build(inputs)
        if self.mismatch is None:
            return _as_pair(invoke(self.step, *arguments))
        try:
            return _as_pair(invoke(self.step, *arguments))
        except RuntimeError as error:
            if type(error) is RuntimeError and re.search("size|shape", str(error), re.IGNORECASE):
                raise ValueError(self.mismatch) from error
            raise

    def _as_number(self, carry: Tensor) -> Tensor:
        if self.precision is None:
            return carry.clone()  # So `t += 1` leaves the outputs of earlier steps alone.
        host = Host.current()
        if host is not None:
            host.watcher.on_numbers = numbers.operate
        return numbers.as_number(carry, self.precision)

    def finals(self, carries: list[Tensor]) -> list[Tensor]:
        if self.precision is None:
            return carries
        return [
            numbers.narrowed(x, self.precision) if at in self.numbers else x for at, x in enumerate(carries)
        ]

    def in_a_row(
        self, invoke: Invoke, carries: Sequence[Tensor], columns: Sequence[Sequence[Tensor]], count: int
    ) -> tuple[list[Tensor], list[Any]]:
        """Many steps at the pace of a bare loop: the carry is taken apart and checked only at the end."""
        step, carry, ys = self.step, self.carries.build(carries), []
        if self.numbers:
            for t in range(count):
                carries, y = self(invoke, carries, [column[t] for column in columns])
                ys.append(y)
            return list(carries), ys
        # A nested carry is checked at every step.
        kind = None if any(member.members for member in self.carries.members) else type(carry)

        def run(carry: Any) -> Any:
            for x in self.inputs.build_each(columns, count):
                result = step(carry, x)
                carry, y = result if type(result) is tuple and len(result) == 2 else _as_pair(result)
                if type(carry) is not kind:
                    carry = self.carries.build(self.carries.leaves_of(carry, _RETURNED))
                ys.append(y)
            return carry

        return self.leaving(carries, invoke(run, carry)), ys

    def leaving(self, carries: Sequence[Tensor], carry: Any) -> list[Tensor]:
        leaving = self.carries.leaves_of(carry, _RETURNED, bool(self.numbers))
        if self.numbers:
            leaving = [
                self._as_tensor(at, *pair) for at, pair in enumerate(zip(carries, leaving, strict=True))
            ]
        for position, (old, new) in enumerate(zip(carries, leaving, strict=True)):
            is_other = new.dtype != old.dtype
            if is_other and new.is_floating_point() and old.is_floating_point() and autocast_dtype(old):
                leaving[position], is_other = new.to(old.dtype), False
            if (is_other or new.shape != old.shape) and position not in self.unsettled:
                name = self.carries.names("carry")[position]
                raise ValueError(
                    f"{name} enters the step as {describe(old)} but leaves it as {describe(new)}. "
                    "A carry keeps its shape and dtype throughout: change the step, or start init that way."
                    + (f" {self.mismatch}" if self.mismatch else "")
                )
        return leaving

    def _as_tensor(self, position: int, old: Tensor, new: Any) -> Tensor:
        is_unsettled = position in self.unsettled
        if not is_unsettled and position not in self.numbers:
            if not isinstance(new, Tensor):
                name = self.carries.names(_RETURNED)[position]
                raise TypeError(f"{name}: expected a tensor, got {describe(new)}")
            return new.as_subclass(Tensor) if type(new) is numbers.Number else new
        if not isinstance(new, Tensor):
            dtype = numbers.exact_dtype(new) if self.precision else _dtype_beside(new, [old])
            new = number_on(old.device, new, dtype)
        elif self.precision is not None and numbers.exact_of(new) is not None:
            new = numbers.exact_of(new)
        new = new.as_subclass(Tensor) if type(new) is numbers.Number else new
        is_narrower = not is_unsettled and new.is_floating_point() and old.is_floating_point()
        tensor: Tensor = new.to(old.dtype) if is_narrower else new
        return tensor


def _as_pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"step: expected it to return a pair (carry, y), got {describe(result)}")
    return result


def check_arguments(
    step: Any,
    init: Any,
    xs: Any,
    steps: int | None,
    batched: bool,
    batch_first: bool,
    reverse: bool,
    lengths: Lengths | None,
    reset: Any,
    reset_state: Any,
) -> tuple[Loop, Structure]:
    """Returns the loop, and the tree of its first carries."""
    if not callable(step):
        raise TypeError(f"step: expected a function of (carry, x), got {describe(step)}")
    if batch_first and not batched:
        raise ValueError("batch_first: expected False, since batched is False")
    starts, carry_structure = flatten(init, "init", numbers=True)
    inputs, input_structure = flatten(xs, "xs")
    carries, born, precision = starts, [at for at, x in enumerate(starts) if not isinstance(x, Tensor)], None
    is_plain = lengths is None and reset is None
    if born:
        carries, precision = _as_tensors(starts, inputs, is_plain)
    carry_names, input_names = carry_structure.names("init"), input_structure.names("xs")
    named = list(zip(carry_names + input_names, carries + inputs, strict=True))
    if not named:
        raise ValueError("init and xs: expected at least one tensor between them, got none")
    device = named[0][1].device
    for name, tensor in named:
        if tensor.device != device:
            raise ValueError(f"{name}: expected device {device}, like {named[0][0]}, got {tensor.device}")

    steps = _count_steps(
        steps, [(name, x, int(batch_first and x.ndim > 1)) for name, x in named[len(carries) :]]
    )
    if batch_first:
        inputs = [x.transpose(0, 1) if x.ndim > 1 else x for x in inputs]
    batch, mismatch = None, None
    if batched:
        batch, mismatch = _batch_size(carries, inputs, carry_names, input_names, batch_first)
    carry_axes = tuple([_axis_of_size(carry, batch) for carry in carries])
    input_axes = tuple(
        [0 if x.ndim > 1 and batch is not None and x.shape[1] == batch else None for x in inputs]
    )
    if batch is not None and (lengths is not None or reset is not None):
        _require_rows(carry_names, carries, carry_axes, batch)

    live = None
    if lengths is not None:
        live = live_steps(lengths, steps, batch, device)
        live = live if batch is not None else live[:, 0]
    born = born if is_plain else []
    stepping = Stepping(step, carry_structure, input_structure, born, born, precision, mismatch)
    loop = Loop(stepping, carries, inputs, carry_axes, input_axes, steps, batch, bool(reverse), live)
    if not is_plain and not torch.compiler.is_dynamo_compiling():
        loop = with_rows_found(loop)
    if reset is None:
        if reset_state is not None:
            raise ValueError("reset_state: expected None, since no reset mask was given")
        return loop, carry_structure
    shape = (steps,) if batch is None else (batch, steps) if batch_first else (steps, batch)
    marks = _check_reset(reset, shape, device)
    restart = None if reset_state is None else _check_restart(reset_state, carry_structure, carries)
    return resetting(loop, marks.t() if batch_first else marks, restart), carry_structure


_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _dtype_beside(number: Any, tensors: Sequence[Tensor]) -> torch.dtype | None:
    """A float takes the dtype of the first tensor of floats."""
    floats = [_REAL.get(x.dtype, x.dtype) for x in tensors if x.is_floating_point() or x.is_complex()]
    if not floats or isinstance(number, int):
        return None
    return common_dtype(floats[0], torch.complex64) if isinstance(number, complex) else floats[0]


def _as_tensors(
    starts: list[Any], inputs: list[Tensor], is_plain: bool
) -> tuple[list[Tensor], torch.dtype | None]:
    """A number becomes a tensor with no axes. Also gives `Stepping.precision`."""
    tensors = [x for x in (*starts, *inputs) if isinstance(x, Tensor)]
    device, precision = tensors[0].device if tensors else None, None
    is_traced = torch.compiler.is_dynamo_compiling() or is_recording() or Host.current() is not None
    has_float64 = device is None or device.type in ("cpu", "cuda")
    if is_plain and not is_traced and has_float64:
        precision = common_dtype(_dtype_beside(1.0, tensors) or torch.get_default_dtype(), torch.float32)

    def as_tensor(number: Any) -> Tensor:
        dtype = numbers.exact_dtype(number) if precision else _dtype_beside(number, tensors)
        return number_on(device, number, dtype)

    return [x if isinstance(x, Tensor) else as_tensor(x) for x in starts], precision


def first_steps(loop: Loop, batched: bool) -> tuple[list[Any], Loop]:
    """Runs steps as written until each number has its form. Gives their outputs, and the rest of the loop.

    One that passes down a delay line takes a step for each place.
    """
    stepping, carries, ys, host = loop.step, loop.carries, [], Host.current()
    assert isinstance(stepping, Stepping)
    for t in range(len(stepping.unsettled)):
        inputs = [x[-1 - t if loop.reverse else t] for x in loop.inputs]
        carry, y = stepping.returned(directly if host is None else host.invoke, carries, inputs)
        leaves, before = stepping.carries.leaves_of(carry, _RETURNED, True), _forms(stepping, carries)
        kept = [at for at in stepping.unsettled if _is_number(leaves[at], stepping.precision)]
        carries = replace(stepping, numbers=stepping.unsettled).leaving(carries, carry)
        stepping = replace(stepping, numbers=kept)
        outputs, tree = flatten(y, "y")
        ys.append(tree.build([torch.stack([output]) for output in outputs]))
        have_axes = all([carries[at].ndim for at in stepping.unsettled])  # noqa: C419
        if have_axes or _forms(stepping, carries) == before or t + 1 == loop.steps:
            break
    batch = loop.batch
    if batch is None and batched:
        batch = next((carry.shape[0] for carry in carries if carry.ndim), None)
    return ys, loop.during(len(ys), loop.steps)._replace(
        step=replace(stepping, unsettled=()),
        carries=carries,
        carry_axes=tuple([_axis_of_size(carry, batch) for carry in carries]),
        batch=batch,
    )


def _is_number(leaf: Any, precision: torch.dtype | None) -> bool:
    if not isinstance(leaf, Tensor):
        return True
    return not leaf.ndim if precision is None else numbers.exact_of(leaf) is not None


def _forms(stepping: Stepping, carries: Sequence[Tensor]) -> list[Any]:
    return [(carries[at].ndim, carries[at].dtype, at in stepping.numbers) for at in stepping.unsettled]


def _batch_size(
    carries: list[Tensor],
    inputs: list[Tensor],
    carry_names: list[str],
    input_names: list[str],
    batch_first: bool,
) -> tuple[int | None, str | None]:
    """The size that the carries and the inputs share, and `Stepping.mismatch`.

    A tensor that lacks it is the same for all rows.
    """
    with_axes = [(name, carry) for name, carry in zip(carry_names, carries, strict=True) if carry.ndim]
    with_rows = [(name, x) for name, x in zip(input_names, inputs, strict=True) if x.ndim > 1]
    if not with_axes or not with_rows:
        size = with_axes[0][1].shape[0] if with_axes else with_rows[0][1].shape[1] if with_rows else None
        return size, None
    for axis in range(max([carry.ndim for _, carry in with_axes])):
        for _, x in with_rows:
            if any([carry.ndim > axis and carry.shape[axis] == x.shape[1] for _, carry in with_axes]):  # noqa: C419
                return x.shape[1], None
    (first_name, first), (name, x) = with_axes[0], with_rows[0]
    return first.shape[0], (
        f"{name}: expected size {first.shape[0]} on its batch axis, {int(not batch_first)}, "
        f"as {first_name} has, got {x.shape[1]}.{_NO_BATCH * (first.ndim < 2)}"
    )


def _axis_of_size(tensor: Tensor, batch: int | None) -> int | None:
    for axis, size in enumerate(tensor.shape if batch is not None else ()):
        if size == batch:
            return axis
    return None


def _require_rows(names: list[str], carries: list[Tensor], axes: Axes, batch: int) -> None:
    for name, carry, axis in zip(names, carries, axes, strict=True):
        if axis is None:
            raise ValueError(
                f"{name}: expected an axis of the batch's size, {batch}, since lengths and reset "
                f"treat each row apart, got shape {tuple(carry.shape)}"
            )


def _check_restart(reset_state: Any, structure: Structure, carries: list[Tensor]) -> list[Tensor]:
    restart = structure.leaves_of(reset_state, "reset_state")
    for name, old, new in zip(structure.names("reset_state"), carries, restart, strict=True):
        if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
            raise ValueError(
                f"{name}: expected {describe(old)} on {old.device}, like init, "
                f"got {describe(new)} on {new.device}"
            )
    return restart


def _count_steps(steps: int | None, time_axes: list[tuple[str, Tensor, int]]) -> int:
    if steps is not None:
        if type(steps) not in (int, torch.SymInt):  # Taking the index of a compiler's symbol would fix it.
            if isinstance(steps, bool) or not hasattr(steps, "__index__"):
                raise TypeError(f"steps: expected an integer, got {describe(steps)}")
            steps = operator.index(steps)
        if steps < 0:
            raise ValueError(f"steps: expected zero or more, got {steps}")
    if not time_axes:
        if steps is None:
            raise ValueError("steps: expected the number of steps, since there are no xs, got None")
        return steps
    first_name, first, first_axis = time_axes[0]
    for name, tensor, axis in time_axes:
        if not tensor.ndim:
            raise ValueError(f"{name}: expected time as axis 0, got shape ().")
        if tensor.shape[axis] != first.shape[first_axis]:
            raise ValueError(
                f"{name}: expected size {first.shape[first_axis]} on its time axis, {axis}, "
                f"as {first_name} has, got shape {tuple(tensor.shape)}."
            )
    length = first.shape[first_axis]
    if steps is not None and steps != length:
        raise ValueError(f"steps: expected None or the length of xs, {length}, got {steps}")
    return length


def _check_reset(reset: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(reset, Tensor):
        raise TypeError(f"reset: expected a tensor of shape {shape}, got {describe(reset)}")
    if reset.shape != shape:
        raise ValueError(
            f"reset: expected shape {shape}, a mark for each step and row, got {tuple(reset.shape)}"
        )
    return on_device(reset if reset.dtype is torch.bool else reset != 0, device)
