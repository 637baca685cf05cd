"""Emits a kernel's outline: for each group, pack the matrices, run the rows, and add up the totals."""

import math

from anyorder._backends.cpu.frame import Frame
from anyorder._backends.cpu.llvm import POINTER, Module, Operand, Register
from anyorder._backends.cpu.program import Program, Space, round_up
from anyorder._backends.cpu.rows import GroupTask, RowsTask
from anyorder._backends.cpu.runtime import Runtime
from anyorder._backends.cpu.split import Split
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import fork, pack_context, share, task_function
from anyorder._backends.cpu.tiles import Tile


def kernel_module(program: Program, target: Target, tile: Tile, runtime: Runtime) -> Module:
    module = Module()
    passes = [("rows", "row_tasks")]
    RowsTask(task_function(module, "rows"), program, tile, runtime).emit(target)
    if program.matrices:
        _emit_packing(GroupTask(task_function(module, "packing"), program, tile, runtime))
        passes.insert(0, ("packing", "weight_tasks"))
    if program.totals:
        _emit_totals(GroupTask(task_function(module, "totals"), program, tile, runtime))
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
    function, frame, tile = task.function, task.frame, task.tile
    for operand, transposed, heads, depth, width, packed in task.program.matrices:
        steps = [frame.stride(operand, name) for name in (("row", "step") if transposed else ("step", "row"))]
        panel_width = tile.panel_width(width)
        # A matrix that the groups share is still there from the one before.
        is_new = task.earlier_groups.equals(0) | frame.stride(operand, "group").differs(0)
        with function.when(is_new), function.loop(0, heads) as head:
            target = task.workspace + (head * tile.packed_size(depth, width) + packed.start) * tile.itemsize
            source = frame.start(operand, task.group) + head * frame.stride(operand, "head")
            panels = _share_of_weights(task, -(-width // panel_width))
            function.call(
                function.at(task.runtime.pack), [target, source, depth, width, *steps, panel_width, *panels]
            )


def _emit_totals(task: GroupTask) -> None:
    """Adds the row tasks' sums in a fixed order, so that results repeat bitwise."""
    function, frame, program, tile = task.function, task.frame, task.program, task.tile
    sums = task.workspace + program.sizes[Space.PACKED] * tile.itemsize
    for total in program.totals:
        result = frame.start(len(program.scan.inputs) + total.result, task.group)
        rows, width = math.prod(total.shape[:-1]), math.prod(total.shape[-1:])
        for part, padded_width in ((total.outers, round_up(width, tile.lanes)), (total.earlier, width)):
            if part is None:
                continue
            done = int(part is total.outers and padded_width == width)  # The first task wrote to the result.
            source = sums + (frame.size("task_bytes") * done + part.start * tile.itemsize)
            copies = frame.size("row_tasks") - done
            accumulate = done or (part is total.earlier and total.outers is not None)
            sizes: list[Operand] = [
                width,
                padded_width * tile.itemsize,
                copies,
                frame.size("task_bytes"),
                accumulate,
            ]
            with function.when(copies > 0):
                function.call(
                    function.at(task.runtime.add_up), [result, source, *sizes, *_share_of_weights(task, rows)]
                )
