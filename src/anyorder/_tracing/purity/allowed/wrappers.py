"""The standard library's callables that hold other callables or objects."""

from __future__ import annotations

import contextvars
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anyorder._lowering.refusal import HasEffect
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import name_of, natively
from anyorder._tracing.purity.inert import COMPARING, require_inert
from anyorder._tracing.purity.operators import get_item
from anyorder._tracing.purity.rules import (
    PYTHON_FUNCTIONS,
    Args,
    Kwargs,
    allow,
    allow_methods,
    as_rule,
    making,
    stands_for_method,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_CACHE = type(functools.cache(len))

allow(making, functools.partial, operator.itemgetter, operator.attrgetter)


def _fetching(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """For a method that gives what its object holds now."""
    if not watcher.log.knows(args[0]) and type(args[0]) is weakref.ref:  # The step made it, to what it had.
        return natively(method, *args, **kwargs)
    return natively(watcher.log.look, method, *args, **kwargs)


def _binding(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    return natively(method, *args, **kwargs)


allow_methods((weakref.ref,), "__call__", _fetching)
allow_methods((contextvars.ContextVar,), "get", _fetching)
allow_methods((_CACHE, functools.partial), "__get__", _binding)
# The annotations of a nested function are evaluated, `Optional[Tensor]` through a cache.
allow(unchecked, types.GenericAlias, type(Callable[[], None]))
PYTHON_FUNCTIONS["typing", "inner"] = unchecked


@stands_for_method((functools.partial,), "__call__")
def _call_partial(watcher: Watcher, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    placeholder, rest = getattr(functools, "Placeholder", object()), iter(args)
    first = [next(rest, each) if each is placeholder else each for each in partial.args]
    return apply(watcher, partial.func, (*first, *rest), {**partial.keywords, **kwargs})


@stands_for_method((staticmethod,), "__call__")
def _call_static(watcher: Watcher, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return apply(watcher, method.__func__, args, kwargs)


@stands_for_method((operator.itemgetter,), "__call__")
def _get_items(watcher: Watcher, getter: Any, container: Any, /) -> Any:
    items = tuple(get_item(watcher, container, key) for key in getter.__reduce__()[1])
    return items[0] if len(items) == 1 else items


@stands_for_method((operator.attrgetter,), "__call__")
def _get_attributes(watcher: Watcher, getter: Any, owner: Any, /) -> Any:
    get = functools.partial(get_attribute, watcher)
    values = tuple(functools.reduce(get, path.split("."), owner) for path in getter.__reduce__()[1])
    return values[0] if len(values) == 1 else values


def _cached_property(watcher: Watcher, descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """Before Python 3.12 the real one takes a lock."""
    if instance is None:
        return descriptor
    state = get_attribute(watcher, instance, "__dict__")
    name, function = [watcher.log.attribute(descriptor, field) for field in ("attrname", "func")]
    if watcher.log.item(state, name) is MISSING:
        call_special(watcher, state, "__setitem__", name, apply(watcher, function, (instance,)))
    return state[name]


PYTHON_FUNCTIONS["functools", "cached_property.__get__"] = as_rule(_cached_property)


def _call_cached(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only a hit is harmless. To run the function instead would be wrong: what is cached may be stale."""
    cached, args = args[0], args[1:]
    options = cached.cache_parameters()
    watcher.log.pin(cached)
    if options["maxsize"] == 0:
        return apply(watcher, watcher.log.attribute(cached, "__wrapped__"), args, kwargs)
    require_inert(watcher, cached.__wrapped__, (*args, *kwargs.values()), COMPARING)
    value = watcher.log.look(_from_cache, cached, args, tuple(kwargs.items()), bool(options["typed"]))
    if value is MISSING:
        raise HasEffect(f"adds to the cache of {name_of(cached.__wrapped__)}", "call it before the loop")
    return value


def _from_cache(cached: Any, args: Args, keywords: tuple[tuple[str, Any], ...], typed: bool) -> Any:
    kwargs = dict(keywords)
    return cached(*args, **kwargs) if _is_cached(cached, args, kwargs, typed) else MISSING


def _is_cached(cached: Any, args: Args, kwargs: Kwargs, typed: bool) -> bool:
    """`lru_cache` cannot be asked, but shows the collector its entries, then its table and its separator."""
    held = gc.get_referents(cached)[::-1]
    table = next((each for each in held if type(each) is dict and each is not vars(cached)), {})
    key: Any = args
    if kwargs:
        separator = next((each for each in held if type(each) is object), None)
        key += (separator, *(part for pair in kwargs.items() for part in pair))
    if typed:
        key += tuple(map(type, (*args, *kwargs.values())))
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    try:
        return len(table) == cached.cache_info().currsize and key in table
    except TypeError:
        return False


allow_methods((_CACHE,), "__call__", _call_cached)
# Within a step, the loops of what was given to `fuse` unroll into that step's body.
PYTHON_FUNCTIONS["anyorder._functional.wrappers", "_runs_as_written"] = as_rule(lambda watcher, *_: True)
