"""Emits the product of two of a row's own matrices. Their shapes and strides are known, so it is inline."""

from collections.abc import Callable
from typing import NamedTuple

from anyorder._backends.cpu.arithmetic import across_each, lanes_for
from anyorder._backends.cpu.arrays import Array
from anyorder._backends.cpu.llvm import Function, Register, Variable
from anyorder._backends.cpu.program import View
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import IN_FLIGHT, Tile
from anyorder._ir.ops import Node, Op


class _Method(NamedTuple):
    cost: int  # A rough count of instructions.
    emit: Callable[[Function, Tile, Array, Array, Array], None]
    transposed: bool  # It computes bᵀ aᵀ, into the transpose of the result.


def bmm(function: Function, target: Target, node: Node, a: Array, b: Array, out: Array) -> None:
    tile = Tile.of(target, node.dtype)
    method = _best_method(a.view, b.view, tile)
    method.emit(function, tile, *((b.mT, a.mT, out.mT) if method.transposed else (a, b, out)))


def is_worth_copying(a: View, b: View, tile: Tile) -> bool:
    """Whether a dense copy of `b` repays its cost."""
    copying = 2 * b.shape[-2] * b.shape[-1] + 16
    dense = View.dense(b.buffer, b.shape)
    return copying + _best_method(a, dense, tile).cost < _best_method(a, b, tile).cost


def _best_method(a: View, b: View, tile: Tile) -> _Method:
    (height, depth), width = a.shape[-2:], b.shape[-1]
    methods = []
    for transposed, rows, columns, across in (
        (False, height, width, b.strides[-1]),
        (True, width, height, a.strides[-2]),
    ):
        vectors = -(-columns // tile.lanes)
        stores = rows * (2 * columns if transposed and rows > 1 else vectors)
        loads = -(-rows // tile.rows) * (vectors if across <= 1 else 2 * columns)
        methods.append(_Method(depth * (rows * vectors + loads) + stores, _by_tiles, transposed))
        if a.strides[-1] == 1 == b.strides[-2]:
            dots = rows * (columns * (2 * -(-depth // tile.lanes) + 3) + 4 * vectors)
            methods.append(_Method(dots + stores, _by_dots, transposed))
    return min(methods, key=lambda method: method.cost)


def _by_tiles(function: Function, tile: Tile, a: Array, b: Array, out: Array) -> None:
    """A block of the result stays in registers while the rows of `b` go by."""
    height, width = out.shape
    most_vectors = min(-(-width // tile.lanes), max(tile.vectors, IN_FLIGHT // height))
    most_rows = min(IN_FLIGHT, tile.rows * tile.vectors // most_vectors)
    most_rows = -(-height // -(-height // most_rows))  # A last tile of few rows would wait on its loads.
    for left, columns in function.runs(width, most_vectors * tile.lanes):
        pieces = [(left + at, min(tile.lanes, columns - at)) for at in range(0, columns, tile.lanes)]
        for top, rows in function.runs(height, most_rows):
            _one_tile(function, tile, a, b, out, [top + row for row in range(rows)], pieces)


def _one_tile(
    function: Function,
    tile: Tile,
    a: Array,
    b: Array,
    out: Array,
    rows: list[Register],
    pieces: list[tuple[Register, int]],
) -> None:
    depth = a.shape[1]
    # A small tile keeps several sets of sums, or each multiply-add would wait for the one before.
    sets = max(1, min(4, IN_FLIGHT // (len(rows) * len(pieces)), depth // 4))
    zeros = [function.const(0, tile.scalar.times(lanes_for(count))) for _, count in pieces]
    sums = [[list(map(Variable, zeros)) for _ in rows] for _ in range(sets)]
    for first, count in function.runs(depth, depth if depth <= 4 else sets):
        for turn in range(count):
            weights = [b.at(first + turn).read(*piece) for piece in pieces]
            for row, totals in zip(rows, sums[turn % sets], strict=True):
                factor = a.get(row, first + turn)
                for weight, total in zip(weights, totals, strict=True):
                    total.set(factor.splat(weight.type.lanes).multiply_add(weight, total.get()))
    for i, row in enumerate(rows):
        for j, piece in enumerate(pieces):
            head, *rest = (one_set[i][j].get() for one_set in sums)
            out.at(row).write(*piece, sum(rest, head))


def _by_dots(function: Function, tile: Tile, a: Array, b: Array, out: Array) -> None:
    """Some results at a time, each from a running sum along its own column of `b`."""
    depth = a.shape[1]
    lanes = min(tile.lanes, lanes_for(depth))
    for left, columns in function.runs(out.shape[1], min(IN_FLIGHT, lanes)):
        with function.loop(0, out.shape[0]) as row:
            sums = [Variable(function.const(0, tile.scalar.times(lanes))) for _ in range(columns)]
            for first, count in function.runs(depth, lanes):
                factors = a.at(row).read_with_zeros(first, count).widened(lanes)
                for column, total in enumerate(sums):
                    weights = b.mT.at(left + column).read_with_zeros(first, count).widened(lanes)
                    total.set(factors.multiply_add(weights, total.get()))
            out.at(row).write(left, columns, across_each([total.get() for total in sums], Op.ADD))
