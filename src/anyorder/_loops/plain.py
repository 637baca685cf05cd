"""The plain Python loop, with padding: what a scan means, and what an unfusable step gets."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._loops.loop import Invoke, Loop, directly, select_rows
from anyorder._loops.padding import Padding, zero_where_dead
from anyorder._lowering.axes import Placement
from anyorder._torch import is_any_autocast_enabled
from anyorder._tracing.corrections import correcting, may_be_differentiated
from anyorder._tracing.trees import Structure, flatten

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
    plain = PlainLoop(loop, invoke)
    plain.run_until(1)
    after_first()
    plain.run_until(loop.steps)
    return plain.results()


def _correcting(function: Callable[..., Any], *args: Any) -> Any:
    with correcting():
        return function(*args)


def _are_flat_tuples(ys: Sequence[Any], length: int) -> bool:
    is_even = set(map(type, ys)) == {tuple} and set(map(len, ys)) == {length}
    return is_even and set(map(type, itertools.chain.from_iterable(ys))) == {Tensor}


class PlainLoop:
    """It can pause. Outputs are stacked only at the end, since a later step may change one in place."""

    def __init__(self, loop: Loop, invoke: Invoke = directly) -> None:
        self._loop, self.carries = loop, loop.carries
        self._invoke = _correcting if invoke is directly and may_be_differentiated() else invoke
        self._padding = None if loop.live is None or loop.batch == 0 else Padding(loop)
        self._slices = [x.unbind() for x in (loop.inputs if self._padding is None else self._padding.inputs)]
        self._order = slice(None, None, -1 if loop.reverse else 1)
        self._outputs: list[list[Tensor]] = []  # For each leaf of y, its value at each step.
        self._done = 0
        self._structure: Structure | None = None
        # Autocast changes a carry's dtype, which must then be restored at every step.
        is_bare = invoke is directly and self._padding is None and not is_any_autocast_enabled()
        self._may_go_in_a_row = is_bare and hasattr(loop.step, "in_a_row")
        self._placements: list[Placement | None] = []

    def run_until(self, count: int) -> None:
        times = range(self._loop.steps)[self._order][self._done : count]
        if self._may_go_in_a_row and self._structure is not None and self._structure.is_flat and times:
            self._run_in_a_row(len(times), self._structure)
            return
        for t in times:
            inputs = [steps[t] for steps in self._slices]
            if self._padding is None:
                self.carries, outputs = self._step(self.carries, inputs)
            else:
                self.carries, outputs = self._padded_step(self._padding, t, inputs)
            self._outputs = self._outputs or [[] for _ in outputs]
            for column, output in zip(self._outputs, outputs, strict=True):
                column.append(output)
            self._done += 1

    def _run_in_a_row(self, count: int, structure: Structure) -> None:
        step: Any = self._loop.step
        columns = [steps[self._order][self._done : self._done + count] for steps in self._slices]
        self.carries, ys = step.in_a_row(self._invoke, self.carries, columns, count)
        if structure.container is Tensor and set(map(type, ys)) == {Tensor}:
            self._outputs[0] += ys
        elif structure.container is not type(None) or any(y is not None for y in ys):
            is_even = structure.container is tuple and _are_flat_tuples(ys, len(self._outputs))
            rows = ys if is_even else [structure.leaves_of(y, "y") for y in ys]
            for column, parts in zip(self._outputs, zip(*rows, strict=True), strict=True):
                column += parts
        self._done += count

    def results(self) -> Results:
        assert self._structure is not None
        stacked = [torch.stack(column[self._order]) for column in self._outputs]
        return list(self.carries), stacked, self._structure

    def _padded_step(
        self, padding: Padding, t: int, inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        loop, live, entering = self._loop, padding.live[t], padding.carries(t, self.carries)
        is_first = self._structure is None
        follower = padding.follower([*entering, *inputs], is_first)
        with follower or contextlib.nullcontext():
            leaving, outputs = self._step(entering, inputs)
        if follower and is_first:
            self._placements = list(map(follower.placement_of, outputs))
        placements = self._placements or [None] * len(outputs)
        return (
            [select_rows(live, *parts) for parts in zip(loop.carry_axes, leaving, self.carries, strict=True)],
            [zero_where_dead(live, *parts) for parts in zip(placements, outputs, strict=True)],
        )

    def _step(
        self, carries: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        leaving, y = self._loop.step(self._invoke, carries, inputs)
        self._structure = self._structure or flatten(y, "y")[1]
        return leaving, self._structure.leaves_of(y, "y")
