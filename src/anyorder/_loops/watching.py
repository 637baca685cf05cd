"""The watcher of a loop's body. It also knows numbers that change and lists that grow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from anyorder._loops import indexing
from anyorder._loops.growing import Growing
from anyorder._loops.numbers import (
    NUMBERS,
    Varying,
    as_range,
    class_of,
    computed,
    is_number,
    varying,
)
from anyorder._loops.values import built, is_plain_tuple
from anyorder._loops.verdicts import NotOverTime, Unsteady
from anyorder._lowering.refusal import Unfusable
from anyorder._torch import without_torch_function
from anyorder._tracing.purity import Watcher
from anyorder._tracing.purity.allowed.containers import update
from anyorder._tracing.purity.rules import FUNCTIONS, METHODS, Args, Kwargs, Rule

if TYPE_CHECKING:
    from anyorder._loops.recording import LoopRecorder
    from anyorder._loops.state import State

# Solver stages and layers are no more than the first number. Nothing above the second is unrolled.
FEW_STEPS, _MOST_UNROLLED = 8, 32
_NOT_OVER_TIME = "runs over things that are not steps of one sequence"
_HOLDS_A_LOOP = "holds a longer loop"
_APPEND_INSTEAD = "append to the list, and read its last item"
_COUNTING = type(iter(range(0)))
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}


def is_unrolled(inner: int, outer: int) -> bool:
    return inner <= max(FEW_STEPS, min(outer, _MOST_UNROLLED))


class LoopWatcher(Watcher):
    recorder: LoopRecorder
    stores: State
    sources: list[Any]  # The lists from which steps are selected.

    def result_of(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.recorder.reads_arrays |= np.ndarray in map(type, args)
        if self.recorder.indices and getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
            args = indexing.with_known_indices(self.recorder, args)
        if (
            indexing.holds_varying(args) or (kwargs and indexing.holds_varying(kwargs.values()))
        ) and _is_torch(function):
            function, args, kwargs = indexing.call, (self.recorder, function, args, kwargs), {}
        return super().result_of(function, args, kwargs)

    def is_same(self, left: Any, right: Any) -> bool:
        pair = left, right
        if Varying in map(type, pair) and all(map(is_number, pair)):
            return bool(computed(operator.is_, left, right))
        is_copy = any(type(each) is Growing or id(each) in self.stores.trees.originals for each in pair)
        classes = [type(each.items if type(each) is Growing else each) for each in pair]
        if is_copy and left is not right and classes[0] is classes[1]:
            raise Unfusable("asks whether its state `is` another object", "test the index, as in t == 0")
        return left is right

    def looping(self, iterator: Iterator[Any]) -> Iterator[Any]:
        frame = self.frame
        if frame is None or frame.program.code.co_name in _COMPREHENSIONS:
            return iterator
        is_statement = frame.program.begins_for_statement(frame.index)
        known = operator.length_hint(iterator) if is_statement and type(iterator) is _COUNTING else 0
        if not is_unrolled(known, self.recorder.steps):  # This saves recording its first turns.
            raise NotOverTime(_HOLDS_A_LOOP)
        return self.adopt(self._while_short(iterator, is_statement))

    def _while_short(self, iterator: Iterator[Any], is_statement: bool) -> Iterator[Any]:
        """A long loop on tensors is better fused by itself than unrolled, which no comprehension is."""
        turns, calls = 0, len(self.recorder.tape)
        for item in iterator:
            turns, calls = turns + (len(self.recorder.tape) > calls), len(self.recorder.tape)
            if not is_unrolled(turns + 1, self.recorder.steps):
                if is_statement or not self.recorder.inputs:
                    raise NotOverTime(_HOLDS_A_LOOP)
                raise Unfusable("holds a comprehension too long to unroll", "compute its items as one tensor")
            yield item

    def select(self, tensor: Tensor, axis: int, positions: Sequence[int], width: int | None) -> Any:
        return self.recorder.select(tensor, axis, positions, width)

    def item_of(self, items: Any, positions: Sequence[int]) -> Any:
        self.sources.append(items)
        self.recorder.reads_arrays |= type(items) is np.ndarray
        if isinstance(positions, range) and positions.step > 0:
            return self._alike(items[positions.start : positions.stop : positions.step])
        if isinstance(positions, range):
            return self._alike(items[positions[-1] : positions.start + 1 : -positions.step][::-1])
        return self._alike([items[position] for position in positions])

    def _alike(self, values: Any) -> Any:
        if type(values) is range:
            return varying(values)
        values = list(values)
        classes, first = set(map(type, values)), values[0]
        if classes <= NUMBERS:
            return varying(as_range(values) if classes == {int} else values)
        if classes <= {Tensor, torch.nn.Parameter} and not any(map(self.recorder.is_traced, values)):
            with without_torch_function():
                forms = set(map(operator.attrgetter("shape", "dtype", "device", "layout"), values))
            if len(forms) == 1 and classes == {Tensor} and not self.recorder.is_made(first):
                return self.recorder.stacked(values)
            if classes == {Tensor} and len(values) > FEW_STEPS and len(forms) == 2:  # Else they are layers'.
                raise _of_two_forms(values)
        elif len(classes) == 1 and all(map(is_plain_tuple, values)) and len(set(map(len, values))) == 1:
            return built(first, (), [self._alike(column) for column in zip(*values, strict=True)])
        elif all(value is first for value in values) and not isinstance(first, torch.nn.Module):
            return first
        elif Varying in classes or any(map(self.recorder.is_traced, values)):
            raise Unfusable("selects by the index among values that it changes", "select with torch.where")
        elif Tensor in classes and classes <= {Tensor, type(None), *NUMBERS} and len(values) > FEW_STEPS:
            raise Unfusable("selects from a list that holds tensors only in part", _APPEND_INSTEAD)
        raise NotOverTime(_NOT_OVER_TIME)


def _of_two_forms(tensors: list[Tensor]) -> Unfusable:
    if not tensors[0].numel() or not tensors[-1].numel() or tensors[-1] is tensors[-2]:
        return Unfusable("selects from a list that holds placeholders for later steps", _APPEND_INSTEAD)
    if tensors[-2].shape == tensors[0].shape:
        return Unfusable("runs over tensors of which the last is shorter", "pad them to one shape")
    if tensors[1].shape == tensors[-1].shape == tensors[2].shape:
        return Unsteady("runs over tensors of which the first has another shape", "give them one shape")
    return NotOverTime(_NOT_OVER_TIME)


def _is_torch(function: Any) -> bool:
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__")
    else:
        module = getattr(getattr(function, "__objclass__", function), "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "torch"


def _of_numbers(rule: Rule) -> Rule:
    def at_each_step(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if kwargs or Varying not in map(type, args) or any(issubclass(type(arg), Tensor) for arg in args):
            return rule(watcher, function, args, kwargs)
        return computed(function, *args)

    return at_each_step


def _len(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    growing = watcher.stand_ins.get(id(args[0]), args[0]) if len(args) == 1 else None
    return (
        growing.length() if type(growing) is Growing else FUNCTIONS[id(len)](watcher, function, args, kwargs)
    )


def _type(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and type(args[0]) in (Varying, Growing):
        return class_of(args[0]) if type(args[0]) is Varying else type(args[0].items)
    return FUNCTIONS[id(type)](watcher, function, args, kwargs)


def _selecting(rule: Rule) -> Rule:
    def select(watcher: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(args) != 2 or type(args[1]) is not Varying:
            return rule(watcher, method, args, kwargs)
        if type(args[0]) is np.ndarray and args[0].ndim != 1:
            raise Unfusable("selects steps from a NumPy array", "make a tensor of it before the loop")
        return watcher.item_of(args[0], indexing.positions_in(len(args[0]), indexing.whole_numbers(args[1])))

    return select


def _unless_growing(rule: Rule) -> Rule:
    def checked(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
        for arg in args:
            if id(arg) in watcher.stand_ins:
                iter(watcher.stand_ins[id(arg)])
        return rule(watcher, method, args, kwargs)

    return checked


def _picking_layers(rule: Rule) -> Rule:
    def pick(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        module = watcher.frame and watcher.frame.program.module
        if Varying in map(type, args) and module == torch.nn.modules.container.__name__:
            raise NotOverTime(_NOT_OVER_TIME)
        return rule(watcher, function, args, kwargs)

    return pick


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
LoopWatcher.methods = methods = dict(METHODS)
for _cls in (list, tuple, range, np.ndarray):
    methods[_cls, "__getitem__"] = _selecting(METHODS.get((_cls, "__getitem__")) or METHODS[_cls, None])
for _name in ("__add__", "__mul__", "__rmul__", "__iter__", "__reversed__", "__len__", "__getitem__", "copy"):
    methods[list, _name] = _unless_growing(methods[list, _name])
methods[dict, "update"] = update  # Each store that it makes is seen.
