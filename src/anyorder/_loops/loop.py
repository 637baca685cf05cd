"""A loop over time with its trees taken apart: what every way in hands to the front end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Calls a user's function on arguments, under a watcher if the step is being recorded.
Invoke = Callable[..., Any]
# (invoke, carries, inputs) -> (the next carries, a tree of outputs)
FlatStep = Callable[[Invoke, Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Any]]
Axes = tuple[int | None, ...]


def directly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Origin(NamedTuple):
    """All that a flat step depends on. The first root is the user's step, and the key holds no tensor."""

    roots: tuple[Any, ...]
    key: Hashable


def origin_of(step: Any) -> Origin | None:
    """A step that has none is recorded at every call."""
    return step.origin() if hasattr(step, "origin") else None


class Loop(NamedTuple):
    """The axes tell where the batch lies in each carry, and in each input at one step."""

    step: FlatStep
    carries: Sequence[Tensor]
    inputs: Sequence[Tensor]  # Time comes first.
    carry_axes: Axes
    input_axes: Axes
    steps: int
    batch: int | None  # None if nothing has a batch axis.
    reverse: bool = False
    live: Tensor | None = None  # (T, B), or (T,) with no batch. False at padding.

    @property
    def device(self) -> torch.device:
        return (*self.carries, *self.inputs)[0].device

    def during(self, start: int, stop: int) -> Loop:
        """The steps in a range, counted in the order in which they run."""
        times = slice(self.steps - stop, self.steps - start) if self.reverse else slice(start, stop)
        live = None if self.live is None else self.live[times]
        return self._replace(inputs=[x[times] for x in self.inputs], steps=stop - start, live=live)


def select_rows(rows: Tensor, axis: int | None, chosen: Tensor, others: Tensor) -> Tensor:
    """`rows` is a mask of the batch. For a tensor with no batch axis, any marked row counts."""
    if rows.ndim and axis is None:
        rows = rows.any()
    elif axis is not None:
        rows = rows.view(-1, *[1] * (others.ndim - 1 - axis))
    return torch.where(rows, chosen, others)


@dataclass
class WithResets:
    """A step whose last input marks the rows whose carries first return to `restart`, or to zero.

    Backwards, the boundary comes after the marked step. So the mark waits in one more carry, which starts
    false, for the row's next live step.
    """

    step: FlatStep
    axes: Axes
    restart: Sequence[Tensor] | None
    reverse: bool

    def __call__(self, invoke: Invoke, carries: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        marks = carries[-1] if self.reverse else inputs[-1]
        fresh = self.restart or [torch.zeros_like(carry) for carry in carries[: len(self.axes)]]
        entering = [select_rows(marks, *parts) for parts in zip(self.axes, fresh, carries, strict=False)]
        leaving, y = self.step(invoke, entering, inputs[:-1])
        return [*leaving, inputs[-1]] if self.reverse else leaving, y

    def origin(self) -> Origin | None:
        inner, restart = origin_of(self.step), tuple(self.restart or ())
        return inner and Origin((*inner.roots, *restart), (inner.key, len(restart)))


def resetting(loop: Loop, marks: Tensor, restart: Sequence[Tensor] | None) -> Loop:
    """`marks` is shaped like `live`. The first carries of the new loop are the old one's."""
    axis, waiting = None if loop.batch is None else 0, [marks.new_zeros(marks.shape[1:])] * loop.reverse
    return loop._replace(
        step=WithResets(loop.step, loop.carry_axes, restart, loop.reverse),
        carries=[*loop.carries, *waiting],
        inputs=[*loop.inputs, marks],
        carry_axes=(*loop.carry_axes, *[axis] * loop.reverse),
        input_axes=(*loop.input_axes, axis),
    )
