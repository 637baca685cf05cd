"""What one recording of a step does to the Python state round it.

A place that is known to change holds proxies while the step runs, and is put back afterwards. One that
changes unexpectedly is put back too, and noted, so that the step can be recorded again.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder._loops import indexing
from anyorder._loops.growing import Growing
from anyorder._loops.numbers import Varying, following, is_number, varying
from anyorder._loops.places import Contents, Item, Location, Variable
from anyorder._loops.usage import Usage
from anyorder._loops.values import Trees, changes_form
from anyorder._loops.verdicts import WITHOUT_CHANGE, Learnt, Unsteady, reads_what_it_writes
from anyorder._tracing.purity import OutsideStores
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import with_article
from anyorder._tracing.purity.inert import ATOMS
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.recording.proxy import Proxy

if TYPE_CHECKING:
    from anyorder._loops.watching import LoopWatcher

_NEVER_WITH_KEYWORDS = {"append", "appendleft", "extend", "insert", "pop", "popleft", "rotate", "__setitem__"}
_MOST_LAYERS = 32


@dataclass
class Lessons:
    """What is known of a step. A leaf is named by its place's key and its number among the leaves there."""

    places: dict[Hashable, Location] = field(default_factory=dict)
    growing: dict[int, list[Any]] = field(default_factory=dict)
    at_front: set[int] = field(default_factory=set)  # The lists that grow there.
    rates: dict[int, int] = field(default_factory=dict)
    changed: dict[int, Tensor] = field(default_factory=dict)  # In place.
    filled: set[int] = field(default_factory=set)  # The tensors that are written by the index.
    whole: set[int] = field(default_factory=set)  # The objects that are changed, and so cannot be copied.
    counters: dict[tuple[Hashable, int], Sequence[Any]] = field(default_factory=dict)
    fixed: set[tuple[Hashable, int]] = field(default_factory=set)  # Tensors that are passed on as they came.
    used_up: set[tuple[Hashable, int]] = field(default_factory=set)  # Those changed in place, then replaced.

    def expect(self, variables: dict[str, CellType], usage: Usage) -> None:
        """What the loop's text suggests, which saves a recording."""
        for name, cell in variables.items():
            place = Variable(cell, name)
            value = place.get()
            if name in usage.assigned:
                self.places[place.key] = place
            if type(value) is not list or name in usage.joined:
                continue
            if name in usage.appended or name in usage.augmented:
                self.growing[id(value)] = value
                self.whole.add(id(value))
            elif name in usage.item_set and name not in usage.assigned and len(value) <= _MOST_LAYERS:
                items = [Item(value, at, f"{name}[{at}]") for at in range(len(value))]
                self.places |= {item.key: item for item in items}
                self.whole.add(id(value))


