"""Emits a kernel's outline: for each group, pack the matrices, run the rows, and add up the totals."""

import math

from anyorder._backends.cpu.arithmetic import across_lanes
from anyorder._backends.cpu.frame import Frame, Reading
from anyorder._backends.cpu.llvm import POINTER, Module, Register, Variable
from anyorder._backends.cpu.places import GroupTask
from anyorder._backends.cpu.program import Buffer, Program
from anyorder._backends.cpu.rows import emit_rows
from anyorder._backends.cpu.runtime import Runtimes, call_add_up
from anyorder._backends.cpu.split import Split
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import fork, pack_context, share, task_function
from anyorder._ir.ops import Op


def kernel_module(program: Program, target: Target, runtimes: Runtimes) -> Module:
    module = Module()
    passes = [("rows", "row_tasks")]
    emit_rows(GroupTask(task_function(module, "rows"), program, target, runtimes))
    if program.matrices:
        _emit_packing(GroupTask(task_function(module, "packing"), program, target, runtimes))
        passes.insert(0, ("packing", "weight_tasks"))
    if program.totals:
        _emit_totals(GroupTask(task_function(module, "totals"), program, target, runtimes))
        passes.append(("totals", "weight_tasks"))

    groups = task_function(module, "groups")
    begin, end, context = groups.parameters
    frame = Frame(context, Split._fields)
    with groups.loop(begin, end) as task:
        workspace = frame.workspace() + task * frame.size("group_bytes")
        first, last = (share(frame.size("groups"), n, frame.size("group_tasks")) for n in (task, task + 1))
        with groups.loop(first, last) as group:
            inner = pack_context(groups, [frame.plan, frame.pointers, workspace, group, group - first])
            for name, count in passes:
                fork(groups, groups.address_of(name), frame.size(count), inner)

    run = module.function("run", [POINTER, POINTER])
    context = pack_context(run, run.parameters)
    fork(run, run.address_of("groups"), Frame(context, Split._fields).size("group_tasks"), context)
    return module


def _share_of_weights(task: GroupTask, total: int) -> list[Register]:
    return [share(total, edge, task.frame.size("weight_tasks")) for edge in (task.begin, task.end)]


def _emit_packing(task: GroupTask) -> None:
    function = task.function
    for matrix in task.program.matrices:
        # A matrix that the groups share is still there from the one before.
        is_new = task.earlier_groups.equals(0) | task.frame.stride(matrix.operand, "group").differs(0)
        is_due = is_new & task.reading(matrix).equals(Reading.PACKED)
        with function.when(is_due), function.loop(0, matrix.heads) as head:
            source, *steps = task.unpacked(matrix, head)
            panel_width = task.tile(matrix.packed).panel_width(matrix.width)
            panels = _share_of_weights(task, -(-matrix.width // panel_width))
            function.call(
                function.linked(task.runtimes(matrix.packed.dtype).pack),
                [task.packed(matrix, head), source, matrix.depth, matrix.width, *steps, panel_width, *panels],
            )


def _emit_totals(task: GroupTask) -> None:
    """Adds the row tasks' sums in a fixed order, so that results repeat bitwise."""
    for total in task.program.totals:
        if task.program.bundle > 1 and total.earlier:
            _emit_total_of_bundles(task, total.earlier, task.result(total.result))
            continue
        rows, width = math.prod(total.shape[:-1]), math.prod(total.shape[-1:])
        # Each part, and how many tasks have already written it to the result.
        parts = [(total.sums.buffer, 1)] if total.sums else []
        parts += [(total.earlier, 0)] if total.earlier else []
        for number, (part, done) in enumerate(parts):
            copies = task.frame.size("row_tasks") - done
            with task.function.when(copies > 0):
                call_add_up(
                    task.function,
                    task.runtimes(part.dtype),
                    task.result(total.result),
                    task.total(part, done),
                    width,
                    accumulate=bool(done or number),
                    rows=_share_of_weights(task, rows),
                    copies=copies,
                    copy_step=task.frame.size("task_bytes"),
                )


def _emit_total_of_bundles(task: GroupTask, sums: Buffer, result: Register) -> None:
    """Each element has a sum for each row of a bundle."""
    function, vector = task.function, sums.scalar.times(task.program.bundle)
    with function.loop(*_share_of_weights(task, sums.size // vector.lanes)) as element:
        total = Variable(function.const(0, vector))
        with function.loop(0, task.frame.size("row_tasks")) as row_task:
            place = task.total(sums, row_task) + element * (vector.lanes * vector.itemsize)
            total.set(total.get() + place.load(vector))
        (result + element * vector.itemsize).store(across_lanes(total.get(), Op.ADD))
