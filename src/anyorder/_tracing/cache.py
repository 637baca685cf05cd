"""Keeps replays, each beside what a driver made of that recording. An entry holds no tensor and no model."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.faults import Fault
from anyorder._tracing.log import Replay

T = TypeVar("T")

# Each entry keeps its program, so these bound the memory. Each entry of a key may cost a replay that misses.
MOST_CODES, MOST_KEYS, MOST_ENTRIES = 256, 32, 8
# A step that misses at every call is logged less and less often, but at least once in this many calls.
_MOST_UNLOGGED = 64


class _Shelf(Generic[T]):
    """The entries of one key, the last to hit first. A reader takes the tuple, and so needs no lock."""

    def __init__(self) -> None:
        self.entries: tuple[tuple[Replay, T], ...] = ()
        self.misses = 0  # In a row.


class Cache(Generic[T]):
    """By a code object, which it holds weakly, and by a key for all else that a recording depends on."""

    # While this is set, a driver that has a hit also records, and hands both to `require_same`.
    checks_hits: ClassVar[bool] = False
    _all: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, most_keys: int = MOST_KEYS) -> None:
        self._most_keys = most_keys
        # By address, since a code object is slow to hash.
        self._codes: dict[int, tuple[weakref.ref[CodeType], dict[Hashable, _Shelf[T]]]] = {}
        self._lock = threading.Lock()
        self._all.add(self)

    def __len__(self) -> int:
        shelves = [shelf for _, keys in list(self._codes.values()) for shelf in list(keys.values())]
        return sum(len(shelf.entries) for shelf in shelves)

    def find(self, code: CodeType, key: Hashable, *roots: Any) -> tuple[T, list[Any]] | None:
        """What was kept with the first replay that hits, and what that replay gave."""
        shelf = self._shelf(code, key)
        if shelf is None:
            return None
        entries = shelf.entries
        for entry in entries:
            values = entry[0](*roots)
            if values is not None:
                shelf.misses = 0
                if entry is not entries[0]:
                    with self._lock:
                        shelf.entries = _with_first(entry, shelf.entries)
                return entry[1], values
        shelf.misses += 1
        return None

    def misses(self, code: CodeType, key: Hashable) -> int:
        """How many calls of `find` in a row have missed since something was first offered to `add`."""
        shelf = self._shelf(code, key)
        return 0 if shelf is None else shelf.misses

    def wants(self, code: CodeType, key: Hashable) -> bool:
        """After a miss: whether a log is worth its cost. If not, the driver spoils it before it records."""
        misses = self.misses(code, key)
        return misses < MOST_ENTRIES or misses.bit_count() == 1 or not misses % _MOST_UNLOGGED

    def add(self, code: CodeType, key: Hashable, replay: Replay | None, kept: T) -> None:
        """With no replay it only starts to count the misses."""
        with self._lock:
            held = self._codes.get(id(code))
            if held is None:
                held = weakref.ref(code, functools.partial(self._codes.pop, id(code))), {}
            shelf = held[1].get(key) or _Shelf()
            _put_last(self._codes, id(code), held, MOST_CODES)
            _put_last(held[1], key, shelf, self._most_keys)
            if replay is not None:
                shelf.entries = _with_first((replay, kept), shelf.entries)

    def clear(self) -> None:
        self._codes.clear()

    def _shelf(self, code: CodeType, key: Hashable) -> _Shelf[T] | None:
        held = self._codes.get(id(code))
        return None if held is None else held[1].get(key)


def _with_first(entry: T, entries: Sequence[T]) -> tuple[T, ...]:
    return (entry, *[other for other in entries if other is not entry])[:MOST_ENTRIES]


def _put_last(table: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    table.pop(key, None)
    table[key] = value
    for oldest in list(table)[:-most]:
        table.pop(oldest, None)


def forget_all() -> None:
    for cache in Cache._all:
        cache.clear()


def _unlock_all() -> None:
    """The thread that held a lock does not exist in a child process."""
    for cache in Cache._all:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)


@contextlib.contextmanager
def checking_hits() -> Iterator[None]:
    """For tests, in all threads."""
    before, Cache.checks_hits = Cache.checks_hits, True
    try:
        yield
    finally:
        Cache.checks_hits = before


def require_same(replayed: Sequence[Any], recorded: Sequence[Any]) -> None:
    """Tensors that were made twice must have the same values. Anything else must be equal."""
    if len(replayed) != len(recorded):
        raise Fault(f"a replay gave {len(replayed)} values, and a recording {len(recorded)}")
    for position, (one, other) in enumerate(zip(replayed, recorded, strict=True)):
        if one is not other and not (type(one) is type(other) and _are_equal(one, other)):
            raise Fault(f"value {position} of a replay is {one!r}, but a recording gives {other!r}")


def _are_equal(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor):
        return one.hex() == other.hex() if type(one) is float else bool(one == other)
    forms = [(x.shape, x.dtype, x.device, x.requires_grad, type(x.grad_fn)) for x in (one, other)]
    if forms[0] != forms[1] or (one.is_leaf and one.requires_grad):
        return False
    with torch.no_grad():
        return one.is_meta or not _torch.any_in_any_sample((one != other) & ((one == one) | (other == other)))
