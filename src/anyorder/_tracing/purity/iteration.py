"""Iterators that native code may advance."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from types import WrapperDescriptorType
from typing import TYPE_CHECKING, Any

from anyorder._tracing.purity.calls import call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import natively, throw
from anyorder._tracing.purity.inert import COMPARING, VIEWS, require_inert

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_PLAIN = frozenset({tuple, list, range, str, dict, set, frozenset, *VIEWS})


def iterator_of(watcher: Watcher, iterable: Any) -> Any:
    """`iter`. Its result may be anyone's."""
    if watcher.stand_ins:
        iterable = watcher.stand_in_for(iterable)
    cls = type(iterable)
    if cls in _PLAIN:
        watcher.log.open(iterable)
        return watcher.adopt(iter(iterable))
    members = watcher.classes[cls]
    if members["__iter__"] is MISSING and members["__getitem__"] is not MISSING:
        return watcher.adopt(by_index(watcher, iterable, count()))
    if type(members["__iter__"]) is WrapperDescriptorType and members["__next__"] is not MISSING:
        return iterable
    iterator = call_special(watcher, iterable, "__iter__")
    if watcher.classes[type(iterator)]["__next__"] is MISSING:
        throw(TypeError(f"iter() returned non-iterator of type {type(iterator).__name__!r}"))
    return iterator


def iterate(watcher: Watcher, iterable: Any) -> Iterator[Any]:
    """An iterator over it that runs nothing unwatched, whoever advances it."""
    return guard_iterator(watcher, iterator_of(watcher, iterable))


def guard_iterator(watcher: Watcher, iterator: Any) -> Iterator[Any]:
    method = watcher.classes[type(iterator)]["__next__"]
    if method is MISSING:
        throw(TypeError(f"{type(iterator).__name__!r} object is not an iterator"))
    if type(method) is not WrapperDescriptorType:
        return watcher.adopt(_Interpreted(watcher, iterator))
    if not watcher.owns(iterator):
        raise watcher.stores.refusal_to_change(iterator, "__next__")
    safe: Iterator[Any] = iterator
    return safe


class _Interpreted:
    def __init__(self, watcher: Watcher, iterator: Any) -> None:
        self._watcher, self._iterator = watcher, iterator

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return call_special(self._watcher, self._iterator, "__next__")


def by_index(watcher: Watcher, sequence: Any, indices: Any) -> Iterator[Any]:
    for index in indices:
        try:
            item = call_special(watcher, sequence, "__getitem__", index)
        except (IndexError, StopIteration) as error:
            watcher.screen(error)
            return
        yield item


def items_of(watcher: Watcher, iterable: Any) -> list[Any]:
    """Always a new list."""
    if watcher.stand_ins:
        iterable = watcher.stand_in_for(iterable)
    if type(iterable) in _PLAIN:
        watcher.log.open(iterable)
    items: list[Any] = natively(list, iterable if type(iterable) in _PLAIN else iterate(watcher, iterable))
    watcher.log.own(items)
    return items


def keys_of(watcher: Watcher, iterable: Any) -> list[Any]:
    """Its items, which native code may hash."""
    keys = items_of(watcher, iterable)
    require_inert(watcher, hash, keys, COMPARING)
    return keys
