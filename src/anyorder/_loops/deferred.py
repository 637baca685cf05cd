"""A list of outputs whose tensors are made only if it is put to another use than being stacked or joined."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._loops.probes import watch_for_probes
from anyorder._lowering.refusal import Place
from anyorder._lowering.results import standalone
from anyorder._torch import version_of


class Column(NamedTuple):
    """One output of every step. At `pinned` steps it is a tensor that the user's code also has."""

    stacked: Tensor
    order: range  # Where each step lies in `stacked`.
    pinned: dict[int, Tensor]
    place: Place

    def tensors(self) -> list[Tensor]:
        """They are no views, so each can be changed in place."""
        made: list[Tensor] = list(torch.ops.aten.unbind_copy(self.stacked))[:: self.order.step]
        watch_for_probes(made, self.stacked, self.place)
        for step, tensor in self.pinned.items():
            made[step] = tensor
        return made


class Deferred:
    """Lives in one variable, every use of which is rewritten to ask `made`, `window` or `join`.

    If it `is_used_once`, the launch's own result can be given away.
    """

    def __init__(self, items: list[Any], column: Column, at_front: bool, is_used_once: bool) -> None:
        self._items, self._at_front, self._is_used_once = items, at_front, is_used_once
        self._column: Column | None = column
        self._versions = [version_of(tensor) for tensor in column.pinned.values()]
        self._has_gradients, self._is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def _as_in_the_loop(self) -> Iterator[None]:
        """The list may first be read under `no_grad`, and its tensors must still have their gradients."""
        with contextlib.ExitStack() as modes:
            if self._is_inference != torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(self._is_inference))
            modes.enter_context(torch.set_grad_enabled(self._has_gradients))
            yield

    def made(self) -> list[Any]:
        if self._column is not None:
            with self._as_in_the_loop():
                tensors, self._column = self._column.tensors(), None
            if self._at_front:
                self._items[:0] = tensors[::-1]
            else:
                self._items += tensors
        return self._items

    def __iadd__(self, items: Any) -> list[Any]:
        return self.made().__iadd__(items)

    def __imul__(self, count: Any) -> list[Any]:
        return self.made().__imul__(count)

    def __getitem__(self, index: Any) -> Any:
        column = self._column
        if column is not None and type(index) is int and index == (0 if self._at_front else -1):
            last = len(column.order) - 1
            if last not in column.pinned:
                with self._as_in_the_loop():
                    column.pinned[last] = column.stacked[column.order[last]].clone()
                self._versions.append(version_of(column.pinned[last]))
            return column.pinned[last]
        return self.made()[index]

    def joined(self, chosen: slice, axis: int, is_stack: bool) -> Tensor | None:
        """None if only the real list can give it."""
        column = self._column
        if column is None or self._versions != [version_of(tensor) for tensor in column.pinned.values()]:
            return None
        if self._is_inference != torch.is_inference_mode_enabled():
            return None
        stacked, count, items = column.stacked, len(column.order), self._items
        shape = stacked.shape[1:]
        if not -len(shape) - is_stack <= axis < len(shape) + is_stack or not stacked.numel():
            return None
        for item in items:
            is_alike = type(item) in (Tensor, torch.nn.Parameter) and item.layout is torch.strided
            if not is_alike or (item.shape, item.dtype, item.device) != (
                shape,
                stacked.dtype,
                stacked.device,
            ):
                return None
        if stacked.is_inference():  # In inference mode, nothing tells whether they were changed.
            for step, tensor in column.pinned.items():
                stacked[column.order[step]] = tensor
        # Counted from the oldest item: those that were there, and then the launch's.
        ages = range(len(items) + count)[:: -1 if self._at_front else 1][chosen]
        if not ages or abs(ages.step) != 1:
            return None
        low, high = min(ages[0], ages[-1]), max(ages[0], ages[-1]) + 1
        older = items[:: -1 if self._at_front else 1][low:high]
        rows = column.order[max(low - len(items), 0) : max(high - len(items), 0)][:: ages.step]
        parts: list[Tensor] = [item[None] for item in older[:: ages.step]]
        parts.insert(len(parts) if ages.step > 0 else 0, along(stacked, rows))
        axis %= len(shape) + is_stack
        if len(parts) == 1 and is_stack and not axis and self._is_used_once and not stacked.requires_grad:
            return parts[0].clone() if rows != range(count) and rows.step > 0 else parts[0].contiguous()
        whole = torch.cat([part.movedim(0, axis) for part in parts], axis).contiguous()
        return whole if is_stack else standalone(whole.flatten(axis, axis + 1))


def along(tensor: Tensor, positions: Sequence[int]) -> Tensor:
    """The tensor's slices at these places on its first axis, with no copy where they ascend evenly."""
    if not isinstance(positions, range):
        return tensor.index_select(0, torch.tensor(positions, device=tensor.device))
    if positions.step < 0:
        return along(tensor, positions[::-1]).flip(0)
    if positions == range(len(tensor)):
        return tensor
    return tensor[positions.start : positions.stop : positions.step] if positions else tensor[:0]


class _Window(NamedTuple):
    whole: Deferred
    chosen: Any = slice(None)

    def __getitem__(self, chosen: Any) -> _Window:
        return _Window(self.whole, chosen)


def made(value: Any) -> Any:
    return value.made() if type(value) is Deferred else value


def window(value: Any) -> Any:
    return _Window(value) if type(value) is Deferred else value


def join(function: Any, parts: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(parts) in (Deferred, _Window):
        whole, chosen = (parts, None) if type(parts) is Deferred else parts
        axes = [*args, *kwargs.values()] or [0]
        is_known = any(
            function is known for known in (torch.stack, torch.cat, torch.concat, torch.concatenate)
        )
        if is_known and set(kwargs) <= {"dim", "axis"} and list(map(type, axes)) == [int]:
            result = whole.joined(chosen or slice(None), axes[0], function is torch.stack)
            if result is not None:
                return result
        parts = whole.made() if chosen is None else whole.made()[chosen]
    return function(parts, *args, **kwargs)
