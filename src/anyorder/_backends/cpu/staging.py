"""Emits the copy of a bundle's value between a tensor and a buffer, which has one vector for each element."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.llvm import INT, POINTER, Function, Register, Type
from anyorder._backends.cpu.program import Buffer

_WIDEST_SHUFFLED = 4  # Wider values are better turned in squares.


def emit_staging(
    buffer: Buffer, bundle: int, inside: Register, outside: Register, row_step: Register, inwards: bool
) -> None:
    """`outside` is the first row in the tensor. Values of one type and size share a function."""
    caller, vector, size = inside.function, buffer.scalar.times(bundle), buffer.size // bundle
    name = f"{'stage' if inwards else 'unstage'}_{size}_{vector.suffix}"
    if name not in caller.module.functions:
        attributes = "alwaysinline" if size == 1 else "noinline"  # A single vector can stay in a register.
        _define(caller.module.function(name, [POINTER, POINTER, INT], attributes), vector, size, inwards)
    caller.call(name, [inside, outside, row_step])


def _define(function: Function, vector: Type, size: int, inwards: bool) -> None:
    inside, outside, row_step = function.parameters
    lanes, itemsize = vector.lanes, vector.itemsize
    is_worth_a_branch = size > 1 or lanes > 4
    if is_worth_a_branch and size <= _WIDEST_SHUFFLED:
        with function.when(row_step.equals(size * itemsize)):
            source, destination = (outside, inside) if inwards else (inside, outside)
            height, width = (lanes, size) if inwards else (size, lanes)
            matrix = source.load(vector.times(lanes * size))
            destination.store(
                matrix.shuffle(matrix, [i * width + j for j in range(width) for i in range(height)])
            )
            function.leave()
    if is_worth_a_branch and inwards:
        with function.when(row_step.equals(0)):
            with function.loop(0, size * itemsize, itemsize) as at:
                (inside + at * lanes).store((outside + at).load(vector.times(1)).splat(lanes))
            function.leave()
    for first, count in function.runs(size, lanes):
        piece = vector.times(arithmetic.lanes_for(count))
        rows = [outside + (row_step * row + first * itemsize) for row in range(lanes)]
        elements = [inside + (first + k) * (lanes * itemsize) for k in range(count)]
        if inwards:
            values = arithmetic.transposed([arithmetic.load(row, piece, count, itemsize) for row in rows])
            for element, value in zip(elements, values, strict=False):
                element.store(value)
        else:
            values = [element.load(vector) for element in elements]
            values = arithmetic.transposed(values + values[: piece.lanes - count])
            for row, value in zip(rows, values, strict=True):
                arithmetic.store(row, value, count, itemsize)
