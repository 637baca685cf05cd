"""Which variable of a replay holds each object, and the checks that a value gets when a read gives it."""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch import Tensor

from anyorder import _torch
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.replaying import kinds
from anyorder._tracing.replaying.kinds import VALUES
from anyorder._tracing.replaying.script import Script

_MOST_LINES = 6000  # Compiling more would cost as much as many recordings.
_MOST_FREE_FLOATS = 256


class Registers:
    """With an `outer` one, it serves a part of the step, and its roots are what that one knows."""

    def __init__(self, outer: Registers | None) -> None:
        self.spoilt: str | None = None if outer is None else outer.spoilt
        self._outer = outer
        self._roots: list[int] = []
        self._inherited: list[int] = []  # For each root, its register in the outer log.
        self._script = Script()
        self._constant = self._script.constant
        self._count = 0
        # By address. The object is kept, so that no other takes that.
        self._known: dict[int, tuple[int, Any]] = {}
        self._late: set[int] = set()
        self._free: dict[int, float] = {}  # By register.
        self._fixed: dict[int, Any] = {}  # By address, the floats that the step may also get by no read.
        self._distinct: dict[type, list[int]] = {}
        self._done: dict[Hashable, Any] = {}
        self._owned: dict[int, Any] = {}
        self._own_tables: list[Container[int]] = [self._owned, *(outer._own_tables if outer else ())]

    def spoil(self, reason: str) -> None:
        if self.spoilt is None:
            self.spoilt = reason
            self.release()

    def release(self) -> None:
        for table in (self._known, self._done, self._owned, self._own_tables, self._distinct):
            table.clear()
        self._outer = None

    def own(self, value: Any) -> None:
        """It was made for this recording, from what has been logged, so reads of it are not."""
        if self.spoilt is None:
            self._owned[id(value)] = value

    def disregard(self, addresses: Container[int]) -> None:
        """The same, for whatever is in this table at the time of a read."""
        if self.spoilt is None:
            self._own_tables.append(addresses)

    def knows(self, value: Any) -> bool:
        return id(value) in self._known or self._inherit(value)

    def references_to(self, value: Any) -> int:
        """How many this holds, for whoever counts an object's users."""
        return (id(value) in self._known) + sum(each is value for each in self._done.values())

    def follows(self, value: Any) -> bool:
        """Whether a look into it must be logged. If it must, and cannot be, the log is spoilt."""
        cls, address = type(value), id(value)
        if self.spoilt is not None or cls in VALUES:
            return False
        for table in self._own_tables:
            if address in table:
                return False
        if address in self._known or self._inherit(value):
            return True
        if issubclass(cls, type):
            self.anchor(value)
            return self.spoilt is None
        if not issubclass(cls, kinds.MADE_IN_PASSING) and not kinds.is_stand_in(cls):
            self._meet_stranger(value)
        return False

    def _meet_stranger(self, value: Any) -> None:
        self.spoil(f"reaches a {type(value).__name__} by a read that is not logged")

    def _inherit(self, value: Any) -> bool:
        """An object that the outer log knows becomes a root of this one, which need not check its form."""
        if self._outer is None or type(value) is float or id(value) not in self._outer._known:
            return False
        if id(value) not in self._known:
            self._inherited.append(self._outer._known[id(value)][0])
            self._roots.append(self._new())
            self._know(value, self._roots[-1])
            self._meet_parts(self._roots[-1], value)
        return self.spoilt is None

    def anchor(self, value: Any) -> None:
        """Makes known a class, or an object that lives as long as the process, whatever path led to it."""
        if self.spoilt is not None:
            return
        if id(value) in self._known:
            self.pin(value)
        else:
            is_kept = not isinstance(value, type) or kinds.is_permanent(value)
            self._know(value, self._assign(self._constant(value) if is_kept else self._weakly(value)))
            self._done["pin", id(value)] = None
        if issubclass(type(value), type) and not kinds.is_permanent(value):
            self._check_bases(value)

    def pin(self, value: Any) -> None:
        """A replay must find this very object, if it is known."""
        if not self.knows(value) or not self._is_first("pin", id(value)):
            return
        register, cls = self._known[id(value)][0], type(value)
        if cls is dict or self._is_safe_to_keep(value):  # Only `anchor` pins a dict.
            self._miss_if(register, f"r{register} is not {self._constant(value)}")
        elif cls.__weakrefoffset__ and not issubclass(cls, Tensor):  # `swap_tensors` refuses those.
            self._miss_if(register, f"r{register} is not {self._weakly(value)} or r{register} is None")
        else:
            self.spoil(f"depends on which {cls.__name__} it has")

    def _is_safe_to_keep(self, value: Any) -> bool:
        cls = type(value)
        if issubclass(cls, type):
            return kinds.is_permanent(value)
        if cls in kinds.DESCRIPTORS:
            return kinds.is_permanent(value.__objclass__)
        if issubclass(cls, BuiltinFunctionType):
            owner = value.__self__
            return owner is None or type(owner) is ModuleType or self._is_safe_to_keep(owner)
        return issubclass(cls, kinds.SEALED) and (kinds.is_built_in(cls) or not cls.__weakrefoffset__)

    def _check_bases(self, cls: type) -> None:
        if self._is_first("bases", id(cls)):
            bases = "".join(f"{self._class(base)}, " for base in cls.__mro__)
            self._script.miss_if(f"{self._class(cls)}.__mro__ != ({bases})")

    def _is_first(self, *key: Hashable) -> bool:
        if key in self._done:
            return False
        self._done[key] = None
        return True

    def _weakly(self, value: Any) -> str:
        return f"{self._constant(weakref.ref(value))}()"

    def _class(self, cls: type) -> str:
        return self._constant(cls) if kinds.is_permanent(cls) else self._weakly(cls)

    def _new(self, is_late: bool = False) -> int:
        if len(self._script.lines) > _MOST_LINES:
            self.spoil("reads too much")
        self._count += 1
        if is_late:
            self._late.add(self._count)
        return self._count

    def _assign(self, expression: str, is_late: bool = False) -> int:
        register = self._new(is_late)
        self._script.add(f"r{register} = {expression}", is_late)
        return register

    def _know(self, value: Any, register: int) -> None:
        if self.spoilt is None:
            self._known[id(value)] = register, value

    def _miss_if(self, register: int, test: str, is_strict: bool = False) -> None:
        self._script.miss_if(test, register in self._late, is_strict)

    def _take(self, expression: str, value: Any, is_late: bool) -> None:
        """Logs that the expression gave this value."""
        if value is MISSING or type(value) in kinds.SINGLETONS:
            self._script.miss_if(f"{expression} is not {self._constant(value)}", is_late)
        else:
            self._meet(self._assign(expression, is_late), value)

    def _meet(self, register: int, value: Any) -> None:
        """Checks what a read has put in a register."""
        cls, name = type(value), f"r{register}"
        if self.spoilt is not None:
            return
        if value is MISSING or cls in kinds.SINGLETONS:
            self._miss_if(register, f"{name} is not {self._constant(value)}")
        elif cls in VALUES:
            self._meet_value(register, value)
        elif self.knows(value):
            first = self._known[id(value)][0]
            self._script.miss_if(f"{name} is not r{first}", not self._late.isdisjoint((register, first)))
        elif not kinds.is_stand_in(cls) and not any(id(value) in table for table in self._own_tables):
            self._know(value, register)
            self._meet_object(register, value)

    def _meet_value(self, register: int, value: Any) -> None:
        name, cls = f"r{register}", type(value)
        self._miss_if(register, f"type({name}) is not {self._constant(cls)}")
        if cls is not float or len(self._free) >= _MOST_FREE_FLOATS:
            self._compare(register, value)
            self.note_floats([value])
        elif id(value) in self._known:  # The step's uses of the two cannot be told apart.
            first = self._known[id(value)][0]
            test = f"{name} is not r{first} and not {self._constant(kinds.are_same)}({name}, r{first})"
            self._script.miss_if(test, not self._late.isdisjoint((register, first)), True)
        else:
            self._know(value, register)
            self._free[register] = value

    def _compare(self, register: int, value: Any) -> None:
        name, constant, cls = f"r{register}", self._constant(value), type(value)
        if cls in kinds.EXACTLY_EQUAL or (cls is float and (value > 0 or value < 0)):
            self._miss_if(register, f"{name} != {constant}", cls is not str)
        else:
            self._miss_if(register, f"not {self._constant(kinds.are_same)}({name}, {constant})", True)

    def is_free(self, value: Any) -> bool:
        return type(value) is float and self._known.get(id(value), (0,))[0] in self._free

    def fix(self, value: Any) -> None:
        """If it is a free float, it must from now on be equal."""
        if self.is_free(value):
            register = self._known[id(value)][0]
            self._compare(register, self._free.pop(register))

    def note_floats(self, values: Iterable[Any]) -> None:
        """These reach the step by no register. One, such as a literal, may also be what a read gives."""
        for value in values:
            if type(value) is float:
                self._fixed[id(value)] = value
            elif type(value) in (tuple, list, frozenset):
                self.note_floats(value)

    def _meet_object(self, register: int, value: Any) -> None:
        cls, name = type(value), f"r{register}"
        if issubclass(cls, type):
            self.anchor(value)
        elif issubclass(cls, kinds.SEALED) or self._is_safe_to_keep(value):
            self.pin(value)
        else:
            self._miss_if(register, f"type({name}) is not {self._class(cls)}")
            if register not in self._late:
                self._distinct.setdefault(cls, []).append(register)
            if issubclass(cls, Tensor):
                self._meet_tensor(register, value)
            else:
                self._meet_parts(register, value)

    def _meet_parts(self, register: int, value: Any) -> None:
        raise NotImplementedError

    def _meet_tensor(self, register: int, tensor: Any) -> None:
        cls, name, constant = type(tensor), f"r{register}", self._constant
        if not _torch.has_no_function_override(cls):
            return self.spoil(f"uses a {cls.__name__}, whose attributes may run code")
        with _torch.without_functions():
            if tensor.is_nested:
                return self.spoil("uses a nested tensor")
            tests = [
                f"{name}.dtype is not {constant(tensor.dtype)}",
                f"not {name}.is_cpu" if tensor.is_cpu else f"{name}.device != {constant(tensor.device)}",
                f"{name}.layout is not {constant(tensor.layout)}",
                f"{name}.requires_grad is not {constant(tensor.requires_grad)}",
            ]
            self._miss_if(register, " or ".join(tests))
            self._miss_if(register, f"{name}.shape != {constant(tensor.shape)}", True)
        return None
