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
from anyorder._tracing.purity.errors import name_of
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
allow_methods((weakref.ref,), "__call__", unchecked)
allow_methods((contextvars.ContextVar,), "get", unchecked)
allow_methods((_CACHE, functools.partial), "__get__", unchecked)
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
    if descriptor.attrname not in state:
        value = apply(watcher, descriptor.func, (instance,))
        call_special(watcher, state, "__setitem__", descriptor.attrname, value)
    return state[descriptor.attrname]


PYTHON_FUNCTIONS["functools", "cached_property.__get__"] = as_rule(_cached_property)


def _call_cached(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only a hit is harmless. To run the function instead would be wrong: what is cached may be stale."""
    cached, args = args[0], args[1:]
    options = cached.cache_parameters()
    if options["maxsize"] == 0:
        return apply(watcher, cached.__wrapped__, args, kwargs)
    require_inert(watcher, cached.__wrapped__, (*args, *kwargs.values()), COMPARING)
    if not _is_cached(cached, args, kwargs, options["typed"]):
        raise HasEffect(f"adds to the cache of {name_of(cached.__wrapped__)}", "call it before the loop")
    return unchecked(watcher, cached, args, kwargs)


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
