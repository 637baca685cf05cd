"""The watcher of a loop's body. It also knows numbers that change, guards, and lists that grow."""

from __future__ import annotations

import gc
import math
import operator
import random
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyorder._loops import numbers
from anyorder._loops.deferred import Deferred
from anyorder._loops.grown import CATS, Grown
from anyorder._loops.indexing import Indexing, holds_varying
from anyorder._loops.iterables import Start
from anyorder._loops.numbers import Varying, class_of, computed, is_number, pinned
from anyorder._loops.recording import LoopRecorder
from anyorder._loops.state import COPIED, Namespace, State
from anyorder._loops.tables import NOT_STEPS, ListView, Tables, position_in
from anyorder._loops.verdicts import HOLDS_A_LOOP, NotOverTime
from anyorder._lowering.refusal import Unfusable
from anyorder._torch import parameters_of
from anyorder._tracing.purity import Watcher
from anyorder._tracing.purity.calls import program_of
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.inert import VIEWS
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.purity.rules import FUNCTIONS, METHODS, PYTHON_FUNCTIONS, Args, Kwargs, Rule

# Solver stages and layers are no more than the first number. Nothing above the second is unrolled.
FEW_STEPS, _MOST_UNROLLED = 8, 32
_COUNTING = type(iter(range(0)))
_VIEWS = {*VIEWS, MappingProxyType}
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}
_STORING = {"append", "appendleft", "insert", "__setitem__", "setdefault", "get"}


def is_unrolled(inner: int, outer: int) -> bool:
    return inner <= max(FEW_STEPS, min(outer, _MOST_UNROLLED))


