"""Emits a stable ARGSORT of one line, by whichever of three methods suits its length and its readers."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import BOOL, INT, Function, Operand, Register, Type, Variable
from anyorder._backends.cpu.program import View
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import DType, Node, Op, Shape
from anyorder._ir.scan import Scan

_DIGIT_BITS = 8
_MOST_SELECTED = 64


def _is_short(size: int, tile: Tile) -> bool:
    return size <= max(64, 12 * tile.lanes)


def needed_part(scan: Scan, index: int, order: View) -> View:
    """A few places at one end of a long order, if slices read no more than that. Otherwise all of it."""
    axis, size = len(order.shape) - 1, order.shape[-1]
    readers = [node for node in scan.nodes if index in node.args]
    is_result = any(index in result.terms for result in scan.results)
    if is_result or any(node.op is not Op.SLICE or node.attrs[0] != axis for node in readers):
        return order
    start, stop = min(node.attrs[1] for node in readers), max(node.attrs[2] for node in readers)
    start, count = (0, stop) if stop <= size - start else (start, size - start)
    if count > min(_MOST_SELECTED, size // 16):
        return order
    return order.slice((*order.shape[:-1], count), axis, start)


def scratch_shapes(x: View, order: View, target: Target) -> list[Shape]:
    """Of integers: the keys, and for a whole order, a second one and a count for each digit."""
    size = x.shape[-1]
    if order.shape[-1] < size:
        return [order.shape[-1:]]
    return [] if _is_short(size, Tile.of(target, x.buffer.dtype)) else [(size,), (size,), (1 << _DIGIT_BITS,)]


def sorting_cost(x: View, order: View, target: Target) -> int:
    """For each element."""
    size, tile = x.shape[-1], Tile.of(target, x.buffer.dtype)
    if order.shape[-1] < size:
        return 4
    return 4 + 4 * size // tile.lanes if _is_short(size, tile) else 16 * tile.itemsize


def argsort(function: Function, target: Target, node: Node, x: Array, out: Array, *scratch: Array) -> None:
    tile = Tile.of(target, x.view.buffer.dtype)
    if out.shape != x.shape:
        _by_insertion(function, tile, x, out, *scratch)
    elif scratch:
        _by_digits(function, target, x, out, *scratch)
    else:
        _by_counting(function, tile, x, out)


def _by_counting(function: Function, tile: Tile, x: Array, out: Array) -> None:
    """Counts, for each element, those that come before it. That is quadratic, but has no branch."""
    (size,), integer = x.shape, Type(f"i{tile.scalar.bits}")
    for first, count in function.runs(size, tile.lanes):
        own = _key(x.read(first, count))
        lanes = own.type.lanes
        offsets = function.vector([function.const(k, integer) for k in range(count)], lanes)
        places = _resized(first, integer).splat(lanes) + offsets
        rank = Variable(own.like(0))
        with function.loop(0, size) as index:
            other = _key(x.get(index)).splat(lanes)
            is_earlier = _resized(index, integer).splat(lanes) < places
            is_before = (other < own) | (other.equals(own) & is_earlier)
            rank.set(rank.get() + is_before.cast("zext", integer.scalar))
        for lane in range(count):
            out.set(first + lane, _resized(rank.get().lane(lane), INT))


def _by_digits(
    function: Function, target: Target, x: Array, out: Array, keys: Array, other: Array, counts: Array
) -> None:
    """A radix sort from the lowest digit up, which passes the order back and forth."""
    (size,), (digits,), bits = x.shape, counts.shape, x.view.buffer.scalar.bits
    with function.loop(0, size) as index:
        keys.set(_resized(_key(x.get(index)), INT) ^ -(1 << bits - 1), index)  # As unsigned numbers.
        out.set(index, index)

    def one_pass(shift: Register, source: Array, destination: Array) -> None:
        arithmetic.fill(counts.pointer, Tile.of(target, DType.INT64).vector, digits, 0)
        with function.loop(0, size) as index:
            digit = (keys.get(index) >> shift) & digits - 1
            counts.set(counts.get(digit) + 1, digit)
        before = Variable(function.const(0))
        with function.loop(0, digits) as digit:
            count = counts.get(digit)
            counts.set(before.get(), digit)
            before.set(before.get() + count)
        with function.loop(0, size) as position:
            index = source.get(position)
            digit = (keys.get(index) >> shift) & digits - 1
            place = counts.get(digit)
            counts.set(place + 1, digit)
            destination.set(index, place)

    with function.loop(0, bits, 2 * _DIGIT_BITS) as shift:
        one_pass(shift, out, other)
        one_pass(shift + _DIGIT_BITS, other, out)


def _by_insertion(function: Function, tile: Tile, x: Array, out: Array, keys: Array) -> None:
    """Keeps the best so far in order, and looks only at the lanes that hold something better."""
    (size,), (kept,), is_far_end = x.shape, out.shape, out.view.offset > 0

    def mirrored(position: Operand, length: int) -> Register:
        """The far end of the order is the near end for the reversed line, with its keys turned over."""
        return function.integer(length - 1 - position if is_far_end else position)

    def key(value: Register) -> Register:
        return ~_key(value) if is_far_end else _key(value)

    def insert(position: Register) -> None:
        index = mirrored(position, size)
        own, place = _resized(key(x.get(index)), INT), Variable(position.at_most(kept - 1))
        with function.when((position < kept) | (own < keys.get(kept - 1))):
            with function.repeat(lambda: (place.get() > 0) & (own < keys.get((place.get() - 1).at_least(0)))):
                keys.set(keys.get(place.get() - 1), place.get())
                out.set(out.get(mirrored(place.get() - 1, kept)), mirrored(place.get(), kept))
                place.set(place.get() - 1)
            keys.set(own, place.get())
            out.set(index, mirrored(place.get(), kept))

    def insert_lanes(first: Register, count: int, left: Variable) -> None:
        with function.repeat(lambda: left.get().differs(0)):
            zeros = "ctlz" if is_far_end else "cttz"
            skipped = function.call(f"llvm.{zeros}.i64", [left.get(), function.const(1, BOOL)], INT)
            lane = 63 - skipped if is_far_end else skipped
            left.set(left.get() ^ (function.const(1) << lane))
            insert(first + (count - 1 - lane if is_far_end else lane))

    for first, count in function.runs(size, tile.lanes):
        candidates = key(x.read(size - count - first if is_far_end else first, count))
        worst = _resized(keys.get(kept - 1), candidates.type.times(1)).splat(candidates.type.lanes)
        every = (1 << count) - 1
        insert_lanes(
            first, count, Variable((first < kept).select(every, _as_bits(candidates < worst) & every))
        )


def _as_bits(flags: Register) -> Register:
    """The first lane is the lowest bit."""
    bits = Type(f"i{flags.type.lanes}")
    return flags.function.emit(bits, f"bitcast {flags} to {bits}").cast("zext", INT.scalar)


def _key(value: Register) -> Register:
    """Integers in the order of the numbers, with both zeros equal, and NaN last."""
    if not value.type.is_float:
        return value
    bits = value.cast("bitcast", f"i{value.type.bits}")
    largest = (1 << (value.type.bits - 1)) - 1
    return value.differs(value).select(bits.like(largest), (bits < 0).select(-(bits & largest), bits))


def _resized(number: Register, integer: Type) -> Register:
    if number.type == integer:
        return number
    return number.cast("sext" if integer.bits > number.type.bits else "trunc", integer.scalar)
