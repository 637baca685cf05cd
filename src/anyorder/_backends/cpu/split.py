"""How one launch is divided among threads, chunks of rows and blocks of time.

Costs are rough counts of vector instructions.
"""

import math
from typing import NamedTuple

from anyorder._backends.cpu.frame import Layout, Reading
from anyorder._backends.cpu.loops import loop_cost
from anyorder._backends.cpu.product_sums import MOST_LINES_UNPACKED
from anyorder._backends.cpu.program import (
    Loop,
    MatMul,
    Matrix,
    Outer,
    Program,
    Put,
    Routine,
    Space,
    Transfer,
    line_axes,
)
from anyorder._backends.cpu.routines import routine_cost
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import CACHE_LINE, Tile
from anyorder._backends.kernel import Extent
from anyorder._transforms.schedule import Phase

# The cost of handing work to other threads and waiting for them.
WORTH_A_THREAD = 12_000
_MEMORY_LATENCY = 3_000
_COST_OF_A_CALL, _COST_OF_A_LINE = 100, 24  # Of a product, beyond its arithmetic.
_ABOUT_A_SECOND = 4 * 10**9
_TYPICAL_L2_BYTES = 1 << 20
# A block of time stays in the L2 cache beside the weights...
_BLOCK_BYTES = _TYPICAL_L2_BYTES // 4
# ...unless they are too large for that. Then each pass over them must serve enough rows to hide its cost.
_ROWS_PER_PASS = 192
_LARGEST_BLOCK_BYTES = 8 << 20
_MOST_BLOCK_ROWS = 256
_MOST_BUNDLES = 8
LARGEST_CACHED_ROW = _BLOCK_BYTES // 2
# Rows times steps. Past these, packing a matrix repays its cost.
_MOST_ROWS_IN_PLACE, _MOST_ROWS_BY_DOTS = MOST_LINES_UNPACKED, 6
_WEIGHT_BYTES_WORTH_SHARING = 64 << 10


class Split(NamedTuple):
    """The head of a launch's plan, which the generated code reads."""

    steps: int
    batch: int
    rows: int  # As the program counts them: the batch, or its bundles.
    groups: int
    group_tasks: int  # They split the groups. If there are several, the other counts of tasks are 1.
    row_tasks: int  # They split the rows, and each runs the whole sequence.
    feature_tasks: int  # They split the columns of each large product, if there is only one row task.
    weight_tasks: int  # They split the packing of matrices and the adding up of totals.
    chunk_rows: int
    block_steps: int
    steps_ahead: int  # How far ahead sequences are prefetched, or 0 if they are not.
    task_bytes: int  # The workspace of one row task.
    group_bytes: int  # The workspace of one group task: the packed matrices, then its row tasks'.
    is_cancelled: int = 0  # Set while the kernel runs, which then skips its remaining blocks of time.