class LoopWatcher(Watcher):
    recorder: LoopRecorder
    tables: Tables
    indexing: Indexing
    stores: State
    sources: Iterator[Any]  # What the loop runs over.

    def result_of(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.recorder.reads_arrays |= np.ndarray in map(type, args)
        if (
            args
            and type(args[0]) is Deferred
            and getattr(function, "__module__", None) == Deferred.__module__
        ):
            return _on_a_table(self, self.stand_ins[id(args[0])], args[0], function.__name__, args[1:])
        if not _is_torch(function):
            if type(function) is type(len) and function.__name__ != "__new__" and self.stand_ins:
                args = tuple(map(self.seen, args))
            return super().result_of(function, args, kwargs)
        if self.stand_ins:
            args, kwargs = tuple(map(self.seen, args)), {name: self.seen(x) for name, x in kwargs.items()}
        name = getattr(function, "__name__", "")
        is_subscript = name in ("__getitem__", "__setitem__")
        if is_subscript and self.recorder.indices:
            args = self.indexing.with_known_indices(args)
        if self.recorder.lessons.grown and (grown := _grown_among([*args, *kwargs.values()])) is not None:
            is_join = function in CATS and args and _grown_among([args[0][0], args[0][-1]]) is grown
            return super().result_of(grown.joined, (function, *args), kwargs) if is_join else grown.refuse()
        if name in _READING and args and any(map(self.host.is_traced, args[:2])):
            self.log.examine([*args, *kwargs.values()])
            return super().result_of(_READING[name], (self.recorder, *args), kwargs)
        is_filled = is_subscript and id(args[0]) in self.recorder.lessons.filled
        if is_filled or holds_varying(args) or (kwargs and holds_varying(kwargs.values())):
            self.log.torch_calls += 1  # Whatever it gives is no work on weights.
            function, args, kwargs = self.indexing.call, (function, args, kwargs), {}
        result = super().result_of(function, args, kwargs)
        if self.recorder.indices:
            self.indexing.follow_index(name, args, result)
        return result

    def stand_in_for(self, value: Any) -> Any:
        if type(value) in _VIEWS:
            self.stores.check_is_unchanged(*gc.get_referents(value))
        return self.stand_ins.get(id(value), value)

    def seen(self, value: Any) -> Any:
        """A container that the step changes, as the step has left it so far."""
        stand_in = self.stand_in_for(value)
        if type(stand_in) in (ListView, Namespace):
            iter(stand_in)  # It refuses.
        return stand_in

    def is_same(self, left: Any, right: Any) -> bool:
        pair, originals = (left, right), self.stores.originals
        if Varying in map(type, pair) and all(map(is_number, pair)):
            if left is not right and class_of(left) is class_of(right) is not bool:
                raise Unfusable("compares numbers with `is`", "compare them with ==")
            return left is right or (bool in map(class_of, pair) and bool(computed(_are_one, left, right)))
        is_copy = any(type(each) in (ListView, Grown) or id(each) in originals for each in pair)
        if is_copy and left is not right and left.__class__ is right.__class__:
            raise Unfusable("asks whether its state `is` another object", "test the index, as in t == 0")
        return left is right

    def looping(self, iterator: Iterator[Any]) -> Iterator[Any]:
        frame = self.frame
        if frame is None or frame.program.code.co_name in _COMPREHENSIONS:
            return iterator
        is_statement = frame.program.begins_for_statement(frame.index)
        known = operator.length_hint(iterator) if is_statement and type(iterator) is _COUNTING else 0
        if not is_unrolled(known, self.recorder.steps):  # This saves recording its first turns.
            raise NotOverTime(HOLDS_A_LOOP)
        return self.adopt(self._while_short(iterator, is_statement))

    def _while_short(self, iterator: Iterator[Any], is_statement: bool) -> Iterator[Any]:
        """A long loop on tensors is better fused by itself than unrolled, which no comprehension is."""
        turns, calls = 0, len(self.recorder.tape)
        for item in iterator:
            turns, calls = turns + (len(self.recorder.tape) > calls), len(self.recorder.tape)
            if not is_unrolled(turns + 1, self.recorder.steps):
                if is_statement or not (self.tables.tensors or self.tables.lists):
                    raise NotOverTime(HOLDS_A_LOOP)
                raise Unfusable("holds a comprehension too long to unroll", "compute its items as one tensor")
            yield item

    def source(self) -> Any:
        source = next(self.sources)
        return self.recorder.given_number(source) if type(source) is Start else source

    def slice_of(self, tensor: Tensor, axis: int, position: Any, width: int | None) -> Any:
        self.recorder.unbound.add(id(tensor))
        item = position if width is None else slice(position, position + width)
        return self.indexing.call(Tensor.__getitem__, (tensor, (*[slice(None)] * axis, item)), {})

    def item_of(self, items: Any, index: Any) -> Any:
        """Of a list, a tuple, a range or an array, by a number that changes."""
        if type(items) is range:
            return items.start + items.step * position_in(self.recorder, index, len(items))
        if type(items) is np.ndarray and items.ndim != 1:
            raise Unfusable("selects steps from a NumPy array", "make a tensor of it before the loop")
        items = self.stand_ins.get(id(items), items)
        if type(items) is ListView:
            return items[index]
        is_real = not self.owns(items) and id(items) not in self.stores.originals
        if type(items) is tuple:  # One that the step made may hold anything of the step's.
            is_real = not any(
                type(each) is Varying or self.host.is_traced(each) for each in items[:_MOST_UNROLLED]
            )
        if is_real and not numbers.is_steady(index) and (len(items) > 2 or _are_numbers(items)):
            return self.tables.of_list(items).get(index)
        self.log.open(items)
        return items[self.one_of(len(items), index)]

    def one_of(self, count: int, index: Any) -> int:
        """Among a few items, each is a branch of its own."""
        if count > FEW_STEPS or numbers.is_steady(index):
            return int(pinned(index, "selects by the index among values that it changes", "use torch.where"))
        if numbers.is_traced(index):
            numbers.check((index.tensor >= -count) & (index.tensor < count))
        index = index % count if numbers.is_traced(index) else position_in(self.recorder, index, count)
        return next((at for at in range(count - 1) if index == at), count - 1)


def _are_one(left: Any, right: Any) -> bool:
    return left is right


def _are_numbers(items: Any) -> bool:
    return all(map(is_number, items))


def _grown_among(values: Any) -> Grown | None:
    for value in values:
        found = _grown_among(value) if type(value) in (tuple, list) else value
        if type(found) is Grown:
            return found
    return None


def _is_torch(function: Any) -> bool:
    module = (
        getattr(function, "__globals__", {}).get("__name__") if type(function) is type(_is_torch) else None
    )
    module = module or getattr(getattr(function, "__objclass__", function), "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] in ("torch", "einops")


def _all_close(recorder: LoopRecorder, *args: Any, **kwargs: Any) -> Any:
    return numbers.read_from(recorder, torch.isclose(*args, **kwargs).all())


def _equal(recorder: LoopRecorder, x: Tensor, y: Tensor) -> Any:
    return x.shape == y.shape and numbers.read_from(recorder, (x == y).all())


# The calls that take a tensor's values into Python.
_READING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__bool__", "is_nonzero"), LoopRecorder.decide),
    "item": numbers.read_from,
    "allclose": _all_close,
    "equal": _equal,
}


def _of_numbers(rule: Rule) -> Rule:
    def at_each_step(watcher: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
        takes_tensors = function in (min, max, abs, round) or getattr(function, "__name__", "") in (
            "floor",
            "ceil",
        )
        if not takes_tensors and not kwargs:
            args = tuple(
                [numbers.read_from(watcher.recorder, x) if watcher.host.is_traced(x) else x for x in args]
            )
        if kwargs or Varying not in map(type, args) or not all(map(is_number, args)):
            return rule(watcher, function, args, kwargs)
        watcher.log.examine(args)
        return computed(function, *args)

    return at_each_step


def _len(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    value = watcher.stand_in_for(args[0]) if len(args) == 1 else None
    if type(value) is Grown:
        return value.shape[0]
    return value.length() if type(value) is ListView else FUNCTIONS[id(len)](watcher, function, args, kwargs)


def _type(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and type(args[0]) in (Varying, ListView, Grown, Deferred):
        return args[0].__class__
    return FUNCTIONS[id(type)](watcher, function, args, kwargs)


def _selecting(rule: Rule) -> Rule:
    def select(watcher: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(args) == 2 and type(args[1]) is Varying:
            return watcher.item_of(*args)
        return rule(watcher, method, args, kwargs)

    return select


def _containing(rule: Rule) -> Rule:
    def contains(watcher: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(args) != 2 or type(args[1]) is not Varying or numbers.is_traced(args[1]):
            return rule(watcher, method, args, kwargs)
        keys = items_of(watcher, args[0])
        if not {int, float}.issuperset(map(type, keys)):
            return rule(watcher, method, args, kwargs)
        return computed(operator.contains, frozenset(keys), args[1])

    return contains


def _on_a_table(watcher: LoopWatcher, view: ListView, real: Any, name: str, args: Args) -> Any:
    table = view.table
    watcher.log.store(args)
    if name in ("append", "extend", "__iadd__") and len(args) == 1:
        for item in args if name == "append" else items_of(watcher, args[0]):
            table.append(item, at_front=False)
        return real if name == "__iadd__" else None
    if name == "insert" and len(args) == 2 and type(args[0]) is int and args[0] == 0:
        return table.append(args[1], at_front=True)
    if name == "__setitem__" and len(args) == 2 and is_number(args[0]):
        return table.set(*args)
    if name == "__getitem__" and len(args) == 1:
        return view[args[0]]
    return view.length() if name == "__len__" else iter(view)


def _redirected(rule: Rule) -> Rule:
    """For a method of a container, which may be one that the step changes."""

    def call(watcher: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
        name, owner = method.__name__, watcher.stand_in_for(args[0]) if args else None
        if type(owner) is ListView:
            return _on_a_table(watcher, owner, args[0], name, args[1:])
        if type(owner) is Namespace:
            is_there = len(args) > 1 and type(args[1]) is str and args[1] in args[0]
            if not is_there or name not in ("__contains__", "__setitem__"):
                owner.refuse()
            return rule(watcher, method, args, kwargs)
        if not args or not watcher.stand_ins:
            return rule(watcher, method, args, kwargs)
        others = args[1:] if name in _STORING else tuple(map(watcher.seen, args[1:]))
        if (
            name == "__setitem__"
            and type(owner) is list
            and watcher.owns(owner)
            and type(others[0]) is Varying
        ):
            others = watcher.one_of(len(owner), others[0]), *others[1:]
        result = rule(watcher, method, (owner, *others), kwargs)
        return args[0] if result is owner else result

    return call


def _draw(watcher: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not random.Random or len(args) > 1 or watcher.owns(args[0]):
        raise Unfusable("draws from a generator of its own", "use Python's random module")
    return watcher.recorder.drawn(args[0])


def _draw_with_numpy(watcher: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Without arguments, each of these gives what `random()` of its generator does."""
    args = (watcher.log.field(function, "__self__"), *args) if hasattr(function, "__self__") else args
    if len(args) > 1 or kwargs or type(args[0]) is not np.random.RandomState or watcher.owns(args[0]):
        raise Unfusable(
            "draws more than one uniform number with NumPy", "draw with torch, or before the loop"
        )
    return watcher.recorder.drawn(args[0])


def _picking_layers(rule: Rule) -> Rule:
    def pick(watcher: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
        module = watcher.frame and watcher.frame.program.module
        if module == torch.nn.modules.container.__name__ and not all(map(numbers.is_steady, args)):
            raise NotOverTime(NOT_STEPS)
        return rule(watcher, function, args, kwargs)

    return pick


def _parameters_in(parameters: torch.nn.ParameterList) -> list[Any]:
    own = parameters_of(parameters)
    return list(own.values()) if list(own) == list(map(str, range(len(parameters)))) else list(parameters)


def _parameter_at(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """`ParameterList.__getitem__`, which would turn a number that changes into text."""
    if isinstance(watcher, LoopWatcher) and len(args) == 2 and not numbers.is_steady(args[1]):
        return watcher.item_of(watcher.log.read(_parameters_in, args[0]), args[1])
    return interpret(watcher, method, program_of(method), args, kwargs)


PYTHON_FUNCTIONS[torch.nn.modules.container.__name__, "ParameterList.__getitem__"] = _parameter_at
_NUMERIC = (
    int,
    float,
    round,
    min,
    max,
    abs,
    *[each for each in vars(math).values() if id(each) in FUNCTIONS],
)
LoopWatcher.functions = FUNCTIONS | {id(each): _of_numbers(FUNCTIONS[id(each)]) for each in _NUMERIC}
LoopWatcher.functions |= {id(len): _len, id(type): _type}
LoopWatcher.functions[id(operator.index)] = _picking_layers(FUNCTIONS[id(operator.index)])
LoopWatcher.functions |= {
    id(getattr(each, "__func__", each)): _draw_with_numpy  # Some releases have built-in methods here.
    for each in (np.random.rand, np.random.random, np.random.random_sample, np.random.uniform)
}
LoopWatcher.methods = methods = dict(METHODS)
for _cls in (list, tuple, range, np.ndarray):
    methods[_cls, "__getitem__"] = _selecting(METHODS.get((_cls, "__getitem__")) or METHODS[_cls, None])
for _keys in (set, frozenset, dict):
    methods[_keys, "__contains__"] = _containing(METHODS.get((_keys, "__contains__")) or METHODS[_keys, None])
methods |= {
    key: _redirected(rule)
    for key, rule in methods.items()
    if key[0] in (*COPIED, *_VIEWS) and key[1] != "__new__"
}
methods[random.Random.__mro__[1], "random"] = _draw
