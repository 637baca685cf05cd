"""Emits the task that takes some rows through the whole sequence, a block of time after another."""

import math
from collections.abc import Callable

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.frame import Frame
from anyorder._backends.cpu.last_axis import emit_last_axis_op
from anyorder._backends.cpu.llvm import POINTER, Function, Operand, Register
from anyorder._backends.cpu.loops import LoopEmitter
from anyorder._backends.cpu.products import Product
from anyorder._backends.cpu.program import Buffer, Loop, MatMul, Outer, Program, Space, Stage, View, round_up
from anyorder._backends.cpu.runtime import Runtime
from anyorder._backends.cpu.split import WORTH_A_THREAD, Split
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import flushing_subnormals, fork, pack_context, share
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.scan import Role
from anyorder._transforms.schedule import Phase


class GroupTask:
    """A task within one group."""

    def __init__(self, function: Function, program: Program, tile: Tile, runtime: Runtime) -> None:
        self.function, self.program, self.tile, self.runtime = function, program, tile, runtime
        self.begin, self.end, context = function.parameters
        self.frame = Frame(context, Split._fields)
        self.workspace = (context + 16).load(POINTER)
        self.group, self.earlier_groups = (context + 24).load(), (context + 32).load()


class RowsTask(GroupTask):
    """Its attributes are set from the outside in, as the loops over tasks, chunks and blocks are entered."""

    def emit(self, target: Target) -> None:
        function, frame, scan = self.function, self.frame, self.program.scan
        self._target = target
        self._roles = [port.role for port in scan.inputs] + [result.role for result in scan.results]
        self._bytes = {space: size * self.tile.itemsize for space, size in self.program.sizes.items()}
        self._flush = function.const(not scan.keep_subnormals)
        with (
            flushing_subnormals(function, target, self._flush.differs(0)),
            function.loop(self.begin, self.end) as task,
        ):
            self._task = task
            self._lay_out(self.workspace + self._bytes[Space.PACKED] + task * frame.size("task_bytes"))
            for total in self.program.totals:
                self._clear(total.recent, total.earlier)
            first, last = (
                share(frame.size("batch"), edge, frame.size("row_tasks")) for edge in (task, task + 1)
            )
            with function.loop(first, last, frame.size("chunk_rows")) as self._first_row:
                self._rows = (last - self._first_row).at_most(frame.size("chunk_rows"))
                self._chunk(self._first_row - first)

    def _lay_out(self, start: Register) -> None:
        scratch = start + self._bytes[Space.TOTAL]
        step = scratch + self._bytes[Space.SCRATCH]
        block = step + self.frame.size("chunk_rows") * self._bytes[Space.STEP]
        spaces = (Space.PACKED, Space.TOTAL, Space.SCRATCH, Space.STEP, Space.BLOCK)
        self._starts = dict(zip(spaces, (self.workspace, start, scratch, step, block), strict=True))

    def _chunk(self, earlier_rows: Register) -> None:
        function, frame, program = self.function, self.frame, self.program
        scan, vector, zero = program.scan, self.tile.vector, function.const(0)
        inputs = len(scan.inputs)
        self._chunk_starts = [self._chunk_start(tensor) for tensor in range(len(self._roles))]
        with function.loop(0, self._rows) as row:
            for carry, buffer in program.carries.items():
                arithmetic.copy(
                    self._in_workspace(buffer, zero, row),
                    self._in_tensor(carry, zero, row),
                    vector,
                    buffer.size,
                )
            for position, (role, node) in enumerate(scan.results):
                if role is Role.ROW:
                    size = math.prod(scan.nodes[node].shape)
                    arithmetic.fill(self._in_tensor(inputs + position, zero, row), vector, size, 0)
        with function.loop(0, frame.size("steps"), frame.size("block_steps")) as self._first_step:
            self._steps = (frame.size("steps") - self._first_step).at_most(frame.size("block_steps"))
            self._has_totals = earlier_rows | self._first_step
            self._block()
        with function.loop(0, self._rows) as row:
            for carry, buffer in program.carries.items():
                final = self._in_tensor(inputs + scan.carries[carry], zero, row)
                arithmetic.copy(final, self._in_workspace(buffer, zero, row), vector, buffer.size)

    def _block(self) -> None:
        function, program, zero = self.function, self.program, self.function.const(0)
        stages = {phase: [stage for stage in program.stages if stage.phase is phase] for phase in Phase}
        for stage in stages[Phase.BEFORE]:
            self._for_all_steps(stage)
        with function.loop(0, self._steps) as step:
            for stage in stages[Phase.LOOP]:
                self._row_work(stage, step)
                self._products(stage, step, self._rows)
        for stage in stages[Phase.AFTER]:
            self._for_all_steps(stage)
        with function.loop(0, self._rows) as row:
            for buffer in program.carries.values():
                first, last = (self._in_workspace(buffer, step, row) for step in (zero, self._steps))
                arithmetic.copy(first, last, self.tile.vector, buffer.size)
        for total in program.totals:
            if total.recent and total.earlier:
                earlier, recent = (
                    self._in_workspace(part, zero, zero) for part in (total.earlier, total.recent)
                )
                function.call(
                    function.at(self.runtime.add_up), [earlier, recent, total.recent.size, 0, 1, 0, 1, 0, 1]
                )
                self._clear(total.recent)

    def _clear(self, *buffers: Buffer | None) -> None:
        zero = self.function.const(0)
        for buffer in filter(None, buffers):
            size = round_up(buffer.size, self.tile.lanes)
            arithmetic.fill(self._in_workspace(buffer, zero, zero), self.tile.vector, size, 0)

    def _for_all_steps(self, stage: Stage) -> None:
        if stage.row_work:
            with self.function.loop(0, self._steps) as step:
                self._row_work(stage, step)
        self._products(stage, self.function.const(0), self._steps * self._rows)

    def _row_work(self, stage: Stage, step: Register) -> None:
        if not stage.row_work:
            return
        function, nodes = self.function, self.program.scan.nodes
        time = self._first_step + step
        with function.loop(0, self._rows) as row:

            def address(buffer: Buffer) -> Register:
                if buffer.space is Space.TENSOR:
                    return self._in_tensor(buffer.start, time, row)
                return records[buffer.space] + buffer.start * self.tile.itemsize

            records = {space: self._record(space, step, row) for space in Space if space is not Space.TENSOR}
            loops = LoopEmitter(function, self._target, self.tile, nodes, address)
            for work in stage.row_work:
                if isinstance(work, Loop):
                    loops.emit(work)
                else:
                    emit_last_axis_op(function, self.tile, nodes[work.node], work, address)

    def _chunk_start(self, tensor: int) -> Register:
        start = self.frame.start(tensor, self.group)
        if self._roles[tensor] is Role.INVARIANT:
            return start
        return start + self._first_row * self.frame.stride(tensor, "row")

    def _in_tensor(self, tensor: int, time: Register, row: Register) -> Register:
        pointer, role = self._chunk_starts[tensor], self._roles[tensor]
        if role is Role.SEQUENCE:
            pointer += time * self.frame.stride(tensor, "step")
        return pointer if role is Role.INVARIANT else pointer + row * self.frame.stride(tensor, "row")

    def _record(self, space: Space, step: Register, row: Register) -> Register:
        """Where one row's buffers of a space start."""
        if space is Space.NEXT:
            return self._record(Space.BLOCK, step + 1, row)
        if space is Space.BLOCK:
            return self._starts[space] + (step * self._rows + row) * self._bytes[space]
        return self._starts[space] + (row * self._bytes[space] if space is Space.STEP else 0)

    def _in_workspace(self, buffer: Buffer, step: Register, row: Register) -> Register:
        return self._record(buffer.space, step, row) + buffer.start * self.tile.itemsize

    def _products(self, stage: Stage, step: Register, rows: Register) -> None:
        """Values with more axes than a vector take one product for each of their lines."""
        zero = self.function.const(0)
        for product in stage.products:
            with self.function.loop(0, math.prod(product.views[0].shape[:-1])) as line:

                def locate(view: View, line: Register = line) -> tuple[Register, int]:
                    offset = (line * view.shape[-1] + view.offset) * self.tile.itemsize
                    return self._in_workspace(view.buffer, step, zero) + offset, self._bytes[
                        view.buffer.space
                    ]

                if isinstance(product, MatMul):
                    self._matmul(product, rows, line, locate)
                else:
                    self._outer(product, rows, line, locate)

    def _matmul(
        self, product: MatMul, rows: Register, line: Register, locate: Callable[[View], tuple[Register, int]]
    ) -> None:
        tile, (_, _, heads, depth, width, packed) = self.tile, product.matrix
        head = line // (math.prod(product.x.shape[:-1]) // heads)
        panels = self.workspace + (head * tile.packed_size(depth, width) + packed.start) * tile.itemsize
        panel_row = tile.panel_width(width) * tile.itemsize
        a, b = (*locate(product.x), tile.itemsize), (panels, panel_row, depth * panel_row)
        self._multiply(rows, width, depth, a, b, locate(product.target), 0)

    def _outer(
        self, product: Outer, rows: Register, line: Register, locate: Callable[[View], tuple[Register, int]]
    ) -> None:
        tile, height, width = self.tile, product.left.shape[-1], product.right.shape[-1]
        lines_per_head = math.prod(product.left.shape[:-1]) // product.heads
        total_row = round_up(width, tile.lanes) * tile.itemsize
        total = self._starts[Space.TOTAL] + product.total.start * tile.itemsize
        if width % tile.lanes == 0:  # With no padding, the first task can sum into the result itself.
            total = self._task.equals(0).select(
                self._chunk_starts[len(self.program.scan.inputs) + product.result], total
            )
        total += line // lines_per_head * (height * total_row)
        left, left_step = locate(product.left)
        a, b = (left, tile.itemsize, left_step), (*locate(product.right), tile.columns * tile.itemsize)
        accumulate = self._has_totals | line % lines_per_head if product.is_first else 1
        self._multiply(self.function.const(height), width, rows, a, b, (total, total_row), accumulate)

    def _multiply(
        self,
        rows: Register,
        width: int,
        depth: Operand,
        a: tuple[Operand, Operand, Operand],
        b: tuple[Operand, Operand, Operand],
        c: tuple[Operand, Operand],
        accumulate: Operand,
    ) -> None:
        function, vectors = self.function, -(-width // self.tile.lanes)
        # Even one row must fetch the whole matrix, which costs about as much as multiplying two.
        worthwhile = (rows + 2) * depth * vectors // WORTH_A_THREAD
        tasks = (
            self.frame.size("feature_tasks")
            .at_most(-(-vectors // self.tile.vectors))
            .at_most(worthwhile)
            .at_least(1)
        )
        product = Product(
            rows, vectors, depth, *a, *b, *c, accumulate, tasks, (tasks > 1).select(self._flush, 0)
        )
        fork(function, function.at(self.runtime.product), tasks, pack_context(function, product))
