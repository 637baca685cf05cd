"""Where each operand of a launch comes from. These are data: a tensor is named by its place in `values`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops.deferred import with_axes_in
from anyorder._loops.formulas import NUMBERS, Columns, evenly
from anyorder._loops.verdicts import MayRaise
from anyorder._lowering.devices import keep_for_graphs
from anyorder._lowering.tape import Spec


class Call(NamedTuple):
    """What one call of a loop gives its plan."""

    values: Sequence[Any]
    columns: Columns
    device: torch.device

    def positions(self, formula: int, steps: range) -> Sequence[int]:
        """At those steps, which may run backwards."""
        derived = self.columns.derived
        if (formula, steps) not in derived:
            derived[formula, steps] = evenly(during(self.columns[formula], steps))
        return derived[formula, steps]  # type: ignore[no-any-return]

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A tensor of the columns' numbers, which nobody may change. It is copied from the host only once."""
        if _torch.is_recording():
            return make().to(self.device)
        derived, key = self.columns.derived, (key, self.device)
        if key not in derived:
            with _torch.undisturbed():
                derived[key] = make().to(self.device)
        keep_for_graphs(derived[key], self.device)
        return derived[key]  # type: ignore[no-any-return]

    def as_index(self, positions: Sequence[int]) -> Tensor:
        return self.constant(("index", *positions), lambda: torch.tensor(positions, device="cpu"))

    def along(self, tensor: Tensor, positions: Sequence[int]) -> Tensor:
        """The tensor's slices at these places on its first axis, with no copy where they ascend evenly."""
        if not isinstance(positions, range):
            select = _Selected.apply if _needs_only_backward([tensor]) else torch.index_select
            return _slices_like(select(tensor, 0, self.as_index(positions)), tensor.detach()[0])
        if positions.step < 0:
            return self.along(tensor, positions[::-1]).flip(0)
        if positions == range(len(tensor)):
            return tensor
        return tensor[positions.start : positions.stop : positions.step]


class _Selected(torch.autograd.Function):
    """`index_select`, which saves nothing that a backward frees. Neither do the selections of a loop."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: int, index: Tensor) -> Tensor:
        ctx.shape, ctx.axis, ctx.index = tensor.shape, axis, index
        ctx.set_materialize_grads(False)
        return tensor.index_select(axis, index)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if g is None else g.new_zeros(ctx.shape).index_add(ctx.axis, ctx.index, g), None, None


class _StackedApart(torch.autograd.Function):
    """`torch.stack`, whose gradients are no views of one tensor, so that each may be changed in place."""

    @staticmethod
    def forward(ctx: Any, *items: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.stack(items)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if g is None else tuple(map(Tensor.clone, g.unbind()))


def _needs_only_backward(tensors: Sequence[Tensor]) -> bool:
    is_transformed = _torch.transforms_active() or _torch.forward_mode_active()
    return not is_transformed and any(x.requires_grad for x in tensors)


def _stacked(items: list[Tensor]) -> Tensor:
    distinct = dict(zip(map(Tensor.stride, items), items, strict=True))
    stack: Any = _StackedApart.apply
    stacked = stack(*items) if _needs_only_backward(items) else torch.stack(items)
    return functools.reduce(_slices_like, distinct.values(), stacked)


def _slices_like(copy: Tensor, item: Tensor) -> Tensor:
    """With each slice's axes in the item's order, which decides the order in which dropout draws."""
    strides = [step for size, step in zip(item.shape, item.stride(), strict=True) if size > 1 and step]
    if strides == sorted(strides, reverse=True):
        return copy
    return with_axes_in([0, *sorted(range(1, copy.ndim), key=lambda axis: -item.stride(axis - 1))], copy)


def during(column: Sequence[Any], steps: range) -> Sequence[Any]:
    if steps.step > 0:
        return column[steps.start : steps.stop]
    return column[steps.stop + 1 : steps.start + 1][::-1]


class Held(NamedTuple):
    """With `is_copied`, the loop goes on to change it in place, which must not reach what a launch saves."""

    at: int
    is_copied: bool = False

    def make(self, call: Call, steps: range) -> Any:
        return call.values[self.at].clone() if self.is_copied else call.values[self.at]


class Blank(NamedTuple):
    """The start of a carry that no step reads."""

    spec: Spec

    def make(self, call: Call, steps: range) -> Tensor:
        return torch.zeros(self.spec.shape or (), dtype=self.spec.dtype, device=call.device)


class Numbers(NamedTuple):
    """One formula, or a vector of them. If it `is_start`, only the first step's value is wanted."""

    formulas: int | tuple[int, ...]
    dtype: torch.dtype
    is_start: bool = False

    def make(self, call: Call, steps: range) -> Tensor:
        steps = range(1) if self.is_start else steps
        numbers = call.constant(
            (self, steps), lambda: torch.from_numpy(self._array(call.columns, steps)).to(self.dtype)
        ).clone()
        return numbers[0] if self.is_start else numbers

    def _array(self, columns: Columns, steps: range) -> Any:
        is_one, dtype = isinstance(self.formulas, int), self.dtype
        formulas: Any = [self.formulas] if is_one else self.formulas
        numbers = np.array([during(columns[each], steps) for each in formulas])
        is_whole = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
        limits = torch.iinfo(dtype) if is_whole else None
        if numbers.dtype == object or (
            limits and not limits.min <= numbers.min().item() <= numbers.max().item() <= limits.max
        ):
            raise MayRaise(f"has a number that a {dtype} tensor cannot hold")
        return numbers[0] if is_one else np.ascontiguousarray(numbers.T)


