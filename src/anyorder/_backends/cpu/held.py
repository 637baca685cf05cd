"""Keeps values of one number a row in registers, where a trip through memory would lengthen every step.

Each gets a slot on the stack, in place of its buffer, and LLVM dissolves the slots.
"""

from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.places import Chunk
from anyorder._backends.cpu.program import Buffer, Program, Space
from anyorder._backends.cpu.row_work import Slots, is_in_place
from anyorder._transforms.schedule import Phase

_MOST_CARRIES = 8


class Held:
    def __init__(self, chunk: Chunk) -> None:
        self._chunk, program = chunk, chunk.task.program
        buffers = [view.buffer for stage in program.stages for work in stage.row_work for view in work.views]
        scratch = [b for b in dict.fromkeys(buffers) if b.space is Space.SCRATCH and _is_single(b, program)]
        self.scratch: Slots = {(Space.SCRATCH, buffer.start): self._slot(buffer) for buffer in scratch}
        carries = [buffer for buffer in program.carries.values() if _is_single(buffer, program)]
        is_one_stage = sum(stage.phase is Phase.LOOP for stage in program.stages) == 1
        self._carries = carries if is_one_stage and len(carries) <= _MOST_CARRIES else []
        self.in_loop: Slots = {
            **self.scratch,
            **{(space, b.start): self._slot(b) for b in self._carries for space in (Space.BLOCK, Space.NEXT)},
        }

    def read_carries(self, step: Operand, row: Operand) -> None:
        for buffer in self._carries:
            value = self._chunk.in_workspace(buffer, step, row).load(buffer.scalar.times(buffer.size))
            self.in_loop[Space.BLOCK, buffer.start].store(value)

    def write_carries(self, step: Register, row: Register) -> None:
        """They also stay at hand, so a chunk of one row need not read them again."""
        for buffer in self._carries:
            value = self.in_loop[Space.NEXT, buffer.start].load(buffer.scalar.times(buffer.size))
            self._chunk.in_workspace(buffer, step + 1, row).store(value)
            self.in_loop[Space.BLOCK, buffer.start].store(value)

    def _slot(self, buffer: Buffer) -> Register:
        return self._chunk.task.function.stack(buffer.scalar.times(buffer.size))


def _is_single(buffer: Buffer, program: Program) -> bool:
    return buffer.size == program.bundle and is_in_place(program)
