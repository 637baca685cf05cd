"""Emits what a chunk does with its tensors before its first step and after its last."""

import math

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.llvm import INT, Register
from anyorder._backends.cpu.places import Chunk
from anyorder._backends.cpu.program import Buffer
from anyorder._backends.cpu.staging import emit_staging
from anyorder._ir.scan import Role


def emit_start(chunk: Chunk) -> None:
    """Reads the carries and whatever else is staged once, and clears each row's totals."""
    task, program = chunk.task, chunk.task.program
    staged = {tensor: view.buffer for tensor, view in program.staged}
    with task.function.loop(0, chunk.rows) as row:
        for tensor, buffer in (program.carries | staged).items():
            if tensor < program.operands:
                _transfer(chunk, row, tensor, buffer)
        for tensor, result in enumerate(program.scan.results, program.operands):
            if tensor in staged:
                task.clear(chunk.in_workspace(staged[tensor], 0, row), staged[tensor])
            elif result.role is Role.ROW:
                node = program.scan.nodes[result.node]
                task.clear(chunk.in_tensor(tensor, 0, row), Buffer(math.prod(node.shape), node.dtype))
        if program.counts:
            repeated = (chunk.first_row + row) * program.bundle - chunk.in_batch(row)
            counts = task.function.literal(range(program.bundle), INT) >= repeated.splat(program.bundle)
            chunk.in_workspace(program.counts, 0, row).store(arithmetic.to_memory(counts))


def emit_end(chunk: Chunk) -> None:
    program = chunk.task.program
    results = {program.operands + program.scan.carries[carry]: b for carry, b in program.carries.items()}
    results |= {tensor: view.buffer for tensor, view in program.staged if tensor >= program.operands}
    with chunk.task.function.loop(0, chunk.rows) as row:
        for tensor, buffer in results.items():
            _transfer(chunk, row, tensor, buffer)


def _transfer(chunk: Chunk, row: Register, tensor: int, buffer: Buffer) -> None:
    task, inwards = chunk.task, tensor < chunk.task.program.operands
    inside, outside = chunk.in_workspace(buffer, 0, row), chunk.in_tensor(tensor, 0, row)
    if task.program.bundle > 1:
        emit_staging(buffer, task.program.bundle, inside, outside, chunk.row_step(tensor), inwards)
    else:
        task.copy(*((inside, outside) if inwards else (outside, inside)), buffer)
