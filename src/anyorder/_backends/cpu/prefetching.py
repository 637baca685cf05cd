"""Fetches the coming steps of each sequence while the loop computes.

A chunk reads a short run of each step and then jumps, often backwards, which the processor cannot foresee.
"""

import math

from anyorder._backends.cpu.arithmetic import prefetch
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.places import Chunk
from anyorder._backends.cpu.program import Program, RowWork, Space, Stage, Transfer
from anyorder._backends.cpu.tiles import CACHE_LINE, STORED
from anyorder._ir.scan import Role
from anyorder._transforms.schedule import Phase

_MOST_BYTES = 4096  # The processor follows a longer run by itself.
_MOST_UNROLLED_LINES = 4


def emit_prefetches(chunk: Chunk, stage: Stage, time: Register, row: Register) -> None:
    """For one row, in a stage of the loop."""
    function, program, frame = chunk.task.function, chunk.task.program, chunk.task.frame
    in_loop = [each for each in program.stages if each.phase is Phase.LOOP and each.row_work]
    distances: dict[Phase, Operand] = {
        Phase.BEFORE: frame.size("block_steps"),
        Phase.LOOP: chunk.steps_ahead,
        Phase.AFTER: 0,
    }
    # Single numbers of so few rows come in one stream, and a prefetch would be much of its step.
    least = CACHE_LINE // 2 if program.is_tiny or program.bundle > 1 else 0
    due = [
        (tensor, distances[user.phase], size)
        for tensor, (user, size) in first_uses(program).items()
        if least <= size <= _MOST_BYTES and stage is (user if user.phase is Phase.LOOP else in_loop[0])
    ]
    if not due:
        return
    with function.when(chunk.steps_ahead > 0):
        for tensor, distance, size in due:
            start = chunk.in_tensor(tensor, time + distance, row)
            for first, count in function.runs(size, _MOST_UNROLLED_LINES * CACHE_LINE):
                for offset in range(0, count, CACHE_LINE):
                    prefetch(start + first + offset, locality=2)


def first_uses(program: Program) -> dict[int, tuple[Stage, int]]:
    """For each sequence, the stage that first touches it, and its bytes for one row."""
    scan = program.scan
    ports = [(port.role, index) for index, port in enumerate(scan.inputs[: program.operands])]
    ports += [(result.role, result.node) for result in scan.results]
    uses: dict[int, tuple[Stage, int]] = {}
    for stage in program.stages:
        for tensor in (tensor for work in stage.row_work for tensor in _tensors(work)):
            role, index = ports[tensor]
            if role is Role.SEQUENCE:
                node = scan.nodes[index]
                uses.setdefault(tensor, (stage, math.prod(node.shape) * STORED[node.dtype].itemsize))
    return uses


def _tensors(work: RowWork) -> list[int]:
    if isinstance(work, Transfer):
        return [work.tensor]
    return [view.buffer.start for view in work.views if view.buffer.space is Space.TENSOR]
