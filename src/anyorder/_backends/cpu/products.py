"""The matrix product: one register tile inside plain loops, with run-time sizes."""

import itertools
from typing import NamedTuple

from anyorder._backends.cpu.arithmetic import load_where, prefetch, store_where, transposed
from anyorder._backends.cpu.llvm import INT, INT32, POINTER, Function, Module, Operand, Register, Variable
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import share, task_function
from anyorder._backends.cpu.tiles import CACHE_LINE, IN_FLIGHT, Tile

# The part of a panel that the tiles of one pass share, with the rows that they read, stays in the L2 cache.
DEPTH_BLOCK = 512
# Up to this depth a product waits on writing C, so it goes along the rows of C and not down its panels.
_SHALLOW = 16


class Product(NamedTuple):
    """C = A B, or C += A B. Steps are in bytes. B is read in whole vectors."""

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
    accumulate: Operand = 0
    segments: Operand = 1  # The sum goes over this many runs of `depth`, such as the lines of an image.
    a_segment_step: Operand = 0
    b_segment_step: Operand = 0
    by_dots: Operand = 0  # B's columns are contiguous, and not its rows. This never accumulates.
    spare: Operand = 0  # How many lanes of the last vector lie beyond C, and must not be touched.
    tasks: Operand = 1
    split_rows: Operand = 0  # The tasks split the rows of C, and not its panels of columns.


def define_product(module: Module, target: Target, tile: Tile) -> None:
    """Defines the task `product`, whose context is a `Product`."""
    shapes = itertools.product(range(1, tile.rows + 1), range(1, tile.vectors + 1))
    table = [f"ptr @{_define_tile(module, tile, *shape).name}" for shape in shapes]
    module.globals.append(f"@tiles = internal constant [{len(table)} x ptr] [{', '.join(table)}]")
    general, function = _define_general(module, target, tile), task_function(module, "product")
    fields = _fields_of(function)
    # A narrow step makes such a product often, and the general loops would take a tenth of its time.
    is_one_band = (fields["rows"] - 1).compare("ult", tile.rows) & (fields["depth"] <= DEPTH_BLOCK)
    is_one_band &= fields["tasks"].equals(1) & fields["by_dots"].equals(0)
    with function.when(is_one_band), function.loop(0, _panels(fields, tile)) as panel:
        b = fields["b"] + panel * fields["b_panel_step"]
        corners = [fields["a"], b, fields["c"] + panel * (tile.columns * tile.itemsize)]
        _call_tile(
            tile,
            fields,
            panel,
            fields["rows"],
            corners,
            fields["depth"],
            fields["accumulate"],
            b + fields["b_panel_step"],
        )
    with function.when(~is_one_band):
        function.call(function.address_of(general.name), function.parameters)


def _fields_of(task: Function) -> dict[str, Register]:
    return {name: _field(task.parameters[2], name) for name in Product._fields}


def _field(context: Register, name: str) -> Register:
    return (context + 8 * Product._fields.index(name)).load(POINTER if name in ("a", "b", "c") else INT)


def _panels(fields: dict[str, Register], tile: Tile) -> Register:
    return (fields["vectors"] + (tile.vectors - 1)) // tile.vectors


def _call_tile(
    tile: Tile,
    fields: dict[str, Register],
    panel: Register,
    height: Register,
    corners: list[Register],
    depth: Register,
    accumulate: Register,
    ahead: Register,
) -> None:
    function, left = panel.function, fields["vectors"] - panel * tile.vectors
    entry = function.address_of("tiles") + ((height - 1) * tile.vectors + left.at_most(tile.vectors) - 1) * 8
    spare = (left <= tile.vectors).select(fields["spare"], 0)
    context = function.parameters[2]
    function.call(entry.load(POINTER), [*corners, depth, ahead, context, accumulate, spare])


def _define_general(module: Module, target: Target, tile: Tile) -> Function:
    function = task_function(module, "general_product")
    (begin, end, _), fields = function.parameters, _fields_of(function)
    rows = [Variable(function.const(0)), Variable(fields["rows"])]
    panels = [Variable(function.const(0)), Variable(_panels(fields, tile))]
    with function.when(fields["tasks"] > 1):
        for (first, last), is_split in (
            (rows, fields["split_rows"].differs(0)),
            (panels, fields["split_rows"].equals(0)),
        ):
            with function.when(is_split):
                first.set(share(last.get(), begin, fields["tasks"]))
                last.set(share(last.get(), end, fields["tasks"]))
    ranges = [edge.get() for edge in (*rows, *panels)]
    with function.when(fields["by_dots"].equals(0)):
        _emit_tiles(function, tile, fields, *ranges)
    with function.when(fields["by_dots"].differs(0)):
        _emit_dots(function, tile, fields, *ranges)
    return function


def _emit_tiles(
    function: Function,
    tile: Tile,
    fields: dict[str, Register],
    top: Register,
    bottom: Register,
    *panels: Register,
) -> None:
    a_row, a_depth, b_depth, c_row = (
        fields[f"{name}_step"] for name in ("a_row", "a_depth", "b_depth", "c_row")
    )
    band = (fields["depth"] <= _SHALLOW).select(tile.rows, bottom)
    with (
        function.loop(0, fields["depth"], DEPTH_BLOCK) as k,
        function.loop(top, bottom, band) as first,
        function.loop(*panels) as panel,
    ):
        last = (first + band).at_most(bottom)
        depth = (fields["depth"] - k).at_most(DEPTH_BLOCK)
        b = fields["b"] + (panel * fields["b_panel_step"] + k * b_depth)
        c = fields["c"] + panel * (tile.columns * tile.itemsize)
        ahead, next_row = Variable(b + fields["b_panel_step"]), Variable(first)
        with function.loop(first, last, tile.rows):
            row, left = next_row.get(), last - next_row.get()
            # The last two tiles share their rows evenly, since a tile of few rows waits on its loads.
            height = (left <= tile.rows).select(left, ((left + 1) >> 1).at_most(tile.rows))
            corners = [fields["a"] + (row * a_row + k * a_depth), b, c + row * c_row]
            _call_tile(tile, fields, panel, height, corners, depth, fields["accumulate"] | k, ahead.get())
            next_row.set(row + height)
            ahead.set(ahead.get() + depth * CACHE_LINE)


