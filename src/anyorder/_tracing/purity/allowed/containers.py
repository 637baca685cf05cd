"""The methods of tuples, lists, deques, dicts and sets. Most never look at the items that they hold."""

from __future__ import annotations

import gc
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.allowed.iterators import sort_key
from anyorder._tracing.purity.allowed.objects import allocate
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import natively, throw, unknown_call, with_article
from anyorder._tracing.purity.inert import (
    ATOMS,
    COMPARING,
    COMPUTING,
    INDEXING,
    LEAVES,
    PRINTING,
    VIEWS,
    class_is_inert,
    first_active,
    require_inert,
)
from anyorder._tracing.purity.iteration import items_of, keys_of
from anyorder._tracing.purity.operators import are_equal, as_index, pairs_of
from anyorder._tracing.purity.rules import (
    METHODS,
    Args,
    Kwargs,
    Rule,
    allow,
    allow_methods,
    as_rule,
    asking,
    changing,
    computing,
    making,
    stands_for_method,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_SEQUENCES = (tuple, list, deque, torch.Size)
_DICTS = (dict, OrderedDict, defaultdict)
_SETS = (set, frozenset)
_ALL: tuple[type, ...] = (*_SEQUENCES, *_DICTS, *_SETS, *VIEWS)
_EQUALITY = frozenset({"__eq__"})
_comparing = asking(COMPARING)


def _indexed(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) > 1 and type(args[1]) is slice:
        require_inert(watcher, method, args[1:2], COMPUTING)
        args = (*args[:2], *(items_of(watcher, items) for items in args[2:]))
    elif len(args) > 1 and type(args[1]) not in ATOMS:
        args = (args[0], as_index(watcher, args[1]), *args[2:])
    return unchecked(watcher, method, args, kwargs)


def _check_key(watcher: Watcher, container: Any, key: Any) -> None:
    """A tensor is found by its identity. Any key may be compared with those that are there already."""
    _check_held_keys(watcher, container)
    if issubclass(type(key), torch.Tensor) and not watcher.owns(container):
        watcher.check_not_special(key, lambda _: True, "which one it is, by using it as a key")


def _check_held_keys(watcher: Watcher, container: Any) -> None:
    base = next((base for base in (dict, *_SETS, VIEWS[0]) if issubclass(type(container), base)), None)
    if base is not None and not LEAVES.issuperset(map(type, base.__iter__(container))):
        culprit = first_active(watcher, [*base.__iter__(container)], _EQUALITY)
        if culprit is not None:
            raise Unfusable(
                f"searches keys among which is {with_article(culprit)}, whose __eq__ cannot be watched",
                "look that up before the loop",
            )


def _keyed(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) > 1:
        _check_key(watcher, *args[:2])
    require_inert(watcher, method, (*args[1:2], kwargs.get("key")), COMPARING)
    return unchecked(watcher, method, args, kwargs)


def _compared(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 2 and not issubclass(type(args[1]), _ALL):
        return NotImplemented
    return _comparing(watcher, method, args, kwargs)


def _listed(rule: Rule) -> Rule:
    """For a method whose first argument is iterated."""

    def listing(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if "iterable" in kwargs:
            kwargs = {**kwargs, "iterable": items_of(watcher, kwargs["iterable"])}
        return rule(
            watcher, method, (*args[:1], *(items_of(watcher, each) for each in args[1:2]), *args[2:]), kwargs
        )

    return listing


def _unless_overridden(rule: Rule) -> Rule:
    """For a method that would call those of a subclass."""

    def checking(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if type(args[0]) not in _ALL and (
            method.__objclass__ not in (dict, *_SETS) or not class_is_inert(watcher, type(args[0]), INDEXING)
        ):
            raise unknown_call(method)
        return rule(watcher, method, args, kwargs)

    return checking


def _list_equality(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Items with an `__eq__` of their own are compared under watch."""
    if tuple(map(type, args)) != (list, list) or first_active(watcher, args, COMPARING) is None:
        return _compared(watcher, method, args, kwargs)
    for items in args:
        watcher.log.open(items)
    pairs = zip(*args, strict=False)
    is_equal = len(args[0]) == len(args[1]) and natively(all, (are_equal(watcher, *each) for each in pairs))
    return is_equal is (method.__name__ == "__eq__")


allow_methods(_ALL, "__len__ __bool__", unchecked)
allow_methods(_ALL, "__iter__ __reversed__", making)
allow_methods(_ALL, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__", _compared)
allow_methods((list,), "__eq__ __ne__", _list_equality)
allow_methods(_ALL, "__hash__ __contains__ index count", _comparing)
allow_methods(_ALL, "__repr__", asking(PRINTING))
allow_methods((*_SEQUENCES, *_DICTS, *_SETS), "clear", changing(unchecked))
allow_methods((deque, *_DICTS, *_SETS), "copy", _unless_overridden(unchecked))

allow_methods(_SEQUENCES, "__getitem__ __mul__ __rmul__", _indexed)
allow_methods((tuple, list), "__add__ copy", unchecked)
allow_methods((torch.Size,), "__add__ __radd__ __mul__ __rmul__ numel", computing)
allow_methods((tuple,), "__new__", _listed(allocate))
allow_methods((list, deque), "append appendleft popleft reverse", changing(unchecked))
allow_methods((list, deque), "__setitem__ __delitem__ __imul__ insert pop rotate", changing(_indexed))
allow_methods((list, deque), "__init__ __iadd__ extend extendleft", changing(_listed(unchecked)))
allow_methods((list, deque), "remove", changing(_comparing))


def _sort(watcher: Watcher, items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    natively(list.sort, items, key=sort_key(watcher, key), reverse=as_index(watcher, reverse))


allow_methods((list,), "sort", changing(as_rule(_sort)))


def _with_keys(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """For the algebra of sets. One that is passed on as it is keeps its order."""
    operands = [each if type(each) in _ALL else keys_of(watcher, each) for each in args[1:]]
    for operand in (*operands, *(each for each in args[:1] if type(each) in VIEWS)):
        keys_of(watcher, operand)
    for each in args[:1]:
        _check_held_keys(watcher, each)
    return unchecked(watcher, function, (*args[:1], *operands), kwargs)


allow_methods((*_SETS, *_DICTS, VIEWS[0]), "__contains__", _keyed)
_ALGEBRA = "__or__ __ror__ __and__ __rand__ __sub__ __rsub__ __xor__ __rxor__"
allow_methods(_SETS, _ALGEBRA, _compared)
allow_methods(VIEWS, _ALGEBRA, _with_keys)
allow_methods((set,), "__ior__ __iand__ __isub__ __ixor__", changing(_compared))
allow_methods(
    _SETS, "union intersection difference symmetric_difference issubset issuperset isdisjoint", _with_keys
)
allow_methods((set,), "__init__ update intersection_update difference_update", changing(_with_keys))
allow_methods((set,), "add discard remove pop", changing(_keyed))
allow_methods((frozenset,), "__new__", _with_keys)

allow_methods(_DICTS, "keys values items", unchecked)
allow_methods(_DICTS, "get", _keyed)
allow_methods(_DICTS, "__setitem__ __delitem__ move_to_end", changing(_keyed))
allow_methods((dict,), "pop popitem setdefault", changing(_keyed))
allow_methods((OrderedDict,), "pop popitem setdefault", changing(_unless_overridden(_keyed)))


@stands_for_method((dict,), "__getitem__")
def _look_up(watcher: Watcher, mapping: Any, key: Any, /) -> Any:
    require_inert(watcher, hash, (key,), COMPARING)
    _check_key(watcher, mapping, key)
    value = natively(watcher.log.item, mapping, key)
    if value is not MISSING:
        return value
    if watcher.classes[type(mapping)]["__missing__"] is MISSING:
        throw(KeyError(key))
    return call_special(watcher, mapping, "__missing__", key)


@stands_for_method((defaultdict,), "__missing__")
def _add_default(watcher: Watcher, mapping: Any, key: Any, /) -> Any:
    if watcher.log.field(mapping, "default_factory") is None:
        throw(KeyError(key))
    if not watcher.owns(mapping):
        raise watcher.stores.refusal_to_change(mapping, "__missing__")
    value = apply(watcher, mapping.default_factory, ())
    call_special(watcher, mapping, "__setitem__", key, value)
    return value


def update(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    mapping, *sources = args
    if method is defaultdict.__init__ and sources:
        natively(method, mapping, sources.pop(0))
    if len(sources) > 1:
        throw(TypeError(f"{method.__name__} expected at most 1 argument"))
    store = watcher.classes[type(mapping) if method.__objclass__ is OrderedDict else dict]["__setitem__"]
    for pair in (*(pairs_of(watcher, sources[0]) if sources else ()), *kwargs.items()):
        apply(watcher, store, (mapping, *pair))
    return mapping if method.__name__ == "__ior__" else None


def _merged(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    for mapping in args:
        if not issubclass(type(mapping), dict):
            return NotImplemented
        if type(mapping) not in _DICTS:
            raise unknown_call(method)
        keys_of(watcher, mapping)
    return unchecked(watcher, method, args, kwargs)


def _from_keys(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    return unchecked(watcher, method, (*(keys_of(watcher, each) for each in args[:1]), *args[1:]), kwargs)


allow_methods(_DICTS, "__init__ __ior__ update", changing(update))
allow_methods(_DICTS, "__or__ __ror__", _merged)
allow_methods((dict,), "fromkeys", _from_keys)


def _through_proxy(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    mapping = watcher.log.look(_behind, args[0])
    return apply(watcher, get_attribute(watcher, mapping, method.__name__), args[1:], kwargs)


def _behind(proxy: Any) -> Any:
    (mapping,) = gc.get_referents(proxy)
    return mapping


METHODS[MappingProxyType, None] = _through_proxy
allow(unchecked, MappingProxyType)
