"""What a recorded step reads from, and does to, the Python state round it. No real object is touched.

The step's stores are noted here, and its reads see them. A place that it is known to set holds
stand-ins, and a container that it is known to change is a copy or a view. Any other change is a lesson.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from anyorder._loops import numbers, places
from anyorder._loops.formulas import NUMBERS
from anyorder._loops.grown import Grown, Growth
from anyorder._loops.iterables import is_progress_bar
from anyorder._loops.lessons import Name
from anyorder._loops.numbers import EXACT, Varying
from anyorder._loops.operands import Numbers
from anyorder._loops.places import ATTRIBUTE, BUFFER, CONTENTS, GLOBAL, VARIABLE, Place
from anyorder._loops.recording import Argument, LoopRecorder
from anyorder._loops.tables import ListView, Tables
from anyorder._loops.usage import Usage
from anyorder._loops.values import MOST_MEMBERS, Branch, container, keys_of, member_at
from anyorder._loops.verdicts import Learnt
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Kind, Spec
from anyorder._tracing.purity import OutsideStores, Watcher
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import with_article
from anyorder._tracing.purity.inert import ATOMS
from anyorder._tracing.recording.proxy import Proxy

COPIED = (list, deque, dict, OrderedDict, defaultdict)
_MOST_DEPTH = 8  # Deeper than any state, and an end for one that holds itself.


class Entered(NamedTuple):
    """What stands for the contents of a place when a step begins."""

    place: Place
    template: Any


class Namespace:
    """Stands for the dict behind attributes or globals that the step sets. It lacks what was set."""

    def refuse(self, *args: Any) -> NoReturn:
        raise Unfusable("reads the dict of the attributes that it sets", "read them as attributes")

    __getitem__ = __iter__ = __len__ = refuse


class StandIns(dict[int, Any]):
    """By a container's address. Each is made at its first use, when the log knows the real one."""

    def __init__(self, real: dict[int, Any], make: Callable[[Any], Any]) -> None:
        super().__init__(real)
        self.made: dict[int, Any] = {}
        self._make = make

    def __getitem__(self, address: int) -> Any:
        if address not in self.made:
            self.made[address] = self._make(super().__getitem__(address))
        return self.made[address]

    def get(self, address: int, default: Any = None) -> Any:
        return self[address] if address in self else default  # noqa: SIM401


def _boxed(read: Callable[..., Any], *args: Any) -> list[Any]:
    return [read(*args)]


def _class_of(read: Callable[..., Any], *args: Any) -> type:
    return type(read(*args))


def _options_of(items: Any) -> Any:
    return getattr(items, "maxlen", None), getattr(items, "default_factory", None) in (None, list, int, float)