def split_launch(program: Program, target: Target, extent: Extent, threads: int) -> tuple[int, Split]:
    """The cheapest split, after its cost."""
    steps, rows, groups = extent.steps, -(-extent.batch // program.bundle), extent.groups or 1
    sizes = program.sizes
    weight_bytes = sizes[Space.PACKED] + sizes[Space.TOTAL]

    def cost(tasks: tuple[int, int, int]) -> int:
        group_tasks, row_tasks, feature_tasks = tasks
        one_group = _cost_of_rows(program, target, steps, -(-rows // row_tasks), feature_tasks)
        # Row tasks fetch the packed weights from one another's caches, and then one another's totals.
        one_group += weight_bytes // CACHE_LINE * (16 if row_tasks > 1 else 4) // feature_tasks
        one_group += WORTH_A_THREAD * (row_tasks > 1 or feature_tasks > 1)
        return -(-groups // group_tasks) * one_group + WORTH_A_THREAD * (group_tasks > 1)

    choices = [(1, 1, 1), (min(threads, groups), 1, 1), (1, min(threads, rows), 1), (1, 1, threads)]
    tasks = _, row_tasks, feature_tasks = min(choices, key=cost)
    weight_tasks = max(row_tasks, feature_tasks) if weight_bytes > _WEIGHT_BYTES_WORTH_SHARING else 1

    row_bytes = max(sizes[Space.BLOCK], CACHE_LINE)
    block_rows = _BLOCK_BYTES // row_bytes
    if weight_bytes > _BLOCK_BYTES:
        lines = min((matrix.lines for matrix in program.matrices), default=1)
        block_rows = max(block_rows, min(_ROWS_PER_PASS // lines, _LARGEST_BLOCK_BYTES // row_bytes))
    block_rows = max(1, min(block_rows, _MOST_BLOCK_ROWS))
    most_rows = block_rows if program.bundle == 1 else min(block_rows, _MOST_BUNDLES)
    if any(buffer.space is Space.STEP for buffer in program.carries.values()):
        # Large states take turns in the cache, unless rows share the matrices of products.
        shares_matrices = any(stage.products for stage in program.stages if stage.phase is Phase.LOOP)
        most_rows = min(
            most_rows, max(1, max(_BLOCK_BYTES, weight_bytes) // sizes[Space.STEP] * shares_matrices)
        )
    chunk_rows = _even_part(-(-rows // row_tasks), 1 if program.is_tiny else most_rows)
    block_steps = _even_part(steps, block_rows // chunk_rows)

    is_cached = steps * rows * program.streamed_bytes < _TYPICAL_L2_BYTES * row_tasks
    steps_ahead = 0 if is_cached else -(-_MEMORY_LATENCY // max(1, chunk_rows * program.row_cost))

    # A carry is written one step ahead. Loops may read one vector past the end of the workspace.
    task_bytes = chunk_rows * ((block_steps + 1) * sizes[Space.BLOCK] + sizes[Space.STEP]) + 2 * CACHE_LINE
    task_bytes += sizes[Space.SCRATCH] + sizes[Space.TOTAL]
    group_bytes = sizes[Space.PACKED] + row_tasks * task_bytes
    pieces = (*tasks, weight_tasks, chunk_rows, block_steps, steps_ahead, task_bytes, group_bytes)
    return cost(tasks), Split(steps, extent.batch, rows, groups, *pieces)


def is_long(program: Program, target: Target, extent: Extent) -> bool:
    rows = -(-extent.batch // program.bundle) * (extent.groups or 1)
    return _cost_of_rows(program, target, extent.steps, rows, 1) > _ABOUT_A_SECOND


def bytes_of_a_row(program: Program) -> int:
    return sum(program.sizes[space] for space in (Space.BLOCK, Space.STEP, Space.SCRATCH))


def cost_of_row_work(program: Program, target: Target) -> int:
    """For one row at one step."""
    # A row that is this large goes through the cache at every step.
    nodes, held = program.scan.nodes, bytes_of_a_row(program)
    cost = 12 * held // CACHE_LINE if held > _BLOCK_BYTES else 0
    for work in (work for stage in program.stages for work in stage.row_work):
        if isinstance(work, Loop):
            cost += loop_cost(work, nodes, target)
        elif isinstance(work, Routine):
            cost += routine_cost(nodes[work.node], work, target)
        elif isinstance(work, Transfer):
            cost += work.staged.buffer.size
    return cost


def _cost_of_rows(program: Program, target: Target, steps: int, rows: int, feature_tasks: int) -> int:
    cost = steps * rows * program.row_cost
    for stage in program.stages:
        for product in stage.products:
            calls, call_rows = (steps, rows) if stage.phase is Phase.LOOP else (1, steps * rows)
            tile = Tile.of(target, product.views[0].buffer.dtype)
            cost += calls * _cost_of_product(product, tile, call_rows, feature_tasks)
    return cost


def _cost_of_product(product: MatMul | Outer | Put, tile: Tile, rows: int, feature_tasks: int) -> int:
    first, second = product.views
    if isinstance(product, Put):
        return rows * 4 * -(-math.prod(first.shape) // tile.lanes)
    heads = product.matrix.heads if isinstance(product, MatMul) else product.heads
    depth, width = heads * first.shape[-1], second.shape[-1]
    *outer, (size, _) = line_axes(product.views, int(heads > 1)) or [(1, ())]
    calls, lines = math.prod(length for length, _ in outer) * min(rows, size), max(rows, size)
    one_line = depth * -(-width // tile.lanes)
    parts = lines if size > max(rows, width) else -(-width // tile.columns)
    tasks = min(feature_tasks, parts, (lines + 2) * one_line // WORTH_A_THREAD) or 1
    # Fetching a matrix takes as long as two lines of arithmetic, or four from beyond the L2 cache.
    fetch = 2 if depth * width * tile.itemsize // tasks < _TYPICAL_L2_BYTES else 4
    arithmetic = max(lines, fetch) * one_line + _COST_OF_A_LINE * lines * heads
    return calls * (arithmetic // tasks + _COST_OF_A_CALL + WORTH_A_THREAD // 2 * (tasks > 1))


def with_reading(layout: Layout, matrix: Matrix, target: Target, extent: Extent) -> Layout:
    """Says in a matrix's layout whether this launch packs it."""
    rows = matrix.lines * extent.steps * extent.batch * (1 if layout.group else extent.groups or 1)
    depth_step, width_step = (layout.row, layout.step) if matrix.transposed else (layout.step, layout.row)
    tile, reading = Tile.of(target, matrix.packed.dtype), Reading.PACKED
    if matrix.width >= tile.lanes:
        if width_step == tile.itemsize and rows <= _MOST_ROWS_IN_PLACE:
            reading = Reading.IN_PLACE
        elif depth_step == tile.itemsize and matrix.depth >= tile.lanes and rows <= _MOST_ROWS_BY_DOTS:
            reading = Reading.BY_DOTS
    return (
        layout._replace(transposed_reading=reading) if matrix.transposed else layout._replace(reading=reading)
    )


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts that are each at most `most`."""
    return -(-total // -(-total // most))
