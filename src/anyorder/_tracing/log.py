"""A log of all that a step reads from outside itself, and one generated function that replays it.

The watcher is deterministic. So if each read gives the same again, a recording would make the same tape, and
all that is left to do is to fetch its operands. Reads follow paths from the *roots*, not identities, since
most steps are new closures at each call. Each object that a read gives has a *register*, a variable of the
replay, and is then *known*. Whatever cannot be logged *spoils* the log, which then gives no replay.

A driver declares its roots, records, and keeps the replay beside what it made of the tape:

    host.log.root(step)
    ...  # Records.
    registers = [*map(host.log.register_of, recorder.given.values()), host.autograd.register_in(host.log)]
    replay = host.log.replay(registers)  # Only this may come after `host.close()`.

    *operands, autograd = replay(step)  # Unless it gives None.
    autograd.prepare(given)  # As `host.autograd` would, before and after the launch.
    autograd.guard(results)

`OutsideStores.register_in` likewise gives the register of a function that makes the step's deferred stores.

A driver logs its own looks at outside objects with `read` and `same`. If it puts another value in an outside
place while the step runs, it says so with `overwritten`; the step's own stores are noted without that. A
mutable object of its own making that the step will look into, such as a copy of a list, goes to `own`.

A tensor's values, strides and identity are not checked, nor are a container's items until something looks at
them. A float that the step reads is *free*, and may differ at a replay, until something depends on its value.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyorder import _torch
from anyorder._tracing.corrections import corrected
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.replaying import kinds
from anyorder._tracing.replaying.kinds import VALUES
from anyorder._tracing.replaying.registers import Registers

Replay = Callable[..., list[Any] | None]

_MOST_ARRAY_BYTES = 1 << 18  # A replay reads all of an array, and a step may read one element.
_FEW_ITEMS = 8
_STATE = object.__getattribute__


class Log(Registers):
    """It is made before the recorder's mode is entered, since it notes the modes that it finds."""

    def __init__(self, outer: Log | None = None) -> None:
        super().__init__(outer)
        self.torch_calls = 0  # How many the recorder has seen.
        self._overwritten: set[tuple[int, Any]] = set() if outer is None else outer._overwritten
        self._absent: dict[str, list[str]] = {}  # By the expression for a class's namespace.
        self._last_tests: list[str] | None = None
        self._has_gradients = torch.is_grad_enabled() if outer is None else None
        self._autocasts: Any = kinds.autocasts() if outer is None else outer._autocasts
        if outer is None:
            modes = kinds.modes()
            self._script.miss_if(f"{self._constant(kinds.modes)}() != {self._constant(modes)}")
            if modes is None:
                self.spoil("runs under a tracer, or a mode that may change any op")

    # For drivers.

    def root(self, value: Any) -> None:
        """Declares the next argument of a replay."""
        self._roots.append(self._new())
        self._meet(self._roots[-1], value)

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the function, as a replay will on the current objects. It must change nothing.

        Each argument is known, or an atom, or a tuple of those. The function is kept, so it holds no tensor.
        """
        value = self.read_freely(function, *args)
        self.fix(value)
        return value

    def same(self, function: Callable[..., Any], *args: Any) -> Any:
        """`read`, for a result that is plain data, which is kept and compared with `==`."""
        value = self._call(function, args)
        if self.spoilt is None:
            expression, is_late = self._expression(function, args)
            if is_late or self._is_first("same", expression):
                is_size = type(value) is not bool
                self._script.miss_if(f"{expression} != {self._constant(value)}", is_late, is_size)
                self.note_floats([value])
        return value

    def overwritten(self, place: Any, key: Any = None) -> None:
        """From now on this cell, or this item of a dict or list, holds what the recording has put there."""
        if type(key) in VALUES and self.spoilt is None:
            self._done["kept", id(place)] = place
            self._overwritten.add((id(place), key % len(place) if _is_item_of_list(place, key) else key))

    def register_of(self, value: Any) -> int:
        """Where a replay has a known object, a tensor that is made from weights alone, or a number."""
        if self.spoilt is not None:
            return 0
        assert self._last_tests is None, "the log is closed"
        if id(value) in self._known:
            return self._known[id(value)][0]
        used: list[int] = []
        expression = self._operand(value, used)
        return self._assign(expression, not self._late.isdisjoint(used))

    def register_of_call(self, function: Callable[..., Any], *registers: int) -> int:
        """Where a replay puts the result of a call, which it makes late, and does not check."""
        names = ", ".join(f"r{register}" for register in registers)
        return self._assign(f"{self._constant(function)}({names})", is_late=True)

    def part(self) -> Log:
        """A log for a part of the step that can be replayed alone, later and under other modes."""
        for value in list(self._free.values()):
            self.fix(value)
        return Log(self)

    def include(self, part: Log, values: Sequence[Any], make: Callable[..., Any]) -> int:
        """Replays a finished part, and so comes to know those of its objects that are among `values`.

        The register that it returns holds `make(the part's replay, its roots, what that gave)`.
        """
        values = [value for value in values if isinstance(value, Tensor) or part.knows(value)]
        registers = list(map(part.register_of, values))
        roots, replay = "".join(f"r{register}, " for register in part._inherited), part.replay(registers)
        if replay is None:
            self.spoil(str(part.spoilt))
            return 0
        found = self._assign(f"{self._constant(replay)}({roots})", is_late=True)
        self._meet_result(found, values)
        return self._assign(f"{self._constant(make)}({self._constant(replay)}, ({roots}), r{found})", True)

    def close(self) -> None:
        """Lets go of the step's objects."""
        if self._last_tests is None:
            for value in list(self._free.values()):
                if id(value) in self._fixed:
                    self.fix(value)
            self._last_tests = self._tests_of_all()
            self.release()

    def replay(self, registers: Sequence[int], loosely: bool = False) -> Replay | None:
        """A function of the roots, which gives what is now in these registers, or None. It closes the log.

        A loose one is only good for remembering a refusal. It lets numbers and sizes differ, as a counter
        does that the step was about to advance.
        """
        self.close()
        if self.spoilt is not None:
            return None
        roots, results = [[f"r{register}" for register in each] for each in (self._roots, registers)]
        return self._script.function(roots, self._last_tests or (), results, loosely)

    def _tests_of_all(self) -> list[str]:
        tests = [
            f"not {namespace}.keys().isdisjoint({self._constant(tuple(names))})"
            for namespace, names in self._absent.items()
        ]
        for group in self._distinct.values():
            if len(group) == 2:
                tests.append(f"r{group[0]} is r{group[1]}")
            elif len(group) > 2:
                tests.append(f"len({{{', '.join(f'id(r{each})' for each in group)}}}) != {len(group)}")
        return tests

    # For the watcher. Each of these leaves out what the step made itself.

    def read_freely(self, function: Callable[..., Any], *args: Any) -> Any:
        """`read`, but a float stays free."""
        value = self._call(function, args)
        if self.spoilt is None:
            self._note(*self._expression(function, args), value)
        return value

    def look(self, function: Callable[..., Any], owner: Any, *args: Any) -> Any:
        """A read of something that `owner` holds."""
        if self.follows(owner):
            return self.read_freely(function, owner, *args)
        self.fix(owner)
        return function(owner, *args)

    def field(self, owner: Any, name: str) -> Any:
        """An attribute that built-in code gives. The name is ours, and never the user's."""
        if not self.follows(owner):
            return getattr(owner, name)
        register, value = self._known[id(owner)][0], self._call(getattr, (owner, name))
        self._note(f"r{register}.{name}", register in self._late, value)
        return value

    def cell(self, cell: CellType) -> Any:
        """Raises ValueError if it is empty."""
        is_replaced = (id(cell), None) in self._overwritten
        return cell.cell_contents if is_replaced else self.field(cell, "cell_contents")

    def item(self, mapping: Any, key: Any) -> Any:
        """What a dict holds under this key, or MISSING."""
        if type(key) in VALUES and (id(mapping), key) in self._overwritten:
            return dict.get(mapping, key, MISSING)
        return self.look(dict.get, mapping, key, MISSING)

    def at(self, items: Any, index: int) -> Any:
        """An item of a list or a tuple."""
        if self._overwritten and _is_item_of_list(items, index):
            if index < 0:
                self.look(len, items)
            if (id(items), index % len(items)) in self._overwritten:
                return items[index]
        return self.look(operator.getitem, items, index)

    def attribute(self, owner: Any, name: str) -> Any:
        """What the `__dict__` of an object holds under this name, or MISSING."""
        if not self.follows(owner):
            return dict.get(_STATE(owner, "__dict__"), name, MISSING)
        if self._known[id(owner)][0] in self._late and not _STATE(owner, "__dict__"):
            return MISSING  # The step has just made this tensor.
        return self.item(self.state_of(owner), name)

    def state_of(self, owner: Any) -> Any:
        if type(owner) is ModuleType:
            return self.field(owner, "__dict__")
        return self.look(_STATE, owner, "__dict__")

    def definition(self, cls: type, name: str) -> Any:
        """What the class itself defines under this name, or MISSING."""
        value = vars(cls).get(name, MISSING)
        # To set `__dict__` or `__class__` on a class puts nothing in its namespace.
        if self.spoilt is not None or kinds.is_built_in(cls) or name in ("__dict__", "__class__"):
            return value
        if not kinds.is_stand_in(cls) and self._is_first("definition", id(cls), name):
            namespace = self._namespace_of(cls)
            if value is MISSING:
                self._absent.setdefault(namespace, []).append(name)
            else:
                self._take(f"{namespace}[{self._constant(name)}]", value, False)
        return value

    def _namespace_of(self, cls: type) -> str:
        key = "namespace", id(cls)
        if key not in self._done:
            self._done["class", id(cls)] = cls
            if kinds.is_permanent(cls):
                self._done[key] = self._constant(vars(cls))
            else:
                self._check_bases(cls)
                self._done[key] = f"r{self._assign(f'vars({self._weakly(cls)})')}"
        namespace: str = self._done.get(key, "")
        return namespace

    def enter(self, function: FunctionType) -> None:
        """The step runs this function."""
        if self.spoilt is None and self._is_first("code", id(function.__code__)):
            self._done["kept", id(function.__code__)] = function.__code__
            self.note_floats(function.__code__.co_consts)
        if self.follows(function) and self._is_first("enter", id(function)):
            register = self._known[id(function)][0]
            self._miss_if(register, f"r{register}.__code__ is not {self._weakly(function.__code__)}")
            self.field(function, "__globals__")
            if function.__closure__:
                self.open(self.field(function, "__closure__"))

    def open(self, container: Any) -> None:
        """Something sees which items a built-in container has. It need not look into those."""
        if not self.follows(container) or not self._is_first("open", id(container)):
            return
        base = _base_of(container)
        if base is None:
            return self.spoil(f"looks into a {type(container).__name__}")
        register = self._known[id(container)][0]
        items, is_late = [*base.__iter__(container)], register in self._late
        has_stores = any(place == id(container) for place, _ in self._overwritten)
        if len(items) > _FEW_ITEMS and kinds.IN_BULK.issuperset(map(type, items)) and not has_stores:
            self.same(functools.partial(kinds.in_bulk, base), container)
            self.note_floats(items)
        else:
            registers = [self._new(is_late) for _ in items]
            source = f"r{register}"
            if type(container) is not base:
                source = f"{self._constant(base.__iter__)}({source})"
            targets = "".join(f"r{each}, " for each in registers)
            # A loose replay needs the registers, so it too misses if the length differs.
            self._script.add(f"[{targets}] = {source}", is_late)
            for position, pair in enumerate(zip(registers, items, strict=True)):
                if base is not list or (id(container), position) not in self._overwritten:
                    self._meet(*pair)
        if issubclass(base, (dict, set, frozenset)):
            self.examine(items)
        for key in items if issubclass(base, dict) else ():
            self.item(container, key)
        return None

    def store(self, value: Any) -> None:
        """A driver is about to get this, and may look at the numbers in it without knowing of registers."""
        pending, seen = [value], set()
        while pending and self._free:
            value = pending.pop()
            self.fix(value)
            base = _base_of(value)
            if base is not None and id(value) not in seen and not self.knows(value):
                seen.add(id(value))
                pending += dict.values(value) if issubclass(base, dict) else base.__iter__(value)

    def examine(self, values: Iterable[Any], seen: dict[int, Any] | None = None) -> None:
        """Native code gets these. It may read all of a container or array, and tell other objects apart."""
        for value in values:
            cls = type(value)
            if self.spoilt is not None:
                return
            if cls is float:
                self.fix(value)
            elif cls not in VALUES and not issubclass(cls, Tensor) and id(value) not in (seen or ()):
                seen = {} if seen is None else seen
                seen[id(value)] = value
                self.examine(self._held_by(value), seen)

    def _held_by(self, value: Any) -> Iterable[Any]:
        cls, base = type(value), _base_of(value)
        if base is not None:
            if self.knows(value):  # A driver's own list may be unknown, and is then taken as it is.
                self.open(value)
            return (
                [*dict.keys(value), *dict.values(value)] if issubclass(base, dict) else base.__iter__(value)
            )
        if cls is slice:
            return value.start, value.stop, value.step
        if issubclass(cls, type):
            self.anchor(value)
        elif issubclass(cls, np.ndarray):
            self._check_array(value)
        elif cls is SimpleNamespace or hasattr(cls, "__dataclass_fields__"):
            if not kinds.is_stand_in(cls):
                return self._fields_of(value)
        elif self.knows(value) and not issubclass(cls, (*kinds.CALLABLES, *kinds.SEALED, ModuleType)):
            native = next(each for each in cls.__mro__ if kinds.is_built_in(each))
            if native is not object:
                self.spoil(f"hands a {cls.__name__} to native code")
        return ()

    def _fields_of(self, value: Any) -> Iterable[Any]:
        if type(value).__dictoffset__:
            return [self.state_of(value)]
        return [self.look(_STATE, value, field.name) for field in dataclasses.fields(value)]

    def _check_array(self, array: Any) -> None:
        if self.follows(array):
            if type(array) is not np.ndarray or array.dtype.hasobject or array.nbytes > _MOST_ARRAY_BYTES:
                self.spoil("reads a large array, or one of objects")
            elif self._is_first("array", id(array)):
                self.same(kinds.digest_of, array)

    def _meet_parts(self, register: int, value: Any) -> None:
        cls = type(value)
        base = next((each for each in cls.__mro__ if each in kinds.PARTS), None)
        if base is not None:
            for name in kinds.PARTS[base]:
                part = self.field(value, name) if cls is base else self.look(vars(base)[name].__get__, value)
                if name in ("args", "keywords"):
                    self.open(part)
        elif cls in kinds.GETTERS:
            self.examine([self.read(_keys_of_getter, value)])

    # For the recorder.

    def work(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """A call of PyTorch that no value of the step entered has given this result."""
        if self.spoilt is not None:
            return
        if kinds.autocasts() != self._autocasts:
            return self.spoil("works on weights under an autocast of its own")
        parts = [self._constant(function), self._literal(tuple(args)), self._literal(kwargs)]
        if torch.is_grad_enabled() == self._has_gradients:
            expression = f"{self._constant(corrected)}({', '.join(parts)})"
        else:
            expression = f"{self._constant(_in_grad_mode)}({torch.is_grad_enabled()}, {', '.join(parts)})"
        return self._meet_result(self._assign(expression, is_late=True), result)

    def _meet_result(self, register: int, result: Any) -> None:
        """A list or an array is not kept: the step owns it only if nothing else refers to it."""
        if isinstance(result, np.ndarray):
            digest = f"{self._constant(kinds.digest_of)}(r{register})"
            self._miss_if(register, f"{digest} != {self._constant(kinds.digest_of(result))}")
        elif isinstance(result, (tuple, list)) and type(result) is not torch.Size:
            registers = [self._new(is_late=True) for _ in result]
            self._script.add(f"[{''.join(f'r{each}, ' for each in registers)}] = r{register}", is_late=True)
            for pair in zip(registers, result, strict=True):
                self._meet_result(*pair)
        else:
            self._meet(register, result)

    def _literal(self, value: Any) -> str:
        """An argument of a call of PyTorch, with its containers made anew."""
        cls = type(value)
        if cls is dict:
            pairs = [f"{self._constant(key)}: {self._literal(each)}" for key, each in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if issubclass(cls, (tuple, list)) and cls is not torch.Size:
            items = "".join(f"{self._literal(each)}, " for each in value)
            return f"[{items}]" if issubclass(cls, list) else f"({items})"
        if cls is np.ndarray and not self.knows(value) and value.nbytes <= _MOST_ARRAY_BYTES:
            return f"{self._constant(value.copy('K'))}.copy('K')"
        if issubclass(cls, Tensor) and self.follows(value):
            self._check_strides(value)
        return self._operand(value, [])

    def _check_strides(self, tensor: Tensor) -> None:
        """They decide whether `reshape` copies, and so whether the step may change what that gives."""
        register = self._known[id(tensor)][0]
        if register not in self._late and self._is_first("strides", register):
            with _torch.without_functions():
                if tensor.layout is torch.strided:
                    self._miss_if(
                        register, f"r{register}.stride() != {self._constant(tensor.stride())}", True
                    )
                if tensor.is_complex():
                    self._miss_if(
                        register, f"r{register}.is_conj() is not {self._constant(tensor.is_conj())}"
                    )

    # Expressions.

    def _call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self.spoil(f"makes a read that raises {type(error).__name__}")
            raise

    def _note(self, expression: str, is_late: bool, value: Any) -> None:
        if self.spoilt is None and (expression not in self._done or self._done[expression] is not value):
            if not is_late:  # The step may change a tensor that it made.
                self._done[expression] = value
            self._take(expression, value, is_late)

    def _expression(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[str, bool]:
        used: list[int] = []
        operands = ", ".join([self._operand(arg, used) for arg in args])
        return f"{self._constant(function)}({operands})", not self._late.isdisjoint(used)

    def _operand(self, value: Any, used: list[int]) -> str:
        cls = type(value)
        if issubclass(cls, type):
            self.anchor(value)
        if self.knows(value):
            used.append(self._known[id(value)][0])
            return f"r{used[-1]}"
        if cls is tuple or cls is slice:
            items = value if cls is tuple else (value.start, value.stop, value.step)
            inner = "".join([f"{self._operand(item, used)}, " for item in items])
            return f"({inner})" if cls is tuple else f"slice({inner})"
        if cls in VALUES or value is MISSING or self._is_safe_to_keep(value):
            return self._constant(value)
        self._meet_stranger(value)
        return "None"


def _base_of(container: Any) -> Any:
    """The built-in class of containers that it belongs to, or None."""
    cls = type(container)
    if cls is tuple or cls is list or cls is dict:
        return cls
    return next((base for base in kinds.COLLECTIONS if issubclass(cls, base)), None)


def _is_item_of_list(items: Any, index: Any) -> bool:
    return type(items) is list and type(index) is int and -len(items) <= index < len(items)


def _keys_of_getter(getter: Any) -> Any:
    return getter.__reduce__()[1]


def _in_grad_mode(is_on: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.set_grad_enabled(is_on):
        return corrected(function, args, kwargs)


NO_LOG = Log()
NO_LOG.spoil("is not watched")
