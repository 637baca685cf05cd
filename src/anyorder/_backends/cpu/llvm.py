"""A small writer of LLVM assembly. Text is several times quicker to produce than llvmlite's object model."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Type(NamedTuple):
    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bits(self) -> int:
        """Of one lane."""
        return {"float": 32, "double": 64, "ptr": 64}.get(self.scalar) or int(self.scalar[1:])

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        return (
            ("" if self.lanes == 1 else f"v{self.lanes}") + ("f" if self.is_float else "i") + str(self.bits)
        )

    def of(self, scalar: str) -> Type:
        return Type(scalar, self.lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


BOOL, INT32, INT, POINTER, VOID = Type("i1"), Type("i32"), Type("i64"), Type("ptr"), Type("void")
BYTE, FLOAT, DOUBLE = Type("i8"), Type("float"), Type("double")

# LLVM keeps stack memory in registers only if its offsets are already constants.
_FOLDED = {"add": operator.add, "mul": operator.mul}


class Register:
    """A value in a function. Integers are signed, pointers move in bytes, and floats are never contracted."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def number(self) -> int | None:
        """Its value, if it is a small constant such as an index."""
        return int(self.name) if self.type == INT and self.name.isdigit() and len(self.name) < 10 else None

    def like(self, other: Operand) -> Register:
        return other if isinstance(other, Register) else self.function.const(other, self.type)

    def binary(self, instruction: str, other: Operand) -> Register:
        other = self.like(other)
        if instruction in _FOLDED and self.number is not None and other.number is not None:
            return self.like(_FOLDED[instruction](self.number, other.number))
        return self.function.emit(self.type, f"{instruction} {self}, {other.name}")

    def compare(self, predicate: str, other: Operand) -> Register:
        instruction = "fcmp" if self.type.is_float else "icmp"
        return self.function.emit(
            self.type.of("i1"), f"{instruction} {predicate} {self}, {self.like(other).name}"
        )

    def __add__(self, other: Operand) -> Register:
        if self.type == POINTER:
            offset = self.function.integer(other)
            return self.function.emit(POINTER, f"getelementptr i8, {self}, {offset}") if other else self
        return self.binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.binary("fsub" if self.type.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self.binary("fmul" if self.type.is_float else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Register:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Register:
        quotient = self.binary("fdiv", other)
        # LLVM 22 takes two lanes of zeros to give zero here, and drops the mask that hides their NaN.
        return quotient if self.type.lanes == 1 else quotient.intrinsic("arithmetic.fence")

    def __rtruediv__(self, other: float) -> Register:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Register:
        """For integers that are not negative."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Register:
        """For integers that are not negative."""
        return self.binary("urem", other)

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Register:
        return self.intrinsic("fabs") if self.type.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.binary("ashr", other)

    def __lt__(self, other: Operand) -> Register:
        return self.compare("olt" if self.type.is_float else "slt", other)

    def __le__(self, other: Operand) -> Register:
        return self.compare("ole" if self.type.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare("ogt" if self.type.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Register:
        return self.compare("oge" if self.type.is_float else "sge", other)

    def equals(self, other: Operand) -> Register:
        return self.compare("oeq" if self.type.is_float else "eq", other)

    def differs(self, other: Operand) -> Register:
        return self.compare("une" if self.type.is_float else "ne", other)

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        """Two plain numbers are taken as integers."""
        model = if_true if isinstance(if_true, Register) else self.function.integer(if_false)
        return self.function.emit(model.type, f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def any(self) -> Register:
        """Whether any lane of a vector of booleans is true."""
        bits = Type(f"i{self.type.lanes}")
        return self.function.emit(bits, f"bitcast {self} to {bits}").differs(0)

    def at_most(self, limit: Operand) -> Register:
        """A NaN stays; a NaN limit is ignored."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Register:
        """A NaN stays; a NaN limit is ignored."""
        return (self < limit).select(limit, self)

    def cast(self, instruction: str, scalar: str) -> Register:
        target = self.type.of(scalar)
        return self.function.emit(target, f"{instruction} {self} to {target}")

    def opaque(self) -> Register:
        """The same value, of which LLVM's loop passes know nothing. Poison becomes some fixed value."""
        return self.function.emit(self.type, f"freeze {self}")

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """An intrinsic whose arguments and result all have this type."""
        args = [self, *map(self.like, others)]
        return self.function.call(f"llvm.{name}.{self.type.suffix}", args, self.type)

    def multiply_add(self, factor: Operand, addend: Operand) -> Register:
        """One rounding where the target has the instruction, and two elsewhere."""
        return self.intrinsic("fmuladd", factor, addend)

    def lane(self, index: int) -> Register:
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.times(1), f"extractelement {self}, i32 {index}")

    def shuffle(self, other: Register, lanes: Sequence[int]) -> Register:
        """Picks lanes from this vector followed by the other."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        text = f"shufflevector {self}, {other}, <{len(lanes)} x i32> <{mask}>"
        return self.function.emit(self.type.times(len(lanes)), text)

    def splat(self, lanes: int) -> Register:
        if lanes == 1:
            return self
        vector = self.function.vector([self], lanes)
        return vector.shuffle(vector, [0] * lanes)

    def widened(self, lanes: int) -> Register:
        """The same lanes, followed by zeros."""
        own = self.type.lanes
        if own == lanes:
            return self
        if own == 1:
            return self.function.vector([self], lanes)
        return self.shuffle(self.like(0), [min(lane, own) for lane in range(lanes)])

    def load(self, type: Type = INT) -> Register:
        return self.function.emit(type, f"load {type}, {self}, align {max(type.bits // 8, 1)}")

    def store(self, value: Register) -> None:
        self.function.do(f"store {value}, {self}, align {max(value.type.bits // 8, 1)}")


Operand = Register | float


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Register) -> None:
        self._type = initial.type
        self._slot = initial.function.stack(initial.type)
        self.set(initial)

    def get(self) -> Register:
        return self._slot.load(self._type)

    def set(self, value: Register) -> None:
        self._slot.store(value)


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[Type], attributes: str = "") -> None:
        self.module, self.name = module, name
        self.parameters = [Register(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self._attributes = attributes
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._shared: dict[object, Any] = {}

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        header = f"define void @{self.name}({parameters}) nounwind {self._attributes} #0 {{"
        return "\n".join([header, *self._slots, *self._lines, "ret void", "}"])

    def do(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: Type, text: str) -> Register:
        name = "%" + self._fresh_name()
        self._lines.append(f"{name} = {text}")
        return Register(self, type, name)

    def const(self, number: float, type: Type = INT) -> Register:
        text = _float_literal(number, type) if type.is_float else str(int(number))
        return Register(self, type, text if type.lanes == 1 else f"splat ({type.scalar} {text})")

    def integer(self, value: Operand) -> Register:
        return value if isinstance(value, Register) else self.const(value)

    def vector(self, scalars: Sequence[Register], lanes: int) -> Register:
        """The scalars in the first lanes, and zeros after them."""
        if lanes == 1:
            return scalars[0]
        vector = self.const(0, scalars[0].type.times(lanes))
        for lane, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def literal(self, numbers: Sequence[int], scalar: Type) -> Register:
        text = ", ".join(f"{scalar} {number}" for number in numbers)
        return Register(self, scalar.times(len(numbers)), f"<{text}>")

    def address_of(self, name: str) -> Register:
        return Register(self, POINTER, f"@{name}")

    def linked(self, address: int) -> Register:
        """A pointer to code that is already in this process.

        The loader writes it to a table, so that the module's text is the same in every process.
        """
        links = self.module.links
        if address not in links:
            links.append(address)
        return (self.address_of("links") + 8 * links.index(address)).load(POINTER)

    def stack(self, type: Type, count: int = 1) -> Register:
        name = "%" + self._fresh_name()
        self._slots.append(f"{name} = alloca {type if count == 1 else f'[{count} x {type}]'}")
        return Register(self, POINTER, name)

    def call(self, callee: str | Register, args: Sequence[Operand], returns: Type = VOID) -> Register:
        """Calls a function by name or through a pointer. Plain numbers are passed as integers."""
        registers = [self.integer(arg) for arg in args]
        if isinstance(callee, str):
            types = ", ".join(str(register.type) for register in registers)
            self.module.declarations[callee] = f"declare {returns} @{callee}({types})"
            callee = self.address_of(callee)
        text = f"call {returns} {callee.name}({', '.join(map(str, registers))})"
        if returns != VOID:
            return self.emit(returns, text)
        self.do(text)
        return Register(self, VOID, "")

    def once(self, key: object, make: Callable[[], T]) -> T:
        """What `make` emits, or the same from an earlier call with this key that is sure to have run."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def leave(self) -> None:
        """Returns early."""
        self.do(f"ret void\n{self._fresh_name()}:")

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, after = self._fresh_name(), self._fresh_name()
        self.do(f"br {condition}, label %{then}, label %{after}\n{then}:")
        with self._optional():
            yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        """Counts upwards, as `range` does."""
        first = self.integer(start)
        low, high, stride = (self.integer(edge).number for edge in (start, stop, step))
        if low is not None and high is not None and stride is not None and low < high <= low + stride:
            yield first
            return
        counter = Variable(first)
        body, after = self._fresh_name(), self._fresh_name()
        self.do(f"br {first < stop}, label %{body}, label %{after}\n{body}:")
        index = counter.get()
        with self._optional():
            yield index
        following = index + step
        counter.set(following)
        self.do(f"br {following < stop}, label %{body}, label %{after}\n{after}:")

    @contextmanager
    def repeat(self, condition: Callable[[], Register]) -> Iterator[None]:
        """For as long as the condition holds."""
        test = self._fresh_name()
        self.do(f"br label %{test}\n{test}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{test}\n{self._fresh_name()}:")

    def runs(self, size: int, most: int) -> Iterator[tuple[Register, int]]:
        """The start and the length of a run: once within a loop over the full runs, and once for the rest."""
        whole = size - size % most
        if whole:
            with self.loop(0, whole, most) as start:
                yield start, most
        if whole < size:
            yield self.const(whole), size - whole

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """Round code that may be skipped, so that nothing after it shares its values."""
        before = len(self._shared)
        yield
        while len(self._shared) > before:
            self._shared.popitem()

    def _fresh_name(self) -> str:
        self._names += 1
        return f"v{self._names}"


class Module:
    """Its text ends by naming attribute group #0, which `Target.emit_object` defines."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []
        self.links: list[int] = []

    def function(self, name: str, parameters: Sequence[Type], attributes: str = "") -> Function:
        function = self.functions[name] = Function(self, name, parameters, attributes)
        return function

    def __str__(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        table = [f"@links = dso_local global [{len(self.links)} x ptr] zeroinitializer"] * bool(self.links)
        return "\n".join([*table, *self.globals, *external, *map(str, self.functions.values())])


def _float_literal(number: float, type: Type) -> str:
    """LLVM wants the bits of a double, even for a float, and it must be exact in the narrower type."""
    if type.bits == 32:
        try:
            (number,) = struct.unpack("f", struct.pack("f", number))
        except OverflowError:
            number *= float("inf")
    return "0x" + struct.pack(">d", number).hex().upper()
