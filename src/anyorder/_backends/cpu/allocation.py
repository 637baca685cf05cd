"""Gives each buffer of a program its place in the workspace."""

from collections import defaultdict

from anyorder._backends.cpu.program import Buffer, Loop, Program, Space
from anyorder._backends.cpu.tiles import CACHE_LINE, round_up
from anyorder._transforms.schedule import Phase

_LEAST_OVERLAID_BYTES = 4096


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

    for position, buffer in program.carries.items():
        if _can_be_overwritten(program, position):
            buffer.space = Space.STEP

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
    lives = _short_lives(program)
    for space in (Space.SCRATCH, Space.STEP):
        sizes[space] = _overlay({buffer: life for buffer, life in lives.items() if buffer.space is space})
    for buffer in dict.fromkeys(buffer for buffer in buffers if buffer not in lives):
        if buffer.space is Space.NEXT:
            carry = program.carries[buffer.start]
            buffer.start, buffer.space = carry.start, Space.STEP if carry.space is Space.STEP else Space.NEXT
        elif buffer.space not in (Space.TENSOR, Space.AHEAD):
            buffer.start = sizes[buffer.space]
            sizes[buffer.space] += round_up(buffer.bytes, CACHE_LINE)
    for space in (Space.STEP, Space.BLOCK):
        # Rows that lie an odd number of lines apart fall in different sets of the cache.
        sizes[space] = (sizes[space] // CACHE_LINE | 1) * CACHE_LINE if sizes[space] else 0
    return program


def _short_lives(program: Program) -> dict[Buffer, range]:
    """For each large buffer that a step both writes and is done with, the pieces of work that it spans."""
    lasting = {*program.carries.values(), *(transfer.staged.buffer for transfer in program.staged)}
    pieces = [work for stage in program.stages for work in (*stage.row_work, *stage.products)]
    lives: dict[Buffer, range] = {}
    for number, work in enumerate(pieces):
        for buffer in (view.buffer for view in work.views):
            is_short = buffer.space in (Space.SCRATCH, Space.STEP) and buffer not in lasting
            if is_short and buffer.bytes >= _LEAST_OVERLAID_BYTES:
                lives[buffer] = range(lives[buffer].start if buffer in lives else number, number + 1)
    return lives


def _overlay(lives: dict[Buffer, range]) -> int:
    """Each takes the first room that is free as its life starts, and so is likely to be in the cache."""
    alive: list[Buffer] = []
    size = 0
    for buffer, life in lives.items():
        alive = sorted(
            (other for other in alive if life.start in lives[other]), key=lambda other: other.start
        )
        buffer.start = 0
        for other in alive:
            if buffer.start + buffer.bytes > other.start:
                buffer.start = other.start + round_up(other.bytes, CACHE_LINE)
        alive.append(buffer)
        size = max(size, buffer.start + round_up(buffer.bytes, CACHE_LINE))
    return size


def _can_be_overwritten(program: Program, position: int) -> bool:
    """Whether a sweep writes the carry's next value, and nothing then reads its old one at other indices."""
    carry, is_written = program.carries[position], False
    for stage in program.stages:
        for work in (*stage.row_work, *stage.products):
            old = [view for view in work.views if view.buffer is carry]
            new = [v for v in work.views if v.buffer.space is Space.NEXT and v.buffer.start == position]
            if old and (is_written or (new and any(view[1:] != new[0][1:] for view in old))):
                return False
            if (old or new) and stage.phase is not Phase.LOOP:
                return False
            if new and not is_written and not (isinstance(work, Loop) and work.is_sweep):
                return False
            is_written = is_written or bool(new)
    return is_written
