"""How one launch is divided among threads, chunks of rows and blocks of time."""

import math
from typing import NamedTuple

from anyorder._backends.cpu.program import Loop, MatMul, Program, Space
from anyorder._backends.cpu.tiles import CACHE_LINE, Tile
from anyorder._backends.kernel import Extent

# Waking a second thread costs about as much as this many vector instructions.
WORTH_A_THREAD = 8_000
# A block of time fits in half of a typical L2 cache...
_BLOCK_BYTES = 256 << 10
# ...unless the weights do not. Then each pass over them must serve enough rows to hide its cost.
_ROWS_PER_PASS = 192
_LARGEST_BLOCK_BYTES = 8 << 20
_MOST_BLOCK_ROWS = 256
# With fewer rows than this, a thread spends more time fetching large weights than multiplying by them.
_ROWS_TO_HIDE_WEIGHTS = 4
# A call of so few rows in all spends its time on the weights, which row tasks would each go through.
_SHORT_CALL_ROWS = 64


class Split(NamedTuple):
    """The head of a launch's plan, which the generated code reads."""

    steps: int
    batch: int
    groups: int
    group_tasks: int  # They split the groups. If there are several, the other counts of tasks are 1.
    row_tasks: int  # They split the rows, and each runs the whole sequence.
    feature_tasks: int  # They split the columns of each large product, if there is only one row task.
    weight_tasks: int  # They split the packing of matrices and the adding up of totals.
    chunk_rows: int
    block_steps: int
    task_bytes: int  # The workspace of one row task.
    group_bytes: int  # The workspace of one group task: the packed matrices, then its row tasks'.


def instructions_per_step(program: Program, tile: Tile) -> int:
    """A rough count, for one row."""
    count = 0
    for stage in program.stages:
        for work in stage.row_work:
            if isinstance(work, Loop):
                count += -(-math.prod(work.shape) // tile.lanes) * (2 * len(work.computes) + len(work.views))
        for product in stage.products:
            first, second = product.views
            count += math.prod(first.shape) * -(-second.shape[-1] // tile.lanes)
    return count


def split_launch(program: Program, tile: Tile, extent: Extent, threads: int) -> Split:
    steps, batch, groups = extent.steps, extent.batch, extent.groups or 1
    sizes = {space: size * tile.itemsize for space, size in program.sizes.items()}
    weight_bytes = sizes[Space.PACKED] + sizes[Space.TOTAL]
    work = steps * batch * instructions_per_step(program, tile) + 4 * weight_bytes // CACHE_LINE

    group_tasks = row_tasks = feature_tasks = 1
    if (
        groups >= min(threads, batch)
        and groups > 1
        and (groups % threads == 0 or groups > 4 * threads or batch < threads)
    ):
        group_tasks = max(1, min(threads, groups, groups * work // WORTH_A_THREAD))
    else:
        threads = max(1, min(threads, work // WORTH_A_THREAD))
        if _prefers_features(program, tile, extent, threads):
            feature_tasks = threads
        else:
            row_tasks = min(threads, batch)
    weight_tasks = max(row_tasks, feature_tasks) if weight_bytes > 64 << 10 else 1

    row_bytes = max(sizes[Space.BLOCK], CACHE_LINE)
    block_rows = _BLOCK_BYTES // row_bytes
    if weight_bytes > _BLOCK_BYTES:
        block_rows = max(block_rows, min(_ROWS_PER_PASS, _LARGEST_BLOCK_BYTES // row_bytes))
    block_rows = max(1, min(block_rows, _MOST_BLOCK_ROWS))
    chunk_rows = _even_part(-(-batch // row_tasks), block_rows)
    block_steps = _even_part(steps, block_rows // chunk_rows)

    # A carry is written one step ahead. Loops may read one vector past the end of the workspace.
    task_bytes = chunk_rows * ((block_steps + 1) * sizes[Space.BLOCK] + sizes[Space.STEP]) + 2 * CACHE_LINE
    task_bytes += sizes[Space.SCRATCH] + sizes[Space.TOTAL]
    group_bytes = sizes[Space.PACKED] + row_tasks * task_bytes
    tasks = (group_tasks, row_tasks, feature_tasks, weight_tasks)
    return Split(steps, batch, groups, *tasks, chunk_rows, block_steps, task_bytes, group_bytes)


def _prefers_features(program: Program, tile: Tile, extent: Extent, threads: int) -> bool:
    matrices = [p.matrix for stage in program.stages for p in stage.products if isinstance(p, MatMul)]
    if not matrices:
        return False
    largest = max(matrix.depth * matrix.width for matrix in matrices) * tile.itemsize
    few_rows = extent.batch < _ROWS_TO_HIDE_WEIGHTS * threads and largest >= 2 * _BLOCK_BYTES
    return extent.batch == 1 or few_rows or extent.steps * extent.batch <= _SHORT_CALL_ROWS


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts that are each at most `most`."""
    return -(-total // -(-total // most))
