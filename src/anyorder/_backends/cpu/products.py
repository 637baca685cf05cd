"""The matrix product: one register tile inside plain loops, with run-time sizes."""

from typing import NamedTuple

from anyorder._backends.cpu.llvm import INT, INT32, POINTER, Function, Module, Operand, Register, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import flushing_subnormals, share, task_function
from anyorder._backends.cpu.tiles import CACHE_LINE, Tile

# The part of a panel that the tiles of one pass share, with the rows that they read, stays in the L2 cache.
DEPTH_BLOCK = 512
# Multiply-adds that a core keeps in flight: two units, four cycles each.
_IN_FLIGHT = 8


class Product(NamedTuple):
    """C = A B, or C += A B. Steps are in bytes. B and C are padded to whole vectors, so nothing is masked."""

    rows: Operand
    vectors: Operand  # The width of B and C.
    depth: Operand
    a: Operand
    a_row_step: Operand
    a_depth_step: Operand
    b: Operand
    b_depth_step: Operand
    b_panel_step: Operand
    c: Operand
    c_row_step: Operand
    accumulate: Operand
    tasks: Operand  # They split the panels of columns.
    flush: Operand  # Whether a task must itself turn on the flushing of subnormal numbers.


def define_product(module: Module, target: Target, tile: Tile) -> None:
    """Defines the task `product`, whose context is a `Product`."""
    shapes = [(rows, vectors) for rows in range(1, tile.rows + 1) for vectors in range(1, tile.vectors + 1)]
    function = task_function(module, "product")
    begin, end, context = function.parameters
    pointers = [Product._fields.index(name) for name in "abc"]
    rows, vectors, depth, a, a_row, a_depth, b, b_depth, b_panel, c, c_row, accumulate, tasks, flush = (
        (context + 8 * position).load(POINTER if position in pointers else INT)
        for position in range(len(Product._fields))
    )
    tiles = [_define_tile(module, tile, *shape).name for shape in shapes]
    module.globals.append(
        f"@tiles = internal constant [{len(tiles)} x ptr] [{', '.join('ptr @' + t for t in tiles)}]"
    )

    first_panel, last_panel = Variable(begin), Variable((vectors + (tile.vectors - 1)) // tile.vectors)
    with function.when(tasks > 1):
        panels = last_panel.get()
        first_panel.set(share(panels, begin, tasks))
        last_panel.set(share(panels, end, tasks))
    with (
        flushing_subnormals(function, target, flush.differs(0)),
        function.loop(0, depth, DEPTH_BLOCK) as k,
        function.loop(first_panel.get(), last_panel.get()) as panel,
    ):
        width = (vectors - panel * tile.vectors).at_most(tile.vectors)
        part = (depth - k).at_most(DEPTH_BLOCK)
        panel_b = b + (panel * b_panel + k * b_depth)
        panel_c = c + panel * (tile.columns * tile.itemsize)
        ahead, start = Variable(panel_b + b_panel), Variable(function.const(0))
        with function.loop(0, (rows + (tile.rows - 1)) // tile.rows):
            row, left = start.get(), rows - start.get()
            # The last two tiles share their rows evenly, since a tile of few rows waits on its loads.
            height = (left <= tile.rows).select(left, ((left + 1) >> 1).at_most(tile.rows))
            entry = ((height - 1) * tile.vectors + width - 1) * 8
            corners = [a + (row * a_row + k * a_depth), panel_b, panel_c + row * c_row]
            function.call(
                (function.address_of("tiles") + entry).load(POINTER),
                [*corners, part, accumulate | k, ahead.get(), a_row, a_depth, b_depth, c_row],
            )
            start.set(row + height)
            ahead.set(ahead.get() + part * CACHE_LINE)


def _define_tile(module: Module, tile: Tile, rows: int, vectors: int) -> Function:
    function = module.function(
        f"tile_{rows}_{vectors}", [POINTER] * 3 + [INT, INT, POINTER] + [INT] * 4, "noinline"
    )
    a, b, c, depth, accumulate, ahead, a_row, a_depth, b_depth, c_row = function.parameters
    width = tile.lanes * tile.itemsize
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    # A small tile keeps several sets of sums, or each multiply-add would wait for the one before.
    sets = min(4, max(1, _IN_FLIGHT // len(cells)))
    sums = [{cell: Variable(function.const(0, tile.vector)) for cell in cells} for _ in range(sets)]
    row_offsets = [a_row * row for row in range(rows)]
    next_a, next_b = Variable(a), Variable(b)

    def advance(into: dict[tuple[int, int], Variable]) -> None:
        weights = [(next_b.get() + vector * width).load(tile.vector) for vector in range(vectors)]
        for row in range(rows):
            factor = (next_a.get() + row_offsets[row]).load(tile.scalar).splat(tile.lanes)
            for vector, weight in enumerate(weights):
                into[row, vector].set(factor.multiply_add(weight, into[row, vector].get()))
        next_a.set(next_a.get() + a_depth)
        next_b.set(next_b.get() + b_depth)

    is_full_width = vectors == tile.vectors and sets == 1
    if is_full_width:
        for row, vector in cells:
            _prefetch(c + c_row * row + vector * width)
    with function.loop(0, depth - (sets - 1), sets) as k:
        if is_full_width:  # The tiles of one panel bring in the next between them.
            _prefetch(ahead + k * CACHE_LINE, locality=2)
        for one_set in sums:
            advance(one_set)
    if sets > 1:
        with function.loop(0, depth % sets):
            advance(sums[0])
        for cell in cells:
            first, *rest = (one_set[cell].get() for one_set in sums)
            sums[0][cell].set(sum(rest, first))
    places = {(row, vector): c + c_row * row + vector * width for row, vector in cells}
    with function.when(accumulate.differs(0)):
        for cell, place in places.items():
            sums[0][cell].set(sums[0][cell].get() + place.load(tile.vector))
    for cell, place in places.items():
        place.store(sums[0][cell].get())
    return function


def _prefetch(pointer: Register, locality: int = 3) -> None:
    """A hint, which never faults, wherever it points."""
    flags = [pointer.function.const(flag, INT32) for flag in (0, locality, 1)]
    pointer.function.call("llvm.prefetch.p0", [pointer, *flags])
