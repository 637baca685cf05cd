"""Elementwise ops on registers, and moving vectors to and from memory."""

import math
from collections.abc import Callable, Iterable, Sequence

from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.llvm import INT32, Function, Operand, Register, Type
from anyorder._backends.cpu.target import Target
from anyorder._ir.ops import Node, Op

IDENTITY = {Op.ADD: 0.0, Op.MAXIMUM: -math.inf}

_COMPARISONS: dict[Op, Callable[[Register, Register], Register]] = {
    Op.LT: Register.__lt__,
    Op.LE: Register.__le__,
    Op.EQ: Register.equals,
    Op.NE: Register.differs,
}

INSTRUCTIONS: dict[Op, Callable[..., Register]] = {
    Op.NEG: Register.__neg__,
    Op.ABS: lambda x: x.intrinsic("fabs"),
    Op.SIGN: lambda x: (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0)),
    Op.SQRT: lambda x: x.intrinsic("sqrt"),
    Op.ADD: Register.__add__,
    Op.SUB: Register.__sub__,
    Op.MUL: Register.__mul__,
    Op.DIV: Register.__truediv__,
    Op.MAXIMUM: lambda a, b: b.differs(b).select(b, a.at_least(b)),
    Op.MINIMUM: lambda a, b: b.differs(b).select(b, a.at_most(b)),
}


def compute(
    function: Function,
    target: Target,
    type: Type,
    nodes: Sequence[Node],
    indices: Iterable[int],
    values: dict[int, Register],
) -> None:
    """Adds elementwise nodes and constants to `values`, which holds the arguments of the first."""
    truths: dict[int, Register] = {}
    for index in indices:
        node = nodes[index]
        args = [values[arg] for arg in node.args]
        if node.op is Op.CONST:
            values[index] = function.const(float(node.attrs[0]), type)
        elif node.op in _COMPARISONS:
            truths[index] = _COMPARISONS[node.op](*args)
            values[index] = truths[index].select(function.const(1, type), 0)
        elif node.op is Op.WHERE:
            values[index] = (truths.get(node.args[0]) or args[0].differs(0)).select(args[1], args[2])
        elif node.op in INSTRUCTIONS:
            values[index] = INSTRUCTIONS[node.op](*args)
        else:
            values[index] = FUNCTIONS[node.op](target, *args)


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def first_lanes(function: Function, count: int, lanes: int) -> Register:
    bits = ", ".join(f"i1 {int(lane < count)}" for lane in range(lanes))
    return Register(function, Type("i1", lanes), f"<{bits}>")


def load(pointer: Register, type: Type, count: int, stride: Operand) -> Register:
    """Reads `count` numbers, `stride` bytes apart, into the first lanes. It touches no other memory."""
    function, itemsize = pointer.function, type.bits // 8
    if stride == 0:
        return pointer.load(type.times(1)).splat(type.lanes)
    if stride != itemsize:
        scalars = [(pointer + stride * lane).load(type.times(1)) for lane in range(count)]
        return function.vector(scalars, type.lanes)
    if count == type.lanes:
        return pointer.load(type)
    mask = first_lanes(function, count, type.lanes)
    args = [pointer, function.const(itemsize, INT32), mask, function.const(0, type)]
    return function.call(f"llvm.masked.load.{type.suffix}.p0", args, type)


def store(pointer: Register, value: Register, count: int, stride: Operand) -> None:
    """Writes the first `count` lanes, `stride` bytes apart. It touches no other memory."""
    function, type = pointer.function, value.type
    if stride != type.bits // 8:
        for lane in range(count):
            (pointer + stride * lane).store(value.lane(lane))
    elif count == type.lanes:
        pointer.store(value)
    else:
        args = [
            value,
            pointer,
            function.const(type.bits // 8, INT32),
            first_lanes(function, count, type.lanes),
        ]
        function.call(f"llvm.masked.store.{type.suffix}.p0", args)


def across_lanes(value: Register, combine: Op) -> Register:
    while (half := value.type.lanes // 2) > 0:
        low, high = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
        value = INSTRUCTIONS[combine](low, high)
    return value


def transposed(rows: list[Register]) -> list[Register]:
    """Interleaving the two halves of the rows, once for each bit of the size, transposes a square."""
    size, half = len(rows), len(rows) // 2
    patterns = [[side * size + start + i for i in range(half) for side in (0, 1)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].shuffle(rows[half + i], pattern) for i in range(half) for pattern in patterns]
    return rows


def fill(pointer: Register, vector: Type, size: int, number: float) -> None:
    _write_all(pointer, vector, size, lambda at, type, count: pointer.function.const(number, type))


def copy(destination: Register, source: Register, vector: Type, size: int) -> None:
    _write_all(
        destination, vector, size, lambda at, type, count: load(source + at, type, count, type.bits // 8)
    )


def _write_all(
    pointer: Register, vector: Type, size: int, value: Callable[[Operand, Type, int], Register]
) -> None:
    itemsize, tail = vector.bits // 8, size % vector.lanes
    end = (size - tail) * itemsize
    if end:
        with pointer.function.loop(0, end, vector.lanes * itemsize) as at:
            (pointer + at).store(value(at, vector, vector.lanes))
    if tail:
        store(pointer + end, value(end, vector.times(lanes_for(tail)), tail), tail, itemsize)
