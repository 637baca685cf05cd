"""Functions that consume iterables or call back. They are given guarded iterators and watched callbacks."""

from __future__ import annotations

import functools
import itertools
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from anyorder._tracing.purity.calls import apply, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import natively, unknown_call
from anyorder._tracing.purity.inert import ATOMS, COMPUTING, require_inert
from anyorder._tracing.purity.iteration import by_index, guard_iterator, items_of, iterate, iterator_of
from anyorder._tracing.purity.operators import OPERATORS, as_index, binary, length, truth
from anyorder._tracing.purity.rules import (
    Args,
    Kwargs,
    Rule,
    allow,
    allow_from,
    allow_methods,
    changing,
    making,
    stands_for,
    stands_for_method,
    unchecked,
    watched,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher


def _lazy(iterables: slice, callback: str | None = None) -> Rule:
    """For a maker of iterators. A callback comes first, and its result is a "value" or a "test"."""

    def rule(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        guarded = list(args)
        guarded[iterables] = [iterate(watcher, each) for each in args[iterables]]
        if callback == "test" and args:
            test = bool if args[0] is None else args[0]
            guarded[0] = lambda item: truth(watcher, apply(watcher, test, (item,)))
        elif callback == "value" and args:
            guarded[0] = watched(watcher, args[0])
        options = [value for name, value in kwargs.items() if name != "fillvalue"]
        require_inert(watcher, function, (*args[iterables.stop or len(args) :], *options), COMPUTING)
        return making(watcher, function, tuple(guarded), kwargs)

    return rule


allow(_lazy(slice(None)), zip, itertools.chain, itertools.zip_longest, itertools.product)
allow(_lazy(slice(1)), enumerate)
allow_from(itertools, "islice cycle pairwise combinations permutations batched", _lazy(slice(1)))
allow(_lazy(slice(1, None), "value"), map)
allow(_lazy(slice(1, None), "test"), filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
allow_methods((GeneratorType,), "send throw close", changing(unchecked))

# The iterators of the standard library's containers have no public names.
_EMPTY: tuple[Any, ...] = ((), [], {}, {}.values(), {}.items(), set(), "", range(0))
_ITERATORS: set[type] = {type(iter(each)) for each in _EMPTY}
_ITERATORS |= {GeneratorType, zip, map, filter, enumerate, reversed, itertools.count, itertools.cycle}
allow_methods(tuple(_ITERATORS), "__next__", changing(unchecked))
allow_methods(tuple(_ITERATORS), "__iter__", unchecked)


@stands_for(itertools.count)
def _count(watcher: Watcher, start: Any = 0, step: Any = 1) -> Any:
    require_inert(watcher, itertools.count, (start, step), COMPUTING)
    return making(watcher, itertools.count, (start, step), {})


@stands_for(itertools.repeat)
def _repeat(watcher: Watcher, object: Any, times: Any = MISSING) -> Any:
    counts = () if times is MISSING else (as_index(watcher, times),)
    return making(watcher, itertools.repeat, (object, *counts), {})


@stands_for_method((itertools.chain,), "from_iterable")
def _chain(watcher: Watcher, iterables: Any, /) -> Any:
    guarded = map(functools.partial(iterate, watcher), iterate(watcher, iterables))
    return watcher.adopt(itertools.chain.from_iterable(guarded))


@stands_for(itertools.starmap)
def _starmap(watcher: Watcher, function: Any, iterable: Any, /) -> Any:
    rows = map(functools.partial(items_of, watcher), iterate(watcher, iterable))
    return watcher.adopt(itertools.starmap(watched(watcher, function), rows))


@stands_for(itertools.accumulate)
def _accumulate(watcher: Watcher, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = watched(watcher, OPERATORS["+"].function if func is None else func)
    return watcher.adopt(itertools.accumulate(iterate(watcher, iterable), combine, initial=initial))


@stands_for(functools.reduce)
def _reduce(watcher: Watcher, function: Any, iterable: Any, /, *initial: Any) -> Any:
    return natively(functools.reduce, watched(watcher, function), iterate(watcher, iterable), *initial)


@stands_for(iter)
def _iter(watcher: Watcher, iterable: Any, sentinel: Any = MISSING, /) -> Any:
    if sentinel is not MISSING:
        raise unknown_call(iter)
    return iterator_of(watcher, iterable)


@stands_for(next)
def _next(watcher: Watcher, iterator: Any, /, *default: Any) -> Any:
    return natively(next, guard_iterator(watcher, iterator), *default)


@stands_for(reversed)
def _reversed(watcher: Watcher, sequence: Any, /) -> Any:
    if watcher.classes[type(sequence)]["__reversed__"] is not MISSING:
        return call_special(watcher, sequence, "__reversed__")
    return watcher.adopt(by_index(watcher, sequence, range(length(watcher, sequence))[::-1]))


@stands_for(list)
def _list(watcher: Watcher, iterable: Any = (), /) -> list[Any]:
    return watcher.adopt(items_of(watcher, iterable))


@stands_for(tuple)
def _tuple(watcher: Watcher, iterable: Any = (), /) -> tuple[Any, ...]:
    return iterable if type(iterable) is tuple else tuple(items_of(watcher, iterable))


@stands_for(any)
def _any(watcher: Watcher, iterable: Any, /) -> Any:
    return natively(any, map(functools.partial(truth, watcher), iterate(watcher, iterable)))


@stands_for(all)
def _all(watcher: Watcher, iterable: Any, /) -> Any:
    return natively(all, map(functools.partial(truth, watcher), iterate(watcher, iterable)))


@stands_for(sum)
def _sum(watcher: Watcher, iterable: Any, /, start: Any = 0) -> Any:
    terms = items_of(watcher, iterable)
    if ATOMS.issuperset(map(type, (start, *terms))):
        watcher.log.examine((start, *terms))
        return natively(sum, terms, start)  # It rounds less than a chain of additions does.
    return functools.reduce(functools.partial(binary, watcher, OPERATORS["+"]), terms, start)


class _Ranked:
    def __init__(self, watcher: Watcher, key: Any, item: Any) -> None:
        self.watcher, self.rank = watcher, item if key is None else apply(watcher, key, (item,))

    def __lt__(self, other: _Ranked) -> bool:
        return truth(self.watcher, binary(self.watcher, OPERATORS["<"], self.rank, other.rank))

    def __gt__(self, other: _Ranked) -> bool:
        return truth(self.watcher, binary(self.watcher, OPERATORS[">"], self.rank, other.rank))


def sort_key(watcher: Watcher, key: Any) -> Any:
    return functools.partial(_Ranked, watcher, key)


def _ordering(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    require_inert(watcher, function, (kwargs.get("reverse"),), COMPUTING)
    if len(args) == 1:
        args = (iterate(watcher, args[0]),)
    return unchecked(watcher, function, args, {**kwargs, "key": sort_key(watcher, kwargs.get("key"))})


allow(_ordering, min, max, sorted)