class State(OutsideStores):
    """`names` are those of the loop's own variables, by the address of their cells."""

    def __init__(
        self, watcher: Watcher, recorder: LoopRecorder, tables: Tables, usage: Usage, names: dict[int, str]
    ) -> None:
        super().__init__(watcher.host.is_traced, watcher.log)
        self._watcher, self._recorder, self._tables = watcher, recorder, tables
        self._lessons, self._usage, self._names = recorder.lessons, usage, names
        self.has_learnt = False
        self.unlearnt: list[int] = []  # Objects that only the first step changes.
        self.entered: dict[Hashable, Entered] = {}
        self.carries: dict[int, Argument] = {}  # By the address of what stands for each in a template.
        self.stores: dict[Hashable, tuple[Place, Any]] = {}  # Of the path that is being recorded.
        self.early: set[Hashable] = set()  # Those that come before any guard.
        self.originals: dict[int, tuple[Any, Any]] = {}  # By the address of each copy: it, and the real one.
        self._templates: dict[int, Any] = {}  # Of the copies that the step may not change.
        self._seen: set[Hashable] = set()  # The places whose real contents the step has read.
        self._lifted: dict[int, Varying] = {}
        self._namespaces: dict[int, tuple[Callable[..., None], Any]] = {}
        self._own: dict[Hashable, Any] = {}
        self._changed_copies: dict[
            int, Any
        ] = {}  # Of containers that the step replaces, and their templates.

    def begin_path(self) -> None:
        lessons = self._lessons
        self.stores, self.early, self._own = {}, set(), {}
        self._watcher.stand_ins = StandIns(
            lessons.namespaces | lessons.copied | lessons.tables, self._stand_in
        )

    def _stand_in(self, real: Any) -> Any:
        if id(real) in self._lessons.tables:
            return ListView(self._tables.of_list(real))
        if id(real) not in self._lessons.copied:
            return Namespace()
        place, keys = Place(CONTENTS, real, None, f"the items of {with_article(real)}"), keys_of(real)
        if keys is None:
            raise Unfusable(
                f"changes {with_article(real)} that has over {MOST_MEMBERS} items, or keys that are objects",
                "keep the state in a tensor",
            )
        if place.address not in self.entered:
            if not self._log.same(_options_of, real)[1]:
                self._log.spoil("changes a defaultdict")
            members = self._members((place.address,), real, 0)
            self.entered[place.address] = Entered(place, Branch(type(real), keys, members))
        own = self._watcher.adopt(copy.copy(real))
        members = list(map(self._value_of, self.entered[place.address].template.members))
        CONTENTS.set(own, None, container(type(real), keys, members))
        self.originals[id(own)], self.stores[place.address] = (own, real), (place, own)
        return own

    # Reads.

    def _contents(self, place: Place) -> Any:
        """MISSING if the real object is to be asked."""
        address = place.address
        if address in self.stores:
            return self.stores[address][1]
        if address not in self._lessons.places:
            self._seen.add(address)
            return MISSING
        if address not in self.entered:
            self.entered[address] = Entered(place, self._enter_place(place))
        if address not in self._own:
            self._own[address] = self._value_of(self.entered[address].template)
        return self._own[address]

    def _enter_place(self, place: Place) -> Any:
        name, value = self._names.get(id(place.owner)), place.kind.get(place.owner, place.key)
        is_augmented, is_joined = name in self._usage.augmented, name in self._usage.joined
        is_lengthened = (type(value) is tuple and is_augmented) or (
            type(value) in (tuple, list) and is_joined
        )
        if is_lengthened and place.address not in self._lessons.plain:
            value = self._log.read(place.kind.get, place.owner, place.key)
            return ListView(self._tables.of_list(value, place.address), 0)
        return self._enter((place.address,), place.name, place.kind.get, (place.owner, place.key), 0)

    def _members(self, name: Name, value: Any, depth: int) -> list[Any]:
        keys = self._log.same(keys_of, value)
        return [self._enter((*name, key), "its state", member_at, (value, key), depth + 1) for key in keys]

    def _enter(
        self, name: Name, words: str, read: Callable[..., Any], args: tuple[Any, ...], depth: int
    ) -> Any:
        """A template, with a stand-in for each tensor and number that may change."""
        lessons, recorder, log = self._lessons, self._recorder, self._log
        if type(read(*args)) in NUMBERS and name not in lessons.fixed:
            return self._number(name, self._given(read, *args))
        if type(read(*args)) is int and lessons.lifts:  # Another path, or an outer loop, may count it.
            return self._lift(read, *args)
        value = log.read(read, *args)
        if name in lessons.fixed or id(value) in lessons.changed or id(value) in lessons.filled:
            return value
        if issubclass(type(value), Tensor):
            if name in lessons.grown:
                return Grown(Growth(recorder, value, lessons.grown[name], words))
            argument = recorder.carry(value, is_copied=False)
            self.carries[id(argument.proxy)] = argument
            return _UsedUp(argument.proxy) if name in lessons.used_up else argument.proxy
        keys = None if depth > _MOST_DEPTH or lessons.has_identity(value) else keys_of(value)
        if keys is None or type(value) in (deque, defaultdict):
            return value
        branch = Branch(type(value), keys, self._members(name, value, depth))
        self.originals[id(branch)] = branch, value if name not in lessons.used_up else None
        return branch

    def _given(self, read: Callable[..., Any], *args: Any) -> Varying:
        """A number that may be another at the next call."""
        self._log.same(functools.partial(_class_of, read), *args)
        return self._recorder.given_number(self._log.read(functools.partial(_boxed, read), *args))

    def _lift(self, read: Callable[..., Any], *args: Any) -> Varying:
        number = self._given(read, *args)
        self._recorder.lifted.add(number.formula)
        return number

    def _number(self, name: Name, start: Varying) -> Varying:
        recorder = self._recorder
        if name not in self._lessons.traced:
            return recorder.counter(start)
        if start.cls not in EXACT or (start.cls is float and recorder.device.type == "mps"):
            raise Unfusable("keeps a Python number that depends on its tensors", "keep it as a tensor")
        dtype = EXACT[start.cls]
        argument = recorder.leaf(Spec((), dtype), Kind.CARRY, Numbers(start.formula, dtype, is_start=True))
        number = Varying(recorder, start.cls, None, argument.proxy)
        self.carries[id(number)] = argument
        return number

    def _value_of(self, template: Any) -> Any:
        """What one path gets. It has its own copy of whatever it may change in place."""
        if type(template) is _UsedUp:
            return self._recorder.writable(template.proxy)
        if type(template) is not Branch:
            return template
        value = container(template.cls, template.keys, list(map(self._value_of, template.members)))
        real = self.originals[id(template)][1]
        if real is None:
            self._changed_copies[id(value)] = value
            return self._watcher.adopt(value)
        if template.cls is not tuple or value:  # There is only one empty tuple.
            self._log.own(value)
            if template.cls not in (tuple, list) and hasattr(value, "__dict__"):
                self._log.own(vars(value))
            self.originals[id(value)] = value, real
            if not any(type(member) is _UsedUp for member in template.members):
                self._templates[id(value)] = template
        return value

    def read_cell(self, cell: CellType) -> Any:
        name = self._names.get(id(cell))
        value = (
            MISSING
            if self._watcher.owns(cell)
            else self._contents(Place(VARIABLE, cell, None, name or "a variable"))
        )
        if value is not MISSING:
            return value
        cls = type(places.contents_of(cell))
        is_index = name in self._usage.outer and cls is int
        if self._lessons.lifts and (is_index or (name in self._lessons.changing and cls in (int, float))):
            if id(cell) not in self._lifted:
                self._lifted[id(cell)] = self._lift(places.contents_of, cell)
            return self._lifted[id(cell)]
        return super().read_cell(cell)

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        return self._contents(Place(GLOBAL, namespace, name, name))

    def read_attribute(self, owner: object, name: str) -> Any:
        if self._watcher.owns(owner) or not type(owner).__dictoffset__:
            return self._contents(_attribute(ATTRIBUTE, owner, name))
        if is_progress_bar(owner):  # Its count would not move within a launch.
            raise Unfusable("uses a progress bar", "loop over the bar, and set its text outside the loop")
        state = object.__getattribute__(owner, "__dict__")
        if id(state) in self._lessons.copied:
            raise Unfusable("changes the dict of an object's attributes", "set them as attributes")
        if name == "_buffers" and isinstance(owner, torch.nn.Module):
            self._namespaces[id(state.get(name))] = self._write_to_buffers, owner
        is_buffer = (
            isinstance(owner, torch.nn.Module) and name in state.get("_buffers", ()) and name not in state
        )
        return self._contents(_attribute(BUFFER if is_buffer else ATTRIBUTE, owner, name))

    def check_is_unchanged(self, table: dict[str, Any]) -> None:
        if id(table) in self._lessons.copied:
            raise Unfusable("changes a dict that it also reads in another way", "read it by its keys")

    def sets_attribute(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._lessons.places

    # Stores.

    def write_cell(self, cell: CellType, name: str, value: Any) -> None:
        self._set(Place(VARIABLE, cell, None, name), value)

    def write_global(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        self._set(Place(GLOBAL, namespace, name, name), value, namespace)

    def write_attribute(self, owner: object, name: str, value: Any) -> None:
        if self._is_traced(owner):
            raise self.refusal_to_set(owner, name)
        real = self.originals.get(id(owner), (None, owner))[1]
        if id(real) not in self._lessons.records:
            self._lessons.records.add(id(real))
            if any(each is real for _, each in self.originals.values()):
                raise Learnt
        state = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None
        self._set(_attribute(ATTRIBUTE, owner, name), value, state)

    def write_buffer(self, module: torch.nn.Module, buffers: dict[str, Any], name: str, value: Any) -> None:
        self._set(_attribute(BUFFER, module, name), value, buffers)

    def _write_to_buffers(self, module: torch.nn.Module, name: str, value: Any) -> None:
        buffers = places.buffers_of(module)
        if self._log.item(buffers, name) is MISSING:
            raise self.refusal_to_set(module, name)
        self.write_buffer(module, buffers, name, value)

    def _set(self, place: Place, value: Any, namespace: Any = None) -> None:
        lessons, address = self._lessons, place.address
        if address not in lessons.places:
            if address in self._seen and place.kind.get(place.owner, place.key) is value:
                return  # As in `self.mask = self.mask.to(device)`.
            lessons.places.add(address)
            self.has_learnt |= address in self._seen
        if namespace is not None and id(namespace) not in lessons.namespaces:
            lessons.namespaces[id(namespace)] = namespace
            dict.__setitem__(self._watcher.stand_ins, id(namespace), namespace)
            self.has_learnt |= (id(place.owner), "__dict__") in self._seen or id(
                namespace
            ) in self._namespaces
        self.stores[address] = place, value
        if all(type(each.condition) is Varying for each in self._recorder.decisions):
            self.early.add(address)

    def change(self, owner: Any, method: str, args: tuple[Any, ...]) -> Any:
        """The first change to a container only teaches how to stand for it."""
        lessons, cls = self._lessons, type(owner)
        has_key = bool(args) and type(args[0]) in ATOMS
        if cls is set and has_key and method in ("add", "discard"):
            if self._log.read(set.__contains__, owner, args[0]) == (method == "add"):
                return None
        elif cls in COPIED[2:] and has_key and method == "setdefault":
            if (value := self._log.item(owner, args[0])) is not MISSING:
                return value
        elif id(owner) in self._namespaces and has_key and method == "__setitem__":
            write, module = self._namespaces[id(owner)]
            return write(module, *args)
        if cls not in COPIED or id(owner) in lessons.namespaces:
            raise self.refusal_to_change(owner, method)
        real = self.originals.get(id(owner), (None, owner))[1]
        is_filled = method == "__setitem__" and type(args[0]) is Varying and not numbers.is_steady(args[0])
        if cls is list and (is_filled or method in ("append", "extend", "__iadd__", "insert")):
            lessons.tables[id(real)] = real
            raise Learnt
        raise lessons.copy(real)

    # What a path leaves.

    def template_of(self, value: Any, done: dict[int, Any], depth: int = 0) -> Any:
        """Only what the step made is taken apart. A tensor that it changes in place is the real one."""
        recorder, cls = self._recorder, type(value)
        if issubclass(cls, Tensor):
            for argument in recorder.in_place.values():
                real = recorder.start_of(argument)
                if value is real or value is recorder.stands_for(real):
                    return real
            return recorder.stands_for(value)
        if id(value) in self._templates:
            return self._templates[id(value)]
        if depth and id(value) in self.originals and self._lessons.has_identity(self.originals[id(value)][1]):
            return self.originals[id(value)][1]
        is_own = self._watcher.owns(value) or issubclass(cls, tuple) or id(value) in self.originals
        keys = keys_of(value) if is_own and depth <= _MOST_DEPTH else None
        if keys is None:
            return value
        if id(value) not in done:
            self._log.open(value) if issubclass(cls, tuple) else None
            members = [self.template_of(member_at(value, key), done, depth + 1) for key in keys]
            done[id(value)] = Branch(cls, keys, members)
            if id(value) in self._changed_copies:
                self._changed_copies[id(done[id(value)])] = done[id(value)]
        return done[id(value)]

    def is_as_entered(self, branch: Branch) -> bool:
        """Whether it stands for a container that an earlier step made."""
        return id(branch) in self.originals

    def is_changed_copy(self, branch: Branch) -> bool:
        """Whether it stands for a container that the step began with, and changes."""
        return id(branch) in self._changed_copies


class _UsedUp(NamedTuple):
    """A carry that the step changes in place, and then replaces: `h += x`, and then `h = f(h)`."""

    proxy: Proxy


def carry_in(leaf: Any) -> Any:
    return leaf.proxy if type(leaf) is _UsedUp else leaf


def _attribute(kind: places.Kind, owner: Any, name: str) -> Place:
    return Place(kind, owner, name, f"the attribute {name!r}")
