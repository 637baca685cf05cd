"""Where each result of a launch goes. These are data: a real object is named by its place in `values`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops.deferred import Column, Deferred, laid_out
from anyorder._loops.operands import Call, Slices
from anyorder._loops.places import Place
from anyorder._loops.values import container, folded, leaves_of
from anyorder._lowering.layouts import Order


class Launched(NamedTuple):
    """`steps` gives the step in each row of a stacked result, and so the row of each step.

    `lists` are those that have been made of results. `orders` has, by result, how each step's lay in memory.
    """

    call: Call
    results: Sequence[Tensor]
    steps: range
    lists: dict[int, list[Tensor]]
    delayed: Sequence[tuple[int, int, int]]
    orders: Mapping[int, Sequence[Order]]

    def column(self, at: int, is_reversed: bool = False, final: int | None = None) -> Column:
        """Later steps read its last items from the carries, which lead back only to what they depend on."""
        rows = self.steps
        carries = {age: carry for output, age, carry in self.delayed if output == at and age <= len(rows)}
        carries |= {} if final is None else {1: final}
        lasts = {rows[-age]: self.results[carry] for age, carry in carries.items()}
        orders = self.orders.get(at, ())[:: rows.step]
        return Column(self.results[at], rows[::-1] if is_reversed else rows, lasts, orders)


class Result(NamedTuple):
    """A tensor, or with `is_number` the Python number that it holds."""

    at: int
    is_number: bool = False

    def last(self, launched: Launched, step: int) -> Any:
        return launched.results[self.at].item() if self.is_number else launched.results[self.at]

    def each(self, launched: Launched) -> Sequence[Any]:
        if self.is_number:
            return launched.results[self.at].tolist()[:: launched.steps.step]
        if self.at not in launched.lists:
            launched.lists[self.at] = launched.column(self.at).tensors()
        return launched.lists[self.at]


class Number(NamedTuple):
    formula: int

    def last(self, launched: Launched, step: int) -> Any:
        return launched.call.columns.at(self.formula, step)

    def each(self, launched: Launched) -> Sequence[Any]:
        return launched.call.columns[self.formula][: len(launched.steps)]


class Kept(NamedTuple):
    """An object of the call, or with no place a constant."""

    at: int | None
    constant: Any = None

    def last(self, launched: Launched, step: int) -> Any:
        return self.constant if self.at is None else launched.call.values[self.at]

    def each(self, launched: Launched) -> Sequence[Any]:
        return [self.last(launched, 0)] * len(launched.steps)


class Lengthened(NamedTuple):
    """The tensor `start`, with the pieces of all steps joined to it."""

    start: int
    pieces: int
    axis: int
    at_front: bool

    def last(self, launched: Launched, step: int) -> Any:
        rows = launched.steps[::-1] if self.at_front else launched.steps
        pieces = Column(launched.results[self.pieces], rows).whole().movedim(0, self.axis)
        pieces = pieces.flatten(self.axis, self.axis + 1)
        if len(orders := set(launched.orders.get(self.pieces, ()))) == 1:  # `cat` may keep channels last.
            pieces = laid_out(pieces, orders.pop())
        parts = [launched.call.values[self.start], pieces]
        return torch.cat(parts[::-1] if self.at_front else parts, self.axis)


class Store(NamedTuple):
    place: Place
    template: Any

    def carry_out(self, launched: Launched, step: int, built: dict[int, Any]) -> None:
        value = folded(self.template, lambda leaf: leaf.last(launched, step), container, built)
        self.place.kind.set(launched.call.values[self.place.owner], self.place.key, value)


class Copy(NamedTuple):
    """The loop changes this tensor in place."""

    at: int
    result: int

    def carry_out(self, launched: Launched) -> None:
        tensor, value = launched.call.values[self.at], launched.results[self.result]
        is_plain = not (_torch.transforms_active() or _torch.forward_mode_active())
        # Batch norm does not count its changes to statistics. The step that follows counts any others.
        has_history = tensor.requires_grad or value.requires_grad
        (tensor.data if is_plain and not has_history else tensor).copy_(value)


def _last_writes(columns: Sequence[Sequence[int]]) -> list[tuple[list[int], list[int]]]:
    """For each write, the positions at which it is the last, and its steps there."""
    last = {
        at: (write, step)
        for step, row in enumerate(zip(*columns, strict=True))
        for write, at in enumerate(row)
    }
    found: list[tuple[list[int], list[int]]] = [([], []) for _ in columns]
    for at, (write, step) in last.items():
        found[write][0].append(at)
        found[write][1].append(step)
    return found


class Slots(NamedTuple):
    """Slices of a tensor. Each write is the formula of a position, and a result."""

    target: Slices
    writes: tuple[tuple[int, int], ...]

    def carry_out(self, launched: Launched) -> None:
        call, steps = launched.call, launched.steps
        positions = call.positions(self.writes[0][0], steps)
        if len(self.writes) == 1 and isinstance(positions, range):
            stacked, is_falling = launched.results[self.writes[0][1]], positions.step < 0
            target = call.along(self.target.view(call), positions[::-1] if is_falling else positions)
            target.copy_(stacked.flip(0) if is_falling else stacked)
            return
        derived = call.columns.derived
        if (self, steps) not in derived:
            derived[self, steps] = _last_writes([call.columns[at][: len(steps)] for at, _ in self.writes])
        for (_, result), (places, chosen) in zip(self.writes, derived[self, steps], strict=True):
            if places:
                rows = call.along(launched.results[result], [launched.steps[step] for step in chosen])
                self.target.view(call)[call.as_index(places)] = rows


class Items(NamedTuple):
    """Items of a list, which gains `added` at each step. Each write is a position's formula, and a template.

    A list that is joined with `+` goes to its `place`. One whose variable is in `cell` may be deferred, and
    `final` is then the result, if any, that is the last step's item.
    """

    at: int
    is_backwards: bool
    added: int
    writes: tuple[tuple[int, Any], ...]
    place: Place | None
    cell: int | None
    final: int | None

    def carry_out(self, launched: Launched, built: list[dict[int, Any]]) -> None:
        call, count = launched.call, len(launched.steps)
        real = call.values[self.at]
        positions = [call.positions(formula, range(count)) for formula, _ in self.writes]
        if self.cell is not None and isinstance(positions[0], range) and abs(positions[0].step) == 1:
            call.values[self.cell].cell_contents = self._deferred(launched, real, positions[0])
            return
        items = real.made() if type(real) is Deferred else real if self.place is None else list(real)
        columns = [self._each(template, launched, built) for _, template in self.writes]
        if len(columns) == self.added == 1:
            new = columns[0]
        else:
            oldest_first = items[:: -1 if self.is_backwards else 1] + [None] * (self.added * count)
            for step in range(count):
                for where, column in zip(positions, columns, strict=True):
                    oldest_first[where[step]] = column[step]
            items[:], new = oldest_first[:: -1 if self.is_backwards else 1], []
        items[slice(0) if self.is_backwards else slice(len(items), None)] = new[
            :: -1 if self.is_backwards else 1
        ]
        if self.place is not None:
            self.place.kind.set(call.values[self.place.owner], self.place.key, type(real)(items))

    def _deferred(self, launched: Launched, real: Any, positions: range) -> Deferred:
        items, rows = real if type(real) is Deferred else Deferred([real]), launched.steps
        is_reversed = (positions.step < 0) != self.is_backwards
        column = launched.column(self.writes[0][1].at, is_reversed, self.final)
        start = min(positions[0], positions[-1])
        start = max(len(items) - start - len(rows), 0) if self.is_backwards else start
        items.splice(start, start if self.added else start + len(rows), column)
        return items

    @staticmethod
    def _each(template: Any, launched: Launched, built: list[dict[int, Any]]) -> Sequence[Any]:
        if hasattr(template, "each"):
            return template.each(launched)  # type: ignore[no-any-return]
        columns = {id(leaf): leaf.each(launched) for leaf in leaves_of(template)}
        built += [{} for _ in launched.steps[len(built) :]]
        return [
            folded(template, lambda leaf, step=step: columns[id(leaf)][step], container, done)  # type: ignore[misc]
            for step, done in enumerate(built)
        ]


class Ring(NamedTuple):
    """A list that was one carry."""

    at: int
    result: int

    def carry_out(self, launched: Launched) -> None:
        stacked, items = launched.results[self.result], launched.call.values[self.at]
        items[:] = Column(stacked, range(len(stacked))).tensors()