def _emit_dots(
    function: Function,
    tile: Tile,
    fields: dict[str, Register],
    top: Register,
    bottom: Register,
    *panels: Register,
) -> None:
    """One vector of results at a time, from a running sum along each of its columns."""
    width = tile.lanes * tile.itemsize
    column_step, rest = fields["b_panel_step"] // tile.columns, fields["depth"] % tile.lanes
    first, last = ((panel * tile.vectors).at_most(fields["vectors"]) for panel in panels)

    def add(sums: list[Variable], a: Register, column: Register, new: Register | None = None) -> None:
        factors = a.load(tile.vector)
        for total in sums:
            more = factors.multiply_add(column.load(tile.vector), total.get())
            total.set(more if new is None else new.select(more, total.get()))
            column += column_step

    with function.loop(first, last) as vector, function.loop(top, bottom) as row:
        a, b = fields["a"] + row * fields["a_row_step"], fields["b"] + vector * tile.lanes * column_step
        sums = [Variable(function.const(0, tile.vector)) for _ in range(tile.lanes)]
        with function.loop(0, (fields["depth"] - rest) * tile.itemsize, width) as at:
            add(sums, a + at, b + at)
        with function.when(rest.differs(0)):  # The last vector overlaps the one before.
            at = fields["depth"] * tile.itemsize - width
            add(sums, a + at, b + at, ~_first_lanes(tile.lanes - rest, tile))
        head, *others = transposed([total.get() for total in sums])
        (fields["c"] + (row * fields["c_row_step"] + vector * width)).store(sum(others, head))


def _define_tile(module: Module, tile: Tile, rows: int, vectors: int) -> Function:
    parameters = [POINTER, POINTER, POINTER, INT, POINTER, POINTER, INT, INT]
    function = module.function(f"tile_{rows}_{vectors}", parameters, "noinline")
    a, b, c, depth, ahead, context, accumulate, spare = function.parameters
    a_row, a_depth, b_depth, c_row = (
        _field(context, f"{name}_step") for name in ("a_row", "a_depth", "b_depth", "c_row")
    )
    width = tile.lanes * tile.itemsize
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    # A small tile keeps several sets of sums, or each multiply-add would wait for the one before.
    sets = min(4, max(1, IN_FLIGHT // len(cells)))
    sums = [{cell: Variable(function.const(0, tile.vector)) for cell in cells} for _ in range(sets)]
    row_offsets = [a_row * row for row in range(rows)]
    next_a, next_b = Variable(a), Variable(b)

    def advance(into: dict[tuple[int, int], Variable]) -> None:
        weights = [(next_b.get() + vector * width).load(tile.vector) for vector in range(vectors)]
        for row in range(rows):
            factor = (next_a.get() + row_offsets[row]).load(tile.scalar).splat(tile.lanes)
            for vector, weight in enumerate(weights):
                into[row, vector].set(factor.multiply_add(weight, into[row, vector].get()))
        # Otherwise LLVM reaches each row from the one before, by a chain of additions.
        next_a.set((next_a.get() + a_depth).opaque())
        next_b.set(next_b.get() + b_depth)

    is_full_width = vectors == tile.vectors and sets == 1
    if is_full_width:
        for row, vector in cells:
            prefetch(c + c_row * row + vector * width, locality=3)
    unrolled = max(sets, 1 + is_full_width)
    with function.loop(0, _field(context, "segments")) as segment:
        next_a.set(a + segment.opaque() * _field(context, "a_segment_step"))
        next_b.set(b + segment.opaque() * _field(context, "b_segment_step"))
        with function.loop(0, (depth - (unrolled - 1)) * CACHE_LINE, unrolled * CACHE_LINE) as fetched:
            for turn in range(unrolled):
                if is_full_width:  # The tiles of one panel bring in the next between them.
                    prefetch(ahead + fetched + turn * CACHE_LINE, locality=2)
                advance(sums[turn % sets])
        if unrolled > 1:
            with function.loop(0, depth % unrolled):
                advance(sums[0])
    if sets > 1:
        for cell in cells:
            first, *rest = (one_set[cell].get() for one_set in sums)
            sums[0][cell].set(sum(rest, first))
    places = {(row, vector): c + c_row * row + vector * width for row, vector in cells}
    inside = _first_lanes(tile.lanes - spare, tile)
    for is_masked, is_taken in ((False, spare.equals(0)), (True, spare.differs(0))):
        masks = {cell: inside if is_masked and cell[1] == vectors - 1 else None for cell in cells}
        with function.when(is_taken):
            with function.when(accumulate.differs(0)):
                for cell, place in places.items():
                    sums[0][cell].set(sums[0][cell].get() + load_where(masks[cell], place, tile.vector))
            for cell, place in places.items():
                store_where(masks[cell], place, sums[0][cell].get())
    return function


def _first_lanes(count: Register, tile: Tile) -> Register:
    numbers = count.function.literal(range(tile.lanes), INT32)
    return numbers < count.cast("trunc", INT32.scalar).splat(tile.lanes)
