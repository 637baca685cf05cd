"""What a `for` runs over, where any of its items can be had without making the others."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from anyorder._lowering.refusal import Unfusable

_FORWARDS = {type(iter(())), type(iter([])), type(iter(range(0)))}
_BACKWARDS = {reversed, type(reversed([]))}


class Selector(Protocol):
    """Gives what stands, in a recorded step, for the item of every step."""

    def source(self) -> Any:
        """The next of the `sources`. For a list of one number, it is that number."""

    def item_of(self, items: Any, position: Any) -> Any: ...

    def slice_of(self, tensor: Tensor, axis: int, position: Any, width: int | None) -> Any: ...


class Items:
    """A list, tuple or array, and the base of the others. `written` makes the real iterable."""

    is_shown = False  # A progress bar counts the items, so the real iterable must give each in turn.

    def __init__(self, items: Any, written: Callable[[], Any] | None = None) -> None:
        self._items = items
        self.written = written or (lambda: items)
        self.is_listed = type(items) in (list, tuple)

    def __len__(self) -> int:
        return len(self._items)

    def at(self, position: int) -> Any:
        return self._items[position]

    def sources(self, found: list[Any]) -> Hashable:
        """Adds what the items come from, and gives all else that `each` depends on."""
        found.append(self._items)
        return None

    def each(self, selector: Selector, position: Any) -> Any:
        return selector.item_of(selector.source(), position)

    def left(self, done: int) -> tuple[Items, range]:
        """The items of the steps to come, and their positions."""
        return self, range(done, len(self))

    def take(self, start: int, stop: int) -> Iterator[Any]:
        """The items for steps that run as written. Those that no call asks for were launched."""
        return map(self.at, range(start, min(stop, len(self))))

    def after(self, count: int) -> Iterator[Any]:
        """The rest, from the real iterable."""
        return itertools.islice(self.written(), count, None)

    def is_regular(self) -> bool:
        """Whether the last item is like the others."""
        return True


class Start(list[int]):
    """The first number of a range, which a plan does not depend on."""

    outlives_a_recording = True


class _Range(Items):
    def sources(self, found: list[Any]) -> Hashable:
        found.append(Start([self._items.start]))
        return int(self._items.step)

    def each(self, selector: Selector, position: Any) -> Any:
        return selector.source() + position * self._items.step


class Endless(Items):
    """The steps of a `while`."""

    def __init__(self) -> None:
        super().__init__(range(sys.maxsize), lambda: itertools.repeat(()))

    def at(self, position: int) -> Any:
        return ()

    def sources(self, found: list[Any]) -> Hashable:
        return None

    def each(self, selector: Selector, position: Any) -> Any:
        return ()

    def after(self, count: int) -> Iterator[Any]:
        return itertools.repeat(())


class _Pieces(Items):
    """A tensor's slices along an axis, which they lack if they have no `width`."""

    def __init__(self, tensor: Tensor, axis: int, width: int | None, written: Callable[[], Any]) -> None:
        super().__init__(tensor, written)
        self._axis, self._width, self._size = axis, width, tensor.shape[axis]

    def __len__(self) -> int:
        return -(-self._size // (self._width or 1))

    def at(self, position: int) -> Any:
        if self._width is None and not torch.is_grad_enabled():
            return self._items.select(self._axis, position)
        start, width = position * (self._width or 1), self._width or 1
        piece = self._items.narrow(self._axis, start, min(width, self._size - start))
        # Autograd tells these views from others, and forbids changing them.
        return (piece.unbind(self._axis) if self._width is None else piece.split(width, self._axis))[0]

    def sources(self, found: list[Any]) -> Hashable:
        found.append(self._items)
        return self._axis, self._width

    def each(self, selector: Selector, position: Any) -> Any:
        return selector.slice_of(selector.source(), self._axis, position * (self._width or 1), self._width)

    def is_regular(self) -> bool:
        return not self._size % (self._width or 1)


class _Zipped(Items):
    def __init__(self, parts: list[Items], written: Callable[[], Any] | None) -> None:
        super().__init__(parts, written)
        self.is_shown = any(part.is_shown for part in parts)

    def __len__(self) -> int:
        return min(map(len, self._items))

    def at(self, position: int) -> Any:
        return tuple([part.at(position) for part in self._items])

    def sources(self, found: list[Any]) -> Hashable:
        return "zip", *[part.sources(found) for part in self._items]

    def each(self, selector: Selector, position: Any) -> Any:
        return tuple([part.each(selector, position) for part in self._items])


class _Chosen(Items):
    """Some of another's items, in either direction."""

    def __init__(self, items: Items, chosen: range, written: Callable[[], Any] | None = None) -> None:
        super().__init__(items, written)
        self._chosen, self.is_shown = _Range(chosen), items.is_shown

    def __len__(self) -> int:
        return len(self._chosen)

    def at(self, position: int) -> Any:
        return self._items.at(self._chosen.at(position))

    def sources(self, found: list[Any]) -> Hashable:
        return "chosen", self._chosen.sources(found), self._items.sources(found)

    def each(self, selector: Selector, position: Any) -> Any:
        return self._items.each(selector, self._chosen.each(selector, position))


class _Paced(Items):
    """Others can see how far the real iterator has come, so it moves on as the steps are taken."""

    def __init__(self, items: Items, iterator: Iterator[Any]) -> None:
        super().__init__(items, lambda: iterator)
        self._taken = 0

    def at(self, position: int) -> Any:
        return self._items.at(position)

    def left(self, done: int) -> tuple[Items, range]:
        return self._items, range(done, len(self))

    def take(self, start: int, stop: int) -> Iterator[Any]:
        passed, self._taken = self._taken, min(stop, len(self))
        return itertools.islice(self.written(), start - passed, stop - passed)

    def after(self, count: int) -> Iterator[Any]:
        return itertools.islice(self.written(), count - self._taken, None)


class _Begun(_Paced):
    """What an iterator has left. `outer` is that iterator, or that of a progress bar round it."""

    def __init__(self, items: Items, iterator: Iterator[Any], outer: Iterator[Any]) -> None:
        super().__init__(items, outer)
        self._size, self._iterator = len(items), iterator
        self._first = items.at(0) if self._size else None  # A step may empty the list.

    def __len__(self) -> int:
        return self._size

    def at(self, position: int) -> Any:
        return self._items.at(position) if position else self._first

    def left(self, done: int) -> tuple[Items, range]:
        left = _left_in(self._iterator, set())
        if left is None or len(left) != self._size - self._taken:
            raise Unfusable("advances the iterator that the loop runs over", "select by the index")
        return left, range(done - self._taken, len(left))


def _listed(items: Any) -> Items:
    return _Range(items) if type(items) is range else Items(items)


def _left_in(iterator: Any, seen: set[int]) -> Items | None:
    """Python's own iterators tell a pickle what they run over, and how far they have come."""
    cls = type(iterator)
    if cls not in {zip, enumerate, *_FORWARDS, *_BACKWARDS} or id(iterator) in seen:
        return None
    seen.add(id(iterator))
    _, sources, *state = iterator.__reduce__()
    if cls is zip or cls is enumerate:
        parts = [_left_in(source, seen) for source in (sources if cls is zip else sources[:1])]
        if None in parts:
            return None
        return _zip(None, *parts) if cls is zip else _enumerate(None, parts[0], sources[1])
    if type(sources[0]) not in (range, list, tuple):
        return None
    at, everything = next(iter(state), None), range(len(sources[0]))
    if cls in _BACKWARDS:
        return _Chosen(_listed(sources[0]), everything[at::-1] if at in everything else range(0))
    return _Chosen(_listed(sources[0]), everything[at:])


def is_progress_bar(value: Any) -> bool:
    """One of tqdm's own classes, each of which gives the items of its `iterable`."""
    cls = type(value)
    return str(cls.__module__).startswith("tqdm.") and issubclass(cls, sys.modules["tqdm.std"].tqdm)


def steps_of(iterable: Any) -> Items | None:
    """For the whole of what a `for` runs over."""
    items = items_in(iterable)
    if items is not None:
        return _Paced(items, iter(items.written())) if items.is_shown else items
    iterator = iterable.iterable if is_progress_bar(iterable) else iterable
    items = _left_in(iterator, set())
    return None if items is None else _Begun(items, iterator, iter(iterable))


def items_in(iterable: Any) -> Items | None:
    if isinstance(iterable, Items):
        return iterable
    cls = type(iterable)
    if cls in (range, list, tuple) or (cls is np.ndarray and iterable.ndim == 1):
        return _listed(iterable)
    if is_progress_bar(iterable):
        items = items_in(iterable.iterable)
        if items is not None:
            items.written, items.is_shown = lambda: iterable, True
        return items
    return _Pieces(iterable, 0, None, lambda: iterable) if _is_sliceable(iterable, 0) else None


def as_written(iterable: Any) -> Any:
    return iterable.written() if isinstance(iterable, Items) else iterable


def called(callee: Any, adapt: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a call in the head of a `for`."""

    def written() -> Any:
        return adapt(callee)(*map(as_written, args), **kwargs)

    function, given = callee, args
    if type(callee) in (BuiltinMethodType, MethodType) and isinstance(callee.__self__, Tensor):
        function, given = getattr(Tensor, callee.__name__, None), (callee.__self__, *args)
    make = next((make for known, make in _MAKERS if known is function), None)
    try:
        items = make and make(written, *given, **kwargs)
    except TypeError:  # The arguments do not fit, and the real call says how.
        items = None
    return written() if items is None else items


def _is_sliceable(tensor: Any, axis: Any) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and type(axis) is int and -tensor.ndim <= axis < tensor.ndim


def _unbind(written: Any, tensor: Any, /, dim: Any = 0) -> Items | None:
    return _Pieces(tensor, dim % tensor.ndim, None, written) if _is_sliceable(tensor, dim) else None


def _split(written: Any, tensor: Any, width: Any, /, dim: Any = 0, *, counts: bool = False) -> Items | None:
    if not _is_sliceable(tensor, dim) or type(width) is not int or width < 1 or not tensor.shape[dim]:
        return None
    return _Pieces(tensor, dim % tensor.ndim, -(-tensor.shape[dim] // width) if counts else width, written)


def _zip(written: Any, /, *iterables: Any, strict: Any = False) -> Items | None:
    parts = [part for part in map(items_in, iterables) if part is not None]
    if not parts or len(parts) < len(iterables) or (strict and len(set(map(len, parts))) > 1):
        return None
    return _Zipped(parts, written)


def _enumerate(written: Any, iterable: Any, /, start: Any = 0) -> Items | None:
    items = items_in(iterable)
    if items is None or type(start) is not int:
        return None
    return _Zipped([_Range(range(start, start + 2**62)), items], written)


def _reversed(written: Any, iterable: Any, /) -> Items | None:
    items = items_in(iterable)
    if (
        items is None
        or items.is_shown
        or isinstance(items, (_Zipped, _Chosen))
        or isinstance(iterable, Tensor)
    ):
        return items_in(reversed(iterable)) if isinstance(iterable, Tensor) else None  # That is a copy.
    return _Chosen(items, range(len(items))[::-1], written) if items.is_regular() else None


def _count(written: Any, /, start: Any = 0, step: Any = 1) -> Items | None:
    if type(start) is not int or type(step) is not int or not step:
        return None
    return _Chosen(_Range(range(start, start + step * 2**62, step)), range(2**62), written)


def _islice(written: Any, iterable: Any, /, *ends: Any) -> Items | None:
    items, chosen = items_in(iterable), slice(*ends)
    are_valid = all(end is None or (type(end) is int and 0 <= end <= sys.maxsize) for end in ends)
    if items is None or not are_valid or chosen.step == 0:
        return None
    return _Chosen(items, range(len(items))[chosen], written)


def _pairwise(written: Any, iterable: Any, /) -> Items | None:
    """The real one reads each item once, so it would not see a later change to a list or an array."""
    items = items_in(iterable) if type(iterable) in (range, tuple, Tensor) else None
    if items is None:
        return None
    positions = range(len(items))
    return _Zipped([_Chosen(items, positions[:-1]), _Chosen(items, positions[1:])], written)


_MAKERS: tuple[tuple[Any, Callable[..., Items | None]], ...] = (
    *((zip, _zip), (enumerate, _enumerate), (reversed, _reversed)),
    *((itertools.count, _count), (itertools.islice, _islice), (itertools.pairwise, _pairwise)),
    *[(owner.unbind, _unbind) for owner in (torch, Tensor)],
    *[(owner.split, _split) for owner in (torch, Tensor)],
    *[(owner.chunk, functools.partial(_split, counts=True)) for owner in (torch, Tensor)],
)
