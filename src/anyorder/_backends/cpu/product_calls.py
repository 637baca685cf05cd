"""Emits a kernel's work on many rows at once: calls of the shared matrix product, and PUT."""

import contextlib
import functools
import itertools
import math
import operator

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.frame import Reading
from anyorder._backends.cpu.llvm import BOOL, Operand, Register
from anyorder._backends.cpu.places import Chunk, GroupTask
from anyorder._backends.cpu.products import DEPTH_BLOCK, Product
from anyorder._backends.cpu.program import MatMul, Outer, Put, View, line_axes
from anyorder._backends.cpu.split import WORTH_A_THREAD
from anyorder._backends.cpu.threads import fork, pack_context
from anyorder._backends.cpu.tiles import Tile


def emit_product(
    chunk: Chunk, work: MatMul | Outer | Put, step: Operand, rows: Register, has_totals: Register
) -> None:
    """Covers `rows` rows of the block from the given step on.

    A value may have many lines, as an image has pixels. One call takes one line of every row, or all the
    lines of one row, whichever is more.
    """
    if isinstance(work, Put):
        _emit_put(chunk, work, rows)
        return
    function, heads = chunk.task.function, work.matrix.heads if isinstance(work, MatMul) else work.heads
    views = work.views
    *outer, (size, line_strides) = line_axes(views, int(heads > 1)) or [(1, (0, 0))]
    lines = function.const(size)
    by_row = function.const(0, BOOL) if size == 1 else rows < lines
    calls, count = (lines, rows) if size == 1 else (rows.at_most(lines), rows.at_least(lines))
    # A sum over a padded image takes some of its lines in each call, and so keeps its tile in registers.
    segments = max(1, DEPTH_BLOCK // size) if isinstance(work, Outer) and outer else 1
    with contextlib.ExitStack() as nest:
        head = nest.enter_context(function.loop(0, heads))
        places = [(head, tuple(view.strides[0] for view in views))]
        for axis, (length, strides) in enumerate(outer, 1):
            index = nest.enter_context(function.loop(0, length, segments if axis == len(outer) else 1))
            places.append((index, strides))
        call = nest.enter_context(function.loop(0, calls))

        def locate(n: int, view: View) -> tuple[Register, Register]:
            line, row = line_strides[n] * view.itemsize, chunk.task.bytes[view.buffer.space]
            offset = sum((index * strides[n] for index, strides in places), function.const(view.offset))
            start = chunk.in_workspace(view.buffer, step, 0) + offset * view.itemsize
            return start + call * by_row.select(row, line), by_row.select(line, row)

        first, second = itertools.starmap(locate, enumerate(views))
        if isinstance(work, MatMul):
            product = _matmul(chunk, work, count, head, first, second, by_row)
        else:
            product = _outer(chunk, work, count, head, first, second)
            has_sums = functools.reduce(operator.or_, [index for index, _ in places[1:]], has_totals | call)
            product = product._replace(accumulate=has_sums if work.is_first else 1)
            if segments > 1:
                length, (left, right) = outer[-1]
                product = product._replace(
                    segments=(length - places[-1][0]).at_most(segments),
                    a_segment_step=left * work.left.itemsize,
                    b_segment_step=right * work.right.itemsize,
                )
        _emit_call(chunk.task, work, product)


def _emit_call(task: GroupTask, work: MatMul | Outer, product: Product) -> None:
    function, buffer = task.function, work.views[0].buffer
    tile, routine = task.tile(buffer), function.linked(task.runtimes(buffer.dtype).product)
    size = work.views[1].shape[-1]
    # Even one row must fetch the whole matrix, which costs about as much as multiplying two.
    worthwhile = (function.integer(product.rows) + 2) * product.depth * product.vectors * product.segments
    worthwhile //= WORTH_A_THREAD
    parts = (
        function.integer(product.split_rows)
        .differs(0)
        .select((product.rows + (tile.rows - 1)) // tile.rows, -(-size // tile.columns))
    )
    tasks = task.frame.size("feature_tasks").at_most(parts).at_most(worthwhile).at_least(1)
    fork(function, routine, tasks, pack_context(function, product._replace(tasks=tasks)))
    if isinstance(work, MatMul) and size % tile.lanes and size > tile.lanes:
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
    x: tuple[Register, Register],
    target: tuple[Register, Register],
    by_row: Register,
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
        accumulate=int(work.accumulates),
        by_dots=task.reading(matrix).equals(Reading.BY_DOTS).select(1, 0),
        # A line's last vector spills over, which is harmless only if the next line is written later.
        spare=((by_row | (not work.may_spill)) & is_packed).select(-matrix.width % tile.lanes, 0),
        # Each task reads the whole of one operand, which should be the smaller.
        split_rows=(by_row & is_packed & (rows > matrix.width)).select(1, 0),
    )


def _outer(
    chunk: Chunk,
    work: Outer,
    rows: Register,
    head: Register,
    left: tuple[Register, Register],
    right: tuple[Register, Register],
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
