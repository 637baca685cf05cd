"""Elementwise ops on registers, and moving vectors to and from memory."""

import math
from collections.abc import Callable, Iterable, Sequence

from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.llvm import BOOL, BYTE, INT32, Function, Operand, Register, Type
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import STORED
from anyorder._ir.ops import DType, Node, Op

INSTRUCTIONS: dict[Op, Callable[..., Register]] = {
    Op.NEG: Register.__neg__,
    Op.ABS: abs,
    Op.SIGN: lambda x: (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0)),
    Op.SQRT: lambda x: x.intrinsic("sqrt"),
    Op.ADD: Register.__add__,
    Op.SUB: Register.__sub__,
    Op.MUL: Register.__mul__,
    Op.DIV: Register.__truediv__,
    Op.QUOTIENT: lambda a, b: b.equals(-1).select(-a, a.binary("sdiv", _safe_divisor(b))),
    Op.FMOD: lambda a, b: a.binary("srem", _safe_divisor(b)),  # Of integers.
    Op.MAXIMUM: lambda a, b: b.differs(b).select(b, a.at_least(b)),
    Op.MINIMUM: lambda a, b: b.differs(b).select(b, a.at_most(b)),
    Op.AND: Register.__and__,
    Op.OR: Register.__or__,
    Op.XOR: Register.__xor__,
    Op.LT: Register.__lt__,
    Op.LE: Register.__le__,
    Op.EQ: Register.equals,
    Op.NE: Register.differs,
    Op.WHERE: Register.select,
}


def identity(combine: Op, type: Type) -> float:
    """Of ADD or MAXIMUM."""
    return 0 if combine is Op.ADD else -math.inf if type.is_float else -(1 << 63)


def compute(
    function: Function,
    target: Target,
    lanes: int,
    nodes: Sequence[Node],
    indices: Iterable[int],
    values: dict[int, Register],
) -> None:
    """Adds elementwise nodes and constants to `values`, which holds the arguments of the first."""
    for index in indices:
        node = nodes[index]
        args = [values[arg] for arg in node.args]
        type = (BOOL if node.dtype is DType.BOOL else STORED[node.dtype]).times(lanes)
        if node.op is Op.CONST:
            values[index] = function.const(node.number, type)
        elif node.op is Op.CAST:
            values[index] = _cast(args[0], type)
        elif node.op in FUNCTIONS and type.is_float:
            values[index] = FUNCTIONS[node.op](target, *args)
        else:
            values[index] = INSTRUCTIONS[node.op](*args)


def _safe_divisor(divisor: Register) -> Register:
    """The processor traps on zero, and on the least integer over -1."""
    return (divisor.equals(0) | divisor.equals(-1)).select(divisor.like(1), divisor)


def _cast(x: Register, type: Type) -> Register:
    if type.scalar == BOOL.scalar:
        return x.differs(0)
    if x.type.scalar == BOOL.scalar:
        return x.select(x.function.const(1, type), 0)
    if not type.is_float:
        return x.cast("fptosi", type.scalar).opaque()
    instruction = "sitofp" if not x.type.is_float else "fpext" if type.bits > x.type.bits else "fptrunc"
    return x.cast(instruction, type.scalar)


def from_memory(value: Register) -> Register:
    return value.differs(0) if value.type.scalar == BYTE.scalar else value


def to_memory(value: Register) -> Register:
    return value.cast("zext", BYTE.scalar) if value.type.scalar == BOOL.scalar else value


def clamped(index: Register, size: int) -> Register:
    """The nearest index in range, whatever the number is: padding may hold anything."""
    return index.at_least(0).at_most(size - 1)


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def first_lanes(function: Function, count: int, lanes: int) -> Register:
    return function.literal([int(lane < count) for lane in range(lanes)], BOOL)


def load(pointer: Register, type: Type, count: int, stride: Operand) -> Register:
    """Reads `count` numbers, `stride` bytes apart, into the first lanes. It touches no other memory."""
    function, itemsize = pointer.function, type.itemsize
    if stride == 0:
        return pointer.load(type.times(1)).splat(type.lanes)
    if stride != itemsize:
        scalars = [(pointer + stride * lane).load(type.times(1)) for lane in range(count)]
        return function.vector(scalars, type.lanes)
    return load_where(
        None if count == type.lanes else first_lanes(function, count, type.lanes), pointer, type
    )


