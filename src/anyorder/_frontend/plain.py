"""The plain Python loop, with padding: what a scan means, and what an unfusable step gets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._frontend.corrections import Correcting, may_be_differentiated
from anyorder._frontend.loop import Axes, Invoke, Loop, directly, select_rows
from anyorder._frontend.recording.following import Follower
from anyorder._frontend.trees import Structure, flatten

Results = tuple[list[Tensor], list[Tensor], Structure]  # The final carries, the stacked ys, and their tree.


def run_plainly(
    loop: Loop, invoke: Invoke = directly, after_first: Callable[[], None] = lambda: None
) -> Results:
    """`after_first` may warn: by then a mistake in the step has raised its own error."""
    if not loop.steps:  # Only a step can tell what its outputs look like.
        blanks = [x.new_zeros((1, *x.shape[1:])) for x in loop.inputs]
        copies = [carry.clone() for carry in loop.carries]
        trial = loop._replace(carries=copies, inputs=blanks, steps=1, live=None)
        _, samples, structure = run_plainly(trial, invoke, after_first)
        return [carry.clone() for carry in loop.carries], [y[:0].clone() for y in samples], structure
    is_correcting = invoke is directly and may_be_differentiated()
    take_step = _Stepper(loop, _correcting if is_correcting else invoke)
    state, slices, outputs = loop.carries, [x.unbind() for x in loop.inputs], []
    order = slice(None, None, -1 if loop.reverse else 1)
    for t in range(loop.steps)[order]:
        state, y = take_step(
            state, [steps[t] for steps in slices], None if loop.live is None else loop.live[t]
        )
        outputs.append(y)
        if len(outputs) == 1:
            after_first()
    assert take_step.structure is not None
    return (
        list(state),
        [torch.stack(parts) for parts in zip(*outputs[order], strict=True)],
        take_step.structure,
    )


def _correcting(function: Callable[..., Any], *args: Any) -> Any:
    with Correcting():
        return function(*args)


class _Stepper:
    def __init__(self, loop: Loop, invoke: Invoke) -> None:
        self._loop, self._invoke = loop, invoke
        self.structure: Structure | None = None
        self._output_axes: Axes = ()

    def __call__(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor], live: Tensor | None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        loop = self._loop
        if live is None:
            return self._step(state, inputs)
        entering = _without_padding(state, loop.carry_axes, live)
        inputs = _without_padding(inputs, loop.input_axes, live)
        if self.structure is None and loop.batch is not None:
            follower = Follower(
                loop.batch, loop.device, [*entering, *inputs], loop.carry_axes + loop.input_axes
            )
            with follower:
                leaving, outputs = self._step(entering, inputs)
            self._output_axes = tuple(map(follower.batch_axis, outputs))
        else:
            leaving, outputs = self._step(entering, inputs)
        axes = self._output_axes or (None,) * len(outputs)
        return (
            [select_rows(live, *parts) for parts in zip(loop.carry_axes, leaving, state, strict=True)],
            [select_rows(live, axis, y, torch.zeros_like(y)) for axis, y in zip(axes, outputs, strict=True)],
        )

    def _step(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        leaving, y = self._loop.step(self._invoke, state, inputs)
        self.structure = self.structure or flatten(y, "y")[1]
        return leaving, self.structure.leaves_of(y, "y")


def _without_padding(tensors: Sequence[Tensor], axes: Axes, live: Tensor) -> list[Tensor]:
    """Dead rows take a live row's values, cut from the graph.

    The step still runs on them, and a zero gradient times a NaN or an infinity there would reach the weights.
    Zeros would not do: think of x / ‖x‖.
    """
    has_rows = bool(live.ndim and len(live))
    donor = live.to(torch.uint8).argmax(0, keepdim=True) if has_rows else None
    filled = []
    for tensor, axis in zip(tensors, axes, strict=True):
        spare = torch.ones_like(tensor)
        if donor is not None and axis is not None:
            spare = torch.where(live.any(), tensor.detach().index_select(axis, donor), spare)
        filled.append(select_rows(live, axis, tensor, spare))
    return filled
