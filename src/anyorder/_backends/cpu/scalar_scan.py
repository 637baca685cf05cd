"""The kernel for a scan whose values are all single numbers, such as a cumulative product.

It has no features to make vectors of, so a vector spans neighbouring rows, and the carries stay in registers.
"""

from typing import NamedTuple

from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.frame import Frame
from anyorder._backends.cpu.llvm import POINTER, Module, Operand, Register, Variable
from anyorder._backends.cpu.split import WORTH_A_THREAD
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.threads import flushing_subnormals, fork, pack_context, share, task_function
from anyorder._backends.cpu.tiles import Tile
from anyorder._backends.kernel import Extent
from anyorder._ir.ops import DType
from anyorder._ir.scan import Role, Scan

# Rows that lie apart in memory are still taken several at a time, so that their chains of arithmetic overlap.
_ROWS_APART = 4
_ONE_FLOAT_TYPE = ({((), DType.FLOAT32)}, {((), DType.FLOAT64)})


class ScalarSplit(NamedTuple):
    steps: int
    batch: int
    groups: int
    tasks: int
    rows_adjacent: int

    @classmethod
    def of(cls, scan: Scan, extent: Extent, threads: int, rows_adjacent: bool) -> "ScalarSplit":
        rows = extent.batch * (extent.groups or 1)
        tasks = min(threads, rows, extent.steps * rows * len(scan.nodes) // (4 * WORTH_A_THREAD))
        return cls(extent.steps, extent.batch, extent.groups or 1, max(1, tasks), rows_adjacent)


def is_scalar_scan(scan: Scan) -> bool:
    has_totals = any(result.role is Role.INVARIANT for result in scan.results)
    return not has_totals and {(node.shape, node.dtype) for node in scan.nodes} in _ONE_FLOAT_TYPE


def scalar_module(scan: Scan, target: Target) -> Module:
    module, tile = Module(), Tile.of(target, scan.nodes[0].dtype)
    task = task_function(module, "rows")
    begin, end, context = task.parameters
    frame = Frame(context, ScalarSplit._fields)
    batch = frame.size("batch")
    first, last = (share(batch * frame.size("groups"), edge, frame.size("tasks")) for edge in (begin, end))
    with (
        flushing_subnormals(task, target, task.const(scan.keep_subnormals).equals(0)),
        task.loop(first // batch, (last + batch - 1) // batch) as group,
    ):
        start, stop = (first - group * batch).at_least(0), (last - group * batch).at_most(batch)
        for lanes, adjacent in ((tile.lanes, True), (min(_ROWS_APART, tile.lanes), False), (1, False)):
            end_of_run = start + (stop - start) // lanes * lanes
            if adjacent:
                end_of_run = frame.size("rows_adjacent").differs(0).select(end_of_run, start)
            with task.loop(start, end_of_run, lanes) as row:
                _emit_rows(scan, target, tile, frame, group, row, lanes, adjacent)
            start = end_of_run

    run = module.function("run", [POINTER, POINTER])
    context = pack_context(run, run.parameters)
    fork(run, run.address_of("rows"), Frame(context, ScalarSplit._fields).size("tasks"), context)
    return module


def _emit_rows(
    scan: Scan,
    target: Target,
    tile: Tile,
    frame: Frame,
    group: Register,
    row: Register,
    lanes: int,
    adjacent: bool,
) -> None:
    function, type, inputs = row.function, tile.scalar.times(lanes), len(scan.inputs)
    roles = [port.role for port in scan.inputs] + [result.role for result in scan.results]
    starts = [frame.start(tensor, group) + row * frame.stride(tensor, "row") for tensor in range(len(roles))]
    steps = [frame.stride(tensor, "step") for tensor in range(len(roles))]
    gaps: list[Operand] = [
        tile.itemsize if adjacent and role is Role.SEQUENCE else frame.stride(tensor, "row")
        for tensor, role in enumerate(roles)
    ]
    values = {
        i: arithmetic.load(starts[i], type, lanes, gaps[i])
        for i in range(inputs)
        if roles[i] is not Role.SEQUENCE
    }
    running = {inputs + position: Variable(values[carry]) for carry, position in scan.carries.items()}
    running |= {
        i: Variable(function.const(0, type)) for i in range(inputs, len(roles)) if roles[i] is Role.ROW
    }
    with function.loop(0, frame.size("steps")) as time:
        for i in range(inputs):
            if roles[i] is Role.SEQUENCE:
                values[i] = arithmetic.load(starts[i] + time * steps[i], type, lanes, gaps[i])
            elif roles[i] is Role.CARRY:
                values[i] = running[inputs + scan.carries[i]].get()
        arithmetic.compute(function, target, lanes, scan.nodes, range(inputs, len(scan.nodes)), values)
        for i, (role, (node,)) in enumerate(scan.results, inputs):
            if role is Role.SEQUENCE:
                arithmetic.store(starts[i] + time * steps[i], values[node], lanes, gaps[i])
            else:
                running[i].set(running[i].get() + values[node] if role is Role.ROW else values[node])
    for i, variable in running.items():
        arithmetic.store(starts[i], variable.get(), lanes, gaps[i])
