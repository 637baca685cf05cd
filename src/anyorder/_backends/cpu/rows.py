"""Emits the task that takes some rows through the whole sequence, a block of time after another."""

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.ends import emit_end, emit_start
from anyorder._backends.cpu.held import Held
from anyorder._backends.cpu.llvm import Operand, Register
from anyorder._backends.cpu.places import Chunk, GroupTask
from anyorder._backends.cpu.prefetching import emit_prefetches
from anyorder._backends.cpu.product_calls import emit_product
from anyorder._backends.cpu.program import Space, Stage
from anyorder._backends.cpu.row_work import Base, NextStep, RowStep, emit_row_work
from anyorder._backends.cpu.threads import share
from anyorder._transforms.schedule import Phase


def emit_rows(task: GroupTask) -> None:
    function, frame = task.function, task.frame
    with function.loop(task.begin, task.end) as row_task:
        for total in task.program.totals:
            for buffer in filter(None, (total.recent, total.earlier)):
                task.clear(task.total(buffer, row_task), buffer)
            if total.sums and total.sums.is_cleared:
                task.clear(task.sums(total.sums, row_task), total.sums.buffer)
        first, last = (
            share(frame.size("rows"), n, frame.size("row_tasks")) for n in (row_task, row_task + 1)
        )
        with function.loop(first, last, frame.size("chunk_rows")) as row:
            rows = (last - row).at_most(frame.size("chunk_rows"))
            chunk = Chunk(task, row_task, row, function.const(1) if task.program.is_tiny else rows)
            emit_start(chunk)
            with (
                function.loop(0, frame.size("steps"), frame.size("block_steps")) as time,
                function.when(frame.size("is_cancelled").equals(0)),
            ):
                _Block(chunk, time, has_totals=(row - first) | time).emit()
            emit_end(chunk)


class _Block:
    def __init__(self, chunk: Chunk, time: Register, has_totals: Register) -> None:
        self.chunk, self.time, self.has_totals = chunk, time, has_totals
        self.task, self.function, self.held = chunk.task, chunk.task.function, Held(chunk)
        self.steps = (self.task.frame.size("steps") - time).at_most(self.task.frame.size("block_steps"))

    def emit(self) -> None:
        stages = {phase: [s for s in self.task.program.stages if s.phase is phase] for phase in Phase}
        for stage in stages[Phase.BEFORE]:
            self._for_all_steps(stage)
        self.held.read_carries(0, 0)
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
                if buffer.space is Space.BLOCK:
                    first, last = (chunk.in_workspace(buffer, step, row) for step in (0, self.steps))
                    task.copy(first, last, buffer)
        for total in task.program.totals:
            if total.recent and total.earlier:
                earlier, recent = (task.total(part, chunk.row_task) for part in (total.earlier, total.recent))
                arithmetic.add_to(earlier, recent, task.tile(total.recent).vector, total.recent.size)
                task.clear(recent, total.recent)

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

            def value_of(base: Base) -> Register:
                if isinstance(base, RowStep):
                    return self.chunk.row_step(base.tensor)
                if isinstance(base, NextStep):
                    return self.chunk.in_tensor(base.tensor, time + 1, row)
                return records[base] if isinstance(base, Space) else self.chunk.in_tensor(base, time, row)

            if stage.phase is not Phase.LOOP:
                emit_row_work(self.task, stage.row_work, value_of, self.held.scratch)
                return
            emit_prefetches(self.chunk, stage, time, row)
            with self.function.when(self.chunk.rows > 1):
                self.held.read_carries(step, row)
            emit_row_work(self.task, stage.row_work, value_of, self.held.in_loop)
            self.held.write_carries(step, row)
