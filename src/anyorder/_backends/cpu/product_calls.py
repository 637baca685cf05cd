"""Emits a kernel's work on many rows at once: calls of the shared matrix product, and PUT."""

import math

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.frame import Reading
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.places import Chunk
from anyorder._backends.cpu.products import Product
from anyorder._backends.cpu.program import MatMul, Outer, Put, View
from anyorder._backends.cpu.split import WORTH_A_THREAD
from anyorder._backends.cpu.threads import fork, pack_context
from anyorder._backends.cpu.tiles import Tile


def emit_product(
    chunk: Chunk, work: MatMul | Outer | Put, step: Operand, rows: Register, has_totals: Register
) -> None:
    """Covers `rows` rows of the block from the given step on. Each line of a value takes one call."""
    if isinstance(work, Put):
        _emit_put(chunk, work, rows)
        return
    task = chunk.task
    function, tile = task.function, task.tile(work.views[0].buffer)
    lines = math.prod(work.views[0].shape[:-1])
    with function.loop(0, lines) as line:

        def locate(view: View) -> tuple[Register, int]:
            offset = (line * view.shape[-1] + view.offset) * tile.itemsize
            return chunk.in_workspace(view.buffer, step, 0) + offset, task.bytes[view.buffer.space]

        first, second = map(locate, work.views)
        if isinstance(work, MatMul):
            product = _matmul(chunk, work, rows, line // (lines // work.matrix.heads), first, second)
            parts = -(-work.matrix.width // tile.columns)
        else:
            head, earlier_lines = line // (lines // work.heads), line % (lines // work.heads)
            product = _outer(chunk, work, rows, head, first, second)
            product = product._replace(accumulate=has_totals | earlier_lines if work.is_first else 1)
            parts = -(-work.left.shape[-1] // tile.rows)
        # Even one row must fetch the whole matrix, which costs about as much as multiplying two.
        worthwhile = (function.integer(product.rows) + 2) * product.depth * product.vectors // WORTH_A_THREAD
        tasks = task.frame.size("feature_tasks").at_most(parts).at_most(worthwhile).at_least(1)
        flush = (tasks > 1).select(int(not task.program.scan.keep_subnormals), 0)
        routine = function.at(task.runtimes(work.views[0].buffer.dtype).product)
        fork(function, routine, tasks, pack_context(function, product._replace(tasks=tasks, flush=flush)))
        if isinstance(work, MatMul) and work.matrix.width % tile.lanes and work.matrix.width > tile.lanes:
            with function.when(task.reading(work.matrix).differs(Reading.PACKED)):
                function.call(routine, [0, 1, pack_context(function, _last_columns(product, work, tile))])


def _last_columns(product: Product, work: MatMul, tile: Tile) -> Product:
    """A matrix that is read in place has no padding, so its last vector overlaps the one before."""
    start = work.matrix.width - tile.lanes
    b, c = product.b + product.b_panel_step // tile.columns * start, product.c + start * tile.itemsize
    return product._replace(vectors=1, b=b, c=c)


def _emit_put(chunk: Chunk, work: Put, rows: Register) -> None:
    task, (x, places, sums) = chunk.task, work
    function, width, table = task.function, x.shape[-1], task.sums(sums, chunk.row_task)
    with function.loop(0, rows) as row, function.loop(0, math.prod(places.shape)) as line:

        def locate(view: View, size: int) -> Register:
            start = row * task.bytes[view.buffer.space] + (line * size + view.offset) * view.itemsize
            return chunk.in_workspace(view.buffer, 0, 0) + start

        place = arithmetic.clamped(locate(places, 1).load(), sums.buffer.size // width)
        target = table + place * (width * x.itemsize)
        arithmetic.add_to(target, locate(x, width), task.tile(x.buffer).vector, width)


def _matmul(
    chunk: Chunk,
    work: MatMul,
    rows: Register,
    head: Register,
    x: tuple[Register, int],
    target: tuple[Register, int],
) -> Product:
    task, tile, matrix = chunk.task, chunk.task.tile(work.x.buffer), work.matrix
    start, depth_step, width_step = task.unpacked(matrix, head)
    is_packed = task.reading(matrix).equals(Reading.PACKED)
    panel_row = tile.panel_width(matrix.width) * tile.itemsize
    return Product(
        rows=rows,
        vectors=is_packed.select(-(-matrix.width // tile.lanes), matrix.width // tile.lanes),
        depth=matrix.depth,
        a=x[0],
        a_row_step=x[1],
        a_depth_step=tile.itemsize,
        b=is_packed.select(task.packed(matrix, head), start),
        b_depth_step=is_packed.select(panel_row, depth_step),
        b_panel_step=is_packed.select(matrix.depth * panel_row, width_step * tile.columns),
        c=target[0],
        c_row_step=target[1],
        by_dots=task.reading(matrix).equals(Reading.BY_DOTS).select(1, 0),
    )


def _outer(
    chunk: Chunk,
    work: Outer,
    rows: Register,
    head: Register,
    left: tuple[Register, int],
    right: tuple[Register, int],
) -> Product:
    task, tile = chunk.task, chunk.task.tile(work.left.buffer)
    height, width = work.left.shape[-1], work.right.shape[-1]
    row_bytes = width * tile.itemsize
    return Product(
        rows=height,
        vectors=-(-width // tile.lanes),
        depth=rows,
        a=left[0],
        a_row_step=tile.itemsize,
        a_depth_step=left[1],
        b=right[0],
        b_depth_step=right[1],
        b_panel_step=tile.columns * tile.itemsize,
        c=task.sums(work.sums, chunk.row_task) + head * (height * row_bytes),
        c_row_step=row_bytes,
        spare=-width % tile.lanes,
        split_rows=1,
    )
