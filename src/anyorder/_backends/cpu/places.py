"""Where a task's buffers and tensors are, as addresses in generated code."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.frame import Frame
from anyorder._backends.cpu.llvm import POINTER, Function, Operand, Register
from anyorder._backends.cpu.program import Buffer, Matrix, Program, Space, Sums
from anyorder._backends.cpu.runtime import Runtimes
from anyorder._backends.cpu.split import Split
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.scan import Role


class GroupTask:
    """A task within one group. Its workspace holds the packed matrices, then each row task's own part."""

    def __init__(self, function: Function, program: Program, target: Target, runtimes: Runtimes) -> None:
        self.function, self.program, self.target, self.runtimes = function, program, target, runtimes
        self.begin, self.end, context = function.parameters
        self.frame = Frame(context, Split._fields)
        self.workspace = (context + 16).load(POINTER)
        self.group, self.earlier_groups = (context + 24).load(), (context + 32).load()
        self.bytes = program.sizes

    def tile(self, buffer: Buffer) -> Tile:
        return Tile.of(self.target, buffer.dtype)

    def clear(self, pointer: Register, like: Buffer) -> None:
        arithmetic.fill(pointer, self.tile(like).vector, like.size, 0)

    def copy(self, destination: Register, source: Register, like: Buffer) -> None:
        arithmetic.copy(destination, source, self.tile(like).vector, like.size)

    def total(self, buffer: Buffer, row_task: Operand) -> Register:
        """A row task's own part starts with its totals."""
        return self.own_part(row_task) + buffer.start

    def sums(self, sums: Sums, row_task: Register) -> Register:
        return row_task.equals(0).select(self.result(sums.result), self.total(sums.buffer, row_task))

    def own_part(self, row_task: Operand) -> Register:
        return self.workspace + (self.frame.size("task_bytes") * row_task + self.bytes[Space.PACKED])

    def result(self, position: int) -> Register:
        return self.frame.start(self.program.operands + position, self.group)

    def packed(self, matrix: Matrix, head: Register) -> Register:
        tile = self.tile(matrix.packed)
        size = tile.packed_size(matrix.depth, matrix.width) * tile.itemsize
        return self.workspace + (head * size + matrix.packed.start)

    def unpacked(self, matrix: Matrix, head: Register) -> tuple[Register, Register, Register]:
        """The matrix as the caller has it: its start, and its steps along the depth and along the width."""
        frame, operand = self.frame, matrix.operand
        start = frame.start(operand, self.group) + head * frame.stride(operand, "head")
        rows, columns = frame.stride(operand, "step"), frame.stride(operand, "row")
        return (start, columns, rows) if matrix.transposed else (start, rows, columns)

    def reading(self, matrix: Matrix) -> Register:
        return self.frame.stride(matrix.operand, "transposed_reading" if matrix.transposed else "reading")


class Chunk:
    """Some rows of one row task. A step is counted from the start of the current block of time."""

    def __init__(self, task: GroupTask, row_task: Register, first_row: Register, rows: Register) -> None:
        self.task, self.row_task, self.first_row, self.rows = task, row_task, first_row, rows
        frame, scan = task.frame, task.program.scan
        totals = task.own_part(row_task)
        scratch = totals + task.bytes[Space.TOTAL]
        step = scratch + task.bytes[Space.SCRATCH]
        block = step + frame.size("chunk_rows") * task.bytes[Space.STEP]
        self._spaces = {Space.TOTAL: totals, Space.SCRATCH: scratch, Space.STEP: step, Space.BLOCK: block}
        self._roles = [port.role for port in scan.inputs[: task.program.operands]]
        self._roles += [result.role for result in scan.results]
        tensors = range(len(self._roles))
        self._steps = [(frame.stride(tensor, "step"), frame.stride(tensor, "row")) for tensor in tensors]
        self.steps_ahead = frame.size("steps_ahead")
        self._last_start = frame.size("batch") - task.program.bundle
        self._first_start = self.in_batch(0)
        self._tensors = [
            frame.start(i, task.group)
            + (0 if role is Role.INVARIANT else self.row_step(i) * self._first_start)
            for i, role in enumerate(self._roles)
        ]

    def in_batch(self, row: Operand) -> Register:
        """The last bundle overlaps the one before, so that all are full. Both write the same numbers."""
        bundle, position = self.task.program.bundle, self.first_row + row
        return position if bundle == 1 else (position * bundle).at_most(self._last_start)

    def in_tensor(self, tensor: int, time: Operand, row: Register) -> Register:
        pointer, role, (time_step, row_step) = self._tensors[tensor], self._roles[tensor], self._steps[tensor]
        if role is Role.SEQUENCE:
            pointer += time_step * time
        if role is Role.INVARIANT or row.number == 0:
            return pointer
        return pointer + row_step * (
            row if self.task.program.bundle == 1 else self.in_batch(row) - self._first_start
        )

    def row_step(self, tensor: int) -> Register:
        return self._steps[tensor][1]

    def in_workspace(self, buffer: Buffer, step: Operand, row: Operand) -> Register:
        return self.record(buffer.space, step, row) + buffer.start

    def record(self, space: Space, step: Operand, row: Operand) -> Register:
        """Where one row's buffers of a space start."""
        if space is Space.NEXT:
            return self.record(Space.BLOCK, step + 1, row)
        if space is Space.BLOCK:
            row = self.rows * step + row
        return self._spaces[space] + (
            row * self.task.bytes[space] if space in (Space.BLOCK, Space.STEP) else 0
        )
