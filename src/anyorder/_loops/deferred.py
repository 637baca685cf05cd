"""A list of outputs that holds a launch's steps as one tensor, so that stacking it is one call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._lowering.layouts import Order, order_of

_IS_STACK = {
    id(each): each is torch.stack for each in (torch.stack, torch.cat, torch.concat, torch.concatenate)
}


def laid_out(tensor: Tensor, order: Order) -> Tensor:
    """It is no view, unless the tensor itself is returned."""
    return tensor.contiguous() if order is None else with_axes_in(list(order), tensor).clone()


def with_axes_in(order: list[int], tensor: Tensor) -> Tensor:
    """The same values, with the first axis of the order outermost in memory."""
    return tensor.permute(order).contiguous().permute(list(map(order.index, range(tensor.ndim))))


class Column(NamedTuple):
    """One output of many steps. `rows` are where the items lie in `stacked`.

    The `lasts` are rows that are also tensors by themselves, since later steps are going to read them.
    `orders` tells how each row is to lie in memory, unless all are contiguous.
    """

    stacked: Tensor
    rows: range
    lasts: Mapping[int, Tensor] = MappingProxyType({})
    orders: Sequence[Order] = ()

    def tensors(self) -> list[Tensor]:
        """They share no memory, so each can be changed in place."""
        with self._as_in_the_loop():
            made: list[Tensor] = list(torch.ops.aten.unbind_copy(self.stacked))
            made = list(map(laid_out, made, self.orders)) if self.orders else made
            made = [self.lasts.get(row, each) for row, each in enumerate(made)] if self.lasts else made
        return [made[row] for row in self.rows]

    def one(self, at: int) -> Tensor:
        if self.rows[at] in self.lasts:
            return self.lasts[self.rows[at]]
        with self._as_in_the_loop():
            row = self.rows[at]
            return laid_out(self.stacked[row].clone(), self.orders[row] if self.orders else None)

    def whole(self) -> Tensor:
        rows = self.rows if self.rows.step > 0 else self.rows[::-1]
        part = self.stacked if len(rows) == len(self.stacked) else self.stacked[rows[0] : rows[-1] + 1]
        return part if self.rows.step > 0 else part.flip(0)

    @contextlib.contextmanager
    def _as_in_the_loop(self) -> Iterator[None]:
        """The list may first be read under `no_grad`, and its tensors must still have their gradients."""
        with contextlib.ExitStack() as modes:
            if self.stacked.is_inference() != torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(self.stacked.is_inference()))
            modes.enter_context(torch.enable_grad())
            yield


def _length(part: Any) -> int:
    return len(part.rows if type(part) is Column else part)


class Deferred:
    """Its `parts` are columns and real lists.

    It lives in one local variable, whose function is known to use it only in ways that these methods serve
    without making the tensors. Anything else, such as a debugger, still gets the right values.
    """

    outlives_a_recording = True

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = [part for part in parts if _length(part)]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return sum(map(_length, self.parts))

    def made(self) -> list[Any]:
        lists = [part.tensors() if type(part) is Column else part for part in self.parts]
        self.parts = [list(itertools.chain.from_iterable(lists))]
        return self.parts[0]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.made())

    def __repr__(self) -> str:
        return repr(self.made())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.made(), name)

    def _between(self, start: int, stop: int) -> list[Any]:
        found = []
        for part in self.parts:
            chosen = slice(max(start, 0), max(stop, 0))
            found.append(part._replace(rows=part.rows[chosen]) if type(part) is Column else part[chosen])
            start, stop = start - _length(part), stop - _length(part)
        return found

    def splice(self, start: int, stop: int, part: Any) -> None:
        if start == len(self):
            self.parts.append(part)
            return
        parts = [*self._between(0, start), part, *self._between(stop, len(self))]
        self.parts = [each for each in parts if _length(each)]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and type(index) is not slice:
            return self.made()[index]
        chosen: Any = range(len(self))[index]
        if type(index) is int:
            (part,) = filter(_length, self._between(chosen, chosen + 1))
            return part.one(0) if type(part) is Column else part[0]
        if not chosen or abs(chosen.step) != 1:
            return self.made()[index]
        window = Deferred(self._between(min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1))
        if chosen.step < 0:
            window.reverse()
        return window

    def __setitem__(self, index: Any, item: Any) -> None:
        if type(index) is int and -len(self) <= index < len(self):
            self.splice(index % len(self), index % len(self) + 1, [item])
        else:
            self.made()[index] = item

    def reverse(self) -> None:
        self.parts = [
            part._replace(rows=part.rows[::-1]) if type(part) is Column else part[::-1]
            for part in self.parts[::-1]
        ]

    def append(self, item: Any) -> None:
        if self.parts and type(self.parts[-1]) is list:
            self.parts[-1].append(item)
        else:
            self.parts.append([item])

    def insert(self, index: Any, item: Any) -> None:
        if type(index) is int and index == 0:
            self.parts.insert(0, [item])
        else:
            self.made().insert(index, item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Any:
        own = self._between(0, len(self))
        return Deferred([*own, items[:]]) if type(items) is list else self.made() + _real(items)

    def __radd__(self, items: Any) -> Any:
        own = self._between(0, len(self))
        return Deferred([items[:], *own]) if type(items) is list else items + self.made()

    def joined(self, axis: int, is_stack: bool) -> Tensor | None:
        """None if only the real list can give it."""
        stacked = next((part.stacked for part in self.parts if type(part) is Column), None)
        if stacked is None or not stacked.numel():
            return None
        shape, pieces = stacked.shape[1:], []
        if len(shape) + is_stack in (4, 5) and any(type(x) is Column and x.orders for x in self.parts):
            return None  # They may have channels last, and so may what joins them.
        if not -len(shape) - is_stack <= axis < len(shape) + is_stack:
            return None
        axis %= len(shape) + is_stack
        for part in self.parts:
            if type(part) is Column:
                piece = part.whole().movedim(0, axis) if axis else part.whole()
                pieces.append(piece if is_stack else piece.flatten(axis, axis + 1))
            elif all(type(item) in (Tensor, torch.nn.Parameter) for item in part):
                if any(item.shape != shape if is_stack else item.ndim != len(shape) for item in part):
                    return None
                pieces += [item.unsqueeze(axis) for item in part] if is_stack else part
            else:
                return None
        return torch.cat(pieces, axis).contiguous()


def _real(items: Any) -> Any:
    return items.made() if type(items) is Deferred else items


def join(function: Callable[..., Any], parts: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call whose name is that of a function that joins tensors."""
    if type(parts) is Deferred:
        axes = [*args, *kwargs.values()] or [0]
        is_plain = kwargs.keys() <= {"dim", "axis"} and len(axes) == 1 and type(axes[0]) is int
        result = None
        if function is sum and not args and not kwargs:
            stacked = parts.joined(0, is_stack=True)
            result = stacked.sum(0) if stacked is not None and stacked.is_floating_point() else None
            if result is not None and result.ndim > 1:  # The first term decides how a sum lies in memory.
                result = laid_out(result, order_of(parts[0]))
        elif is_plain and id(function) in _IS_STACK:
            result = parts.joined(axes[0], _IS_STACK[id(function)])
        if result is not None:
            return result
    return function(_real(parts), *args, **kwargs)
