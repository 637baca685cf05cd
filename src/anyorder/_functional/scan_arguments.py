"""Checks the arguments of `scan`, and what its step returns."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyorder._functional.devices import on_device
from anyorder._functional.lengths import Lengths, live_steps
from anyorder._functional.loop import Masks
from anyorder._functional.precision import autocast_dtype
from anyorder._frontend.trees import Structure, describe, flatten


@dataclass
class Problem:
    """One call of `scan`, with its trees taken apart. `batch` is None if there is no batch axis."""

    step: Callable[[Any, Any], Any]
    carries: list[Tensor]
    carry_structure: Structure
    inputs: list[Tensor]
    input_structure: Structure
    steps: int
    batch: int | None
    device: torch.device
    reverse: bool
    masks: Masks

    @property
    def autocast(self) -> torch.dtype | None:
        return autocast_dtype((self.carries or self.inputs)[0])

    def take_step(self, carries: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Tensor], Any]:
        """Returns the next carries, checked against the initial ones, and y."""
        result = self.step(self.carry_structure.build(carries), self.input_structure.build(inputs))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"step: expected it to return a pair (carry, y), got {describe(result)}")
        leaving = self.carry_structure.leaves_of(result[0], "the carry that step returned")
        for position, (old, new) in enumerate(zip(self.carries, leaving, strict=True)):
            if (
                new.dtype != old.dtype
                and self.autocast is not None
                and new.is_floating_point()
                and old.is_floating_point()
            ):
                new = leaving[position] = new.to(old.dtype)
            if new.shape != old.shape or new.dtype != old.dtype:
                name = self.carry_structure.names("carry")[position]
                raise ValueError(
                    f"{name} enters the step as {describe(old)} but leaves it as {describe(new)}. "
                    "A carry keeps its shape and dtype throughout: change the step, or start init that way."
                )
        return leaving, result[1]


def check_arguments(
    step: Any,
    init: Any,
    xs: Any,
    steps: int | None,
    batched: bool,
    reverse: bool,
    lengths: Lengths | None,
    reset: Any,
    reset_state: Any,
) -> Problem:
    if not callable(step):
        raise TypeError(f"step: expected a function of (carry, x), got {describe(step)}")
    carries, carry_structure = flatten(init, "init")
    inputs, input_structure = flatten(xs, "xs")
    named = list(
        zip(carry_structure.names("init") + input_structure.names("xs"), carries + inputs, strict=True)
    )
    if not named:
        raise ValueError("init and xs: expected at least one tensor between them, got none")
    device = named[0][1].device
    for name, tensor in named:
        if tensor.device != device:
            raise ValueError(f"{name}: expected device {device}, like {named[0][0]}, got {tensor.device}")

    named_carries, named_inputs = named[: len(carries)], named[len(carries) :]
    steps = _count_steps(steps, [(name, x, 0) for name, x in named_inputs])
    batch = None
    if batched:
        axes = [(name, carry, 0) for name, carry in named_carries] + [
            (name, x, 1) for name, x in named_inputs
        ]
        batch = _common_size(axes, "batch", " Pass batched=False if there is no batch axis.")

    live = None
    if lengths is not None:
        live = live_steps(lengths, steps, batch, device)
        live = live if batched else live[:, 0]
    if reset is not None:
        reset = _check_reset(reset, (steps,) if batch is None else (steps, batch), device)
    restart = None
    if reset_state is not None:
        if reset is None:
            raise ValueError("reset_state: expected None, since no reset mask was given")
        restart = carry_structure.leaves_of(reset_state, "reset_state")
        for name, old, new in zip(carry_structure.names("reset_state"), carries, restart, strict=True):
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, device):
                raise ValueError(
                    f"{name}: expected {describe(old)} on {device}, like init, "
                    f"got {describe(new)} on {new.device}"
                )
    masks = Masks(live, reset, restart)
    return Problem(
        step, carries, carry_structure, inputs, input_structure, steps, batch, device, bool(reverse), masks
    )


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
    length = _common_size(time_axes, "time", "")
    if steps is not None and steps != length:
        raise ValueError(f"steps: expected None or the length of xs, {length}, got {steps}")
    return length


def _common_size(axes: list[tuple[str, Tensor, int]], what: str, remedy: str) -> int:
    first_name, first, first_axis = axes[0]
    for name, tensor, axis in axes:
        if tensor.ndim <= axis:
            raise ValueError(
                f"{name}: expected {what} as axis {axis}, got shape {tuple(tensor.shape)}.{remedy}"
            )
        if tensor.shape[axis] != first.shape[first_axis]:
            raise ValueError(
                f"{name}: expected size {first.shape[first_axis]} on its {what} axis, {axis}, "
                f"as {first_name} has, got shape {tuple(tensor.shape)}.{remedy}"
            )
    return first.shape[first_axis]


def _check_reset(reset: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(reset, Tensor):
        raise TypeError(f"reset: expected a tensor of shape {shape}, got {describe(reset)}")
    if reset.shape != shape:
        raise ValueError(
            f"reset: expected shape {shape}, a mark for each step and row, got {tuple(reset.shape)}"
        )
    return on_device(reset, device)
