"""Gives each buffer of a program its place in the workspace."""

from collections import defaultdict

from anyorder._backends.cpu.program import Buffer, Program, Space
from anyorder._backends.cpu.tiles import CACHE_LINE, round_up
from anyorder._transforms.schedule import Phase


def allocate(program: Program) -> Program:
    """Each buffer goes to the smallest space that keeps it for as long as it is used."""
    users: dict[Buffer, set[int]] = defaultdict(set)
    in_products: set[Buffer] = set()
    for number, stage in enumerate(program.stages):
        for work in (*stage.row_work, *stage.products):
            for view in work.views:
                users[view.buffer].add(number)
        in_products.update(view.buffer for product in stage.products for view in product.views)
    for buffer, stages in users.items():
        if buffer.space is Space.SCRATCH and (len(stages) > 1 or buffer in in_products):
            within_step = all(program.stages[number].phase is Phase.LOOP for number in stages)
            buffer.space = Space.STEP if within_step else Space.BLOCK

    buffers = [
        *program.carries.values(),
        *users,
        *(matrix.packed for matrix in program.matrices),
    ]
    buffers += [transfer.staged.buffer for transfer in program.staged]
    buffers += [program.counts] if program.counts else []
    buffers += [part for total in program.totals for part in total.buffers]
    sizes = program.sizes = dict.fromkeys(
        (Space.SCRATCH, Space.STEP, Space.BLOCK, Space.TOTAL, Space.PACKED), 0
    )
    for buffer in dict.fromkeys(buffers):
        if buffer.space is Space.NEXT:
            buffer.start = program.carries[buffer.start].start
        elif buffer.space is not Space.TENSOR:
            buffer.start = sizes[buffer.space]
            sizes[buffer.space] += round_up(buffer.bytes, CACHE_LINE)
    for space in (Space.STEP, Space.BLOCK):
        # Rows that lie an odd number of lines apart fall in different sets of the cache.
        sizes[space] = (sizes[space] // CACHE_LINE | 1) * CACHE_LINE if sizes[space] else 0
    return program