def load_where(mask: Register | None, pointer: Register, type: Type) -> Register:
    if mask is None:
        return pointer.load(type)
    function = pointer.function
    args = [pointer, function.const(type.itemsize, INT32), mask, function.const(0, type)]
    return function.call(f"llvm.masked.load.{type.suffix}.p0", args, type)


def store(pointer: Register, value: Register, count: int, stride: Operand) -> None:
    """Writes the first `count` lanes, `stride` bytes apart. It touches no other memory."""
    function, type = pointer.function, value.type
    if stride != type.itemsize:
        for lane in range(count):
            (pointer + stride * lane).store(value.lane(lane))
    else:
        store_where(None if count == type.lanes else first_lanes(function, count, type.lanes), pointer, value)


def store_where(mask: Register | None, pointer: Register, value: Register) -> None:
    if mask is None:
        pointer.store(value)
    else:
        args = [value, pointer, pointer.function.const(value.type.itemsize, INT32), mask]
        pointer.function.call(f"llvm.masked.store.{value.type.suffix}.p0", args)


def prefetch(pointer: Register, locality: int) -> None:
    """A hint, which never faults, wherever it points. Locality 3 is the L1 cache, and 2 the L2."""
    flags = [pointer.function.const(flag, INT32) for flag in (0, locality, 1)]
    pointer.function.call("llvm.prefetch.p0", [pointer, *flags])


def across_lanes(value: Register, combine: Op) -> Register:
    while (half := value.type.lanes // 2) > 0:
        low, high = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
        value = INSTRUCTIONS[combine](low, high)
    return value


def across_each(vectors: list[Register], combine: Op) -> Register:
    """Lane i combines the lanes of vector i. Each round pairs neighbours, and makes one vector of two."""
    vectors = vectors + [vectors[0].like(0)] * (lanes_for(len(vectors)) - len(vectors))
    for _ in range(vectors[0].type.lanes.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        span = vectors[0].type.lanes * min(2, len(vectors))
        halves = [[x.shuffle(y, range(first, span, 2)) for first in (0, 1)] for x, y in pairs]
        vectors = [INSTRUCTIONS[combine](*pair) for pair in halves]
    return vectors[0]


def transposed(rows: list[Register]) -> list[Register]:
    """The columns, for sizes that are powers of two. Short rows are first joined into fewer vectors."""
    height, width = len(rows), rows[0].type.lanes
    if width == 1:
        return [rows[0].function.vector(rows, height)]
    while rows[0].type.lanes < height:
        span = range(2 * rows[0].type.lanes)
        rows = [first.shuffle(second, span) for first, second in zip(rows[::2], rows[1::2], strict=True)]
    lanes, half = rows[0].type.lanes, len(rows) // 2
    # Each round interleaves the two halves of all the numbers, which turns their positions by one bit.
    patterns = [
        [side * lanes + at + i for i in range(lanes // 2) for side in (0, 1)] for at in (0, lanes // 2)
    ]
    for _ in range(height.bit_length() - 1):
        rows = [rows[i].shuffle(rows[half + i], pattern) for i in range(half) for pattern in patterns]
    return [row.shuffle(row, range(at, at + height)) for row in rows for at in range(0, lanes, height)]


def fill(pointer: Register, vector: Type, size: int, number: float) -> None:
    _write_all(pointer, vector, size, lambda at, type, count: pointer.function.const(number, type))


def copy(destination: Register, source: Register, vector: Type, size: int) -> None:
    _write_all(
        destination, vector, size, lambda at, type, count: load(source + at, type, count, type.itemsize)
    )


def add_to(destination: Register, source: Register, vector: Type, size: int) -> None:
    def total(at: Register, type: Type, count: int) -> Register:
        first, second = (load(start + at, type, count, type.itemsize) for start in (destination, source))
        return first + second

    _write_all(destination, vector, size, total)


def _write_all(
    pointer: Register, vector: Type, size: int, value: Callable[[Register, Type, int], Register]
) -> None:
    for start, count in pointer.function.runs(size, vector.lanes):
        at = start * vector.itemsize
        store(pointer + at, value(at, vector.times(lanes_for(count)), count), count, vector.itemsize)