class Slices(NamedTuple):
    """A tensor's slices along an axis, which they lack if they have no `width`.

    `fixed` are the axes, last first, on which one item is selected, each with its formula. `axis` is counted
    without them.
    """

    at: int
    fixed: tuple[tuple[int, int], ...]
    axis: int
    width: int | None

    def view(self, call: Call) -> Tensor:
        """With the place of each slice first."""
        tensor, axis, width = call.values[self.at], self.axis, self.width
        for other, formula in self.fixed:
            tensor = tensor.select(other, call.columns.at(formula, 0))
        if width is None:
            return tensor.movedim(axis, 0) if axis else tensor  # type: ignore[no-any-return]
        windows: Tensor = tensor.unsqueeze(-1) if width == 1 else tensor.unfold(axis, width, 1)
        return windows.movedim(axis, 0).movedim(-1, axis + 1)

    def take(self, call: Call, positions: Sequence[int]) -> Tensor:
        return call.along(self.view(call), positions)

    def one(self, call: Call, position: int) -> Tensor:
        return self.view(call)[position]


class Members(NamedTuple):
    """The tensors at one `path` in the items of a list. One that grows at its front counts backwards."""

    at: int
    path: tuple[int, ...]
    is_backwards: bool

    def take(self, call: Call, positions: Sequence[int]) -> Tensor:
        items = items_at(call.values[self.at], positions, self.is_backwards)
        for at in self.path:
            items = list(map(operator.itemgetter(at), items))
        return _stacked(items)

    def one(self, call: Call, position: int) -> Tensor:
        (item,) = items_at(call.values[self.at], [position], self.is_backwards)
        return member_of(item, *self.path)  # type: ignore[no-any-return]


def member_of(item: Any, *path: int) -> Any:
    return functools.reduce(operator.getitem, path, item)


def items_at(items: Any, positions: Sequence[int], is_backwards: bool = False) -> list[Any]:
    return list(map(items.__getitem__, map(operator.invert, positions) if is_backwards else positions))


def form_of(item: Any) -> Any:
    """All that a step can tell of a list's item, short of its values. Equal for no two that are special."""
    cls = type(item)
    if issubclass(cls, Tensor):
        is_plain = item.layout is torch.strided and not item.is_nested and not vars(item)
        return (cls, item.shape, item.dtype, item.device) if is_plain else object()
    if issubclass(cls, tuple):
        return cls, *map(form_of, item)
    return cls if cls in NUMBERS or item is None else item if cls is str else object()


class Steps(NamedTuple):
    """One slice or item for each step. With `is_copied`, the loop then writes to where they lie."""

    source: Slices | Members
    position: int
    is_copied: bool = False

    def make(self, call: Call, steps: range) -> Tensor:
        taken = self.source.take(call, call.positions(self.position, steps))
        return taken.clone() if self.is_copied else taken


class Earlier(NamedTuple):
    """The start of a carry that stands for what an earlier step wrote: what is read at that `step`."""

    source: Slices | Members
    position: int
    step: int

    def make(self, call: Call, steps: range) -> Tensor:
        one = self.source.one(call, call.columns.at(self.position, self.step))
        return one.clone() if isinstance(self.source, Slices) else one


class Stacked(NamedTuple):
    """A whole list, as one carry."""

    at: int

    def make(self, call: Call, steps: range) -> Tensor:
        return _stacked(list(call.values[self.at]))


class End(NamedTuple):
    """The last slices of a tensor, as one carry."""

    at: int
    axis: int
    slices: int

    def make(self, call: Call, steps: range) -> Tensor:
        return call.values[self.at].narrow(self.axis, -self.slices, self.slices)  # type: ignore[no-any-return]


Operand = Held | Blank | Numbers | Steps | Earlier | Stacked | End


def at_first_step(operand: Operand, call: Call) -> Any:
    """It lies in memory as what that step would read."""
    if type(operand) is Steps:
        return operand.source.one(call, call.columns.at(operand.position, 0))
    return call.values[operand.at] if type(operand) is Held else operand.make(call, range(1))
