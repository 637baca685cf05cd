"""Emits the task that takes some rows through the whole sequence, a block of time after another."""

import math

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.places import Chunk, GroupTask
from anyorder._backends.cpu.product_calls import emit_product
from anyorder._backends.cpu.program import Buffer, Space, Stage
from anyorder._backends.cpu.row_work import Base, emit_row_work
from anyorder._backends.cpu.threads import flushing_subnormals, share
from anyorder._ir.scan import Role
from anyorder._transforms.schedule import Phase


def emit_rows(task: GroupTask) -> None:
    function, frame = task.function, task.frame
    flush = function.const(task.program.scan.keep_subnormals).equals(0)
    with flushing_subnormals(function, task.target, flush), function.loop(task.begin, task.end) as row_task:
        for total in task.program.totals:
            for buffer in filter(None, (total.recent, total.earlier)):
                _clear(task, task.total(buffer, row_task), buffer)
            if total.sums and total.sums.is_cleared:
                _clear(task, task.sums(total.sums, row_task), total.sums.buffer)
        first, last = (
            share(frame.size("batch"), n, frame.size("row_tasks")) for n in (row_task, row_task + 1)
        )
        with function.loop(first, last, frame.size("chunk_rows")) as row:
            chunk = Chunk(task, row_task, row, (last - row).at_most(frame.size("chunk_rows")))
            _emit_start(chunk)
            with (
                function.loop(0, frame.size("steps"), frame.size("block_steps")) as time,
                function.when(frame.size("is_cancelled").equals(0)),
            ):
                _Block(chunk, time, has_totals=(row - first) | time).emit()
            _emit_end(chunk)


def _clear(task: GroupTask, pointer: Register, like: Buffer) -> None:
    arithmetic.fill(pointer, task.tile(like).vector, like.size, 0)


def _copy(task: GroupTask, destination: Register, source: Register, like: Buffer) -> None:
    arithmetic.copy(destination, source, task.tile(like).vector, like.size)


def _emit_start(chunk: Chunk) -> None:
    task, scan = chunk.task, chunk.task.program.scan
    with task.function.loop(0, chunk.rows) as row:
        for carry, buffer in task.program.carries.items():
            _copy(task, chunk.in_workspace(buffer, 0, row), chunk.in_tensor(carry, 0, row), buffer)
        for tensor, result in enumerate(scan.results, len(scan.inputs)):
            if result.role is Role.ROW:
                node = scan.nodes[result.node]
                _clear(task, chunk.in_tensor(tensor, 0, row), Buffer(math.prod(node.shape), node.dtype))


def _emit_end(chunk: Chunk) -> None:
    task, scan = chunk.task, chunk.task.program.scan
    with task.function.loop(0, chunk.rows) as row:
        for carry, buffer in task.program.carries.items():
            final = chunk.in_tensor(len(scan.inputs) + scan.carries[carry], 0, row)
            _copy(task, final, chunk.in_workspace(buffer, 0, row), buffer)


class _Block:
    def __init__(self, chunk: Chunk, time: Register, has_totals: Register) -> None:
        self.chunk, self.time, self.has_totals = chunk, time, has_totals
        self.task, self.function = chunk.task, chunk.task.function
        self.steps = (self.task.frame.size("steps") - time).at_most(self.task.frame.size("block_steps"))

    def emit(self) -> None:
        stages = {phase: [s for s in self.task.program.stages if s.phase is phase] for phase in Phase}
        for stage in stages[Phase.BEFORE]:
            self._for_all_steps(stage)
        with self.function.loop(0, self.steps) as step:
            for stage in stages[Phase.LOOP]:
                self._row_work(stage, step)
                self._products(stage, step, self.chunk.rows)
        for stage in stages[Phase.AFTER]:
            self._for_all_steps(stage)
        self._hand_on()

    def _hand_on(self) -> None:
        """Moves the carries to the first step, and the block's totals to those of the earlier blocks."""
        function, task, chunk = self.function, self.task, self.chunk
        with function.loop(0, chunk.rows) as row:
            for buffer in task.program.carries.values():
                first, last = chunk.in_workspace(buffer, 0, row), chunk.in_workspace(buffer, self.steps, row)
                _copy(task, first, last, buffer)
        for total in task.program.totals:
            if total.recent and total.earlier:
                earlier, recent = (task.total(part, chunk.row_task) for part in (total.earlier, total.recent))
                arithmetic.add_to(earlier, recent, task.tile(total.recent).vector, total.recent.size)
                _clear(task, recent, total.recent)

    def _for_all_steps(self, stage: Stage) -> None:
        if stage.row_work:
            with self.function.loop(0, self.steps) as step:
                self._row_work(stage, step)
        self._products(stage, 0, self.steps * self.chunk.rows)

    def _products(self, stage: Stage, step: Operand, rows: Register) -> None:
        for product in stage.products:
            emit_product(self.chunk, product, step, rows, self.has_totals)

    def _row_work(self, stage: Stage, step: Register) -> None:
        if not stage.row_work:
            return
        time = self.time + step
        with self.function.loop(0, self.chunk.rows) as row:
            spaces = (Space.SCRATCH, Space.STEP, Space.BLOCK, Space.NEXT, Space.TOTAL)
            records = {space: self.chunk.record(space, step, row) for space in spaces}

            def start_of(base: Base) -> Register:
                return records[base] if isinstance(base, Space) else self.chunk.in_tensor(base, time, row)

            emit_row_work(self.task, stage.row_work, start_of)