class State(OutsideStores):
    def __init__(self, watcher: LoopWatcher, lessons: Lessons, usage: Usage) -> None:
        super().__init__(watcher.host.is_traced, watcher.log)
        self._watcher, self._recorder, self._lessons, self._usage = watcher, watcher.recorder, lessons, usage
        self.trees = Trees(lessons.whole, watcher.owns)
        self.has_learnt = False
        self.before: dict[Hashable, tuple[Location, Any]] = {}  # Of each place that was read or set.
        self.after: dict[Hashable, Any] = {}
        self.entering: dict[Hashable, Any] = {}  # Of each place that may have been read before it was set.
        self.leaving: dict[int, Tensor] = {}  # By the slot of its carry.
        self._replaced: list[int] = []  # The tensors that seemed to be changed by every step.

    def install(self) -> None:
        for tensor in list(self._lessons.changed.values()):
            self._recorder.carry_in_place(tensor)
        for items in self._lessons.growing.values():
            self._watcher.stand_ins[id(items)] = self._growing(items)
        for place in self._lessons.places.values():
            if not isinstance(place, Variable):
                self._enter(place)
            if isinstance(place, Contents):
                self._watcher.adopt(place.owner)

    def restore(self) -> None:
        for key, (place, value) in self.before.items():
            self.after[key] = place.get()
            place.set(value)

    def _growing(self, items: Any) -> Growing:
        rate, enter = self._lessons.rates.get(id(items), 1), self._proxies_for
        growing = Growing(
            items, self._recorder.steps, rate, lambda age, item: enter((id(items), "age", age), item)
        )
        return growing.grow((), at_front=True) if id(items) in self._lessons.at_front else growing

    def _enter(self, place: Location) -> None:
        value = place.get()
        self.before[place.key] = place, value
        name = place.name if isinstance(place, Variable) else None
        is_augmented, is_joined = name in self._usage.augmented, name in self._usage.joined
        if is_augmented and type(value) is Tensor and id(value) not in self._lessons.changed:
            self._recorder.carry_in_place(value)
        if (type(value) is tuple and (is_augmented or is_joined)) or (type(value) is list and is_joined):
            value = self._growing(value)
            value.facts.add("rebound")
        else:
            value = self._proxies_for(place.key, value)
        self.entering[place.key] = value
        place.set(value)

    def _proxies_for(self, key: Hashable, value: Any) -> Any:
        lessons, numbers = self._lessons, itertools.count()

        def stand_in(leaf: Any) -> Any:
            name = key, next(numbers)
            if name in lessons.counters:
                return varying(lessons.counters[name])
            is_known = id(leaf) in lessons.changed or id(leaf) in lessons.filled or name in lessons.fixed
            if is_known or not issubclass(type(leaf), Tensor):
                return leaf
            return (self._recorder.carry_to_use_up if name in lessons.used_up else self._recorder.carry)(leaf)

        return self.trees.replaced(value, stand_in, notes=True)

    def read_attribute(self, owner: object, name: str) -> Any:
        return MISSING

    def read_cell(self, cell: CellType) -> Any:
        if id(cell) in self._lessons.places and id(cell) not in self.before:
            self._enter(self._lessons.places[id(cell)])
        return cell.cell_contents

    def write_cell(self, cell: CellType, name: str, value: Any) -> None:
        self._set(Variable(cell, name), value)

    def write_global(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        self._set(Item(namespace, name, name), value)

    def write_attribute(self, owner: object, name: str, value: Any) -> None:
        self._changes(owner)
        is_slot = type(self._watcher.classes[type(owner)][name]).__name__ == "member_descriptor"
        if is_slot or self._is_traced(owner):
            raise self.refusal_to_set(owner, name)
        self._set(Item(object.__getattribute__(owner, "__dict__"), name, f"the attribute {name!r}"), value)

    def write_buffer(self, module: torch.nn.Module, buffers: dict[str, Any], name: str, value: Any) -> None:
        self._set(Item(buffers, name, f"the buffer {name!r}"), value)

    def _changes(self, owner: object) -> None:
        _, original = self.trees.originals.get(id(owner), (None, owner))
        self.has_learnt |= id(original) not in self._lessons.whole
        self._lessons.whole.add(id(original))
        if original is not owner:
            raise Learnt

    def _set(self, place: Location, value: Any) -> None:
        if place.key not in self._lessons.places:
            if place.get() is value:
                return
            self._lessons.places[place.key], self.has_learnt = place, True
        self.before.setdefault(place.key, (place, place.get()))
        place.set(value)

    def change(self, owner: Any, method: str, args: tuple[Any, ...]) -> Any:
        cls, lessons = type(owner), self._lessons
        has_key = cls in (dict, OrderedDict, defaultdict) and args and type(args[0]) in ATOMS
        if has_key and method == "setdefault" and len(args) == 2 and args[0] in owner:
            return owner[args[0]]
        if has_key and method == "__setitem__":
            self._changes(owner)
            return self._set(Item(owner, args[0], f"the item {args[0]!r}"), args[1])
        if cls not in (list, deque) or method not in {*_NEVER_WITH_KEYWORDS, "__iadd__", "__delitem__"}:
            raise self.refusal_to_change(owner, method)
        self._changes(owner)
        has_places = any(type(place) is Item and place.owner is owner for place in lessons.places.values())
        index = args[0] if method in ("insert", "__setitem__") and len(args) == 2 else None
        if cls is list and not has_places:
            if method in ("append", "extend", "__iadd__") and len(args) == 1:
                self._stand_in(owner).grow(args if method == "append" else items_of(self._watcher, args[0]))
                return owner if method == "__iadd__" else None
            if method == "insert" and type(index) is int and index == 0:
                if id(owner) not in lessons.at_front:
                    lessons.at_front.add(id(owner))
                    raise Learnt
                self._stand_in(owner).grow(args[1:], at_front=True)
                return None
        if method == "__setitem__" and type(index) is Varying:
            if cls is not list or has_places:
                raise reads_what_it_writes()
            positions = indexing.positions_in(len(owner), indexing.whole_numbers(index))
            return self._stand_in(owner).fill(positions, args[1])
        is_item = method == "__setitem__" and type(index) is int and -len(owner) <= index < len(owner)
        if cls is list and is_item and id(owner) not in lessons.growing:
            return self._set(Item(owner, index % len(owner), f"item {index} of a list"), args[1])  # type: ignore[operator]
        lessons.growing.pop(id(owner), None)
        lessons.places = {key: place for key, place in lessons.places.items() if place.owner is not owner}
        lessons.places[id(owner)] = Contents(owner, f"the items of {with_article(owner)}")
        raise Learnt

    def _stand_in(self, items: list[Any]) -> Growing:
        if id(items) not in self._lessons.growing:
            self._lessons.growing[id(items)], self.has_learnt = items, True
            self._watcher.stand_ins[id(items)] = self._growing(items)
        growing: Growing = self._watcher.stand_ins[id(items)]
        return growing

    def settle(self) -> list[tuple[Growing, Location | None]]:
        """Checks that the step leaves the state as the next expects it. Returns the lists that grow."""
        grown: list[tuple[Growing, Location | None]] = [
            (each, None) for each in self._watcher.stand_ins.values()
        ]
        for key, old in self.entering.items():
            place, new = self.before[key][0], self.after[key]
            if type(old) is not Growing:
                self._match(key, place.name, old, new)
            elif type(new) is Growing and new.facts is old.facts and id(old.items) not in self._lessons.whole:
                grown.append((new, place))
            else:
                raise Unsteady(f"replaces {place.name}, which it also adds to")
        for growing, _ in grown:
            items = [*growing.added[::-1], *growing.newest]
            for age, old in enumerate(growing.newest):
                self._match((id(growing.items), "age", age), "the last item of a list", old, items[age])
            if "counted" in growing.facts and growing.rate != len(growing.added):
                self._lessons.rates[id(growing.items)], self.has_learnt = len(growing.added), True
        for address in self._replaced:
            self._lessons.changed.pop(address, None)
        if any(id(items) in self._lessons.whole for items in self._watcher.sources):
            raise reads_what_it_writes()
        return grown

    def _match(self, key: Hashable, name: str, entering: Any, leaving: Any) -> None:
        for number, (old, new) in enumerate(self.trees.pairs(entering, leaving, name)):
            new = self.known_as(new)
            if type(old) is Proxy:
                if not issubclass(type(new), Tensor) or id(new) in self._lessons.changed:
                    raise changes_form(name, old, new)
                if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                    raise changes_form(name, old, new)
                if new is old:
                    self._lessons.fixed.add((key, number))
                    self.has_learnt = True
                self.leaving[old.slot] = new
            elif is_number(old) and is_number(new):
                self._match_numbers((key, number), old, new)
            elif old is not new and not (type(old) is type(new) and type(old) in ATOMS and old == new):
                if id(old) in self._lessons.changed:
                    if (key, number) in self._lessons.used_up:
                        raise Unsteady(f"changes {name} in place and also replaces it", WITHOUT_CHANGE)
                    self._lessons.used_up.add((key, number))
                    self._replaced.append(id(old))
                    self.has_learnt = True
                    continue
                raise changes_form(name, old, new)

    def _match_numbers(self, name: tuple[Hashable, int], old: Any, new: Any) -> None:
        steps = self._recorder.steps
        if type(old) is not Varying and type(new) is type(old) and repr(old) == repr(new):
            return
        olds, news = [list(x.at_each_step) if type(x) is Varying else [x] * steps for x in (old, new)]
        if olds[1:] != news[:-1] or list(map(type, olds[1:])) != list(map(type, news[:-1])):
            guess = following(olds[0], old, new, steps)
            if len(set(map(type, guess))) > 1 or guess == olds:
                raise Unsteady("changes the type of a number that it keeps")
            self._lessons.counters[name], self.has_learnt = guess, True

    def known_as(self, leaf: Any) -> Any:
        """An outside tensor that is changed in place is itself. One of the step's making is its proxy."""
        for tensor, _, own in self._recorder.in_place:
            if leaf is own or leaf is tensor:
                return tensor
        return self._recorder.stands_for(leaf)
