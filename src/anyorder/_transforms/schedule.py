"""Splits a body into the work before the loop, in it and after it. Every backend starts from this."""

from dataclasses import dataclass
from enum import IntEnum

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan, split_total
from anyorder._transforms.analysis import downstream, upstream


class Phase(IntEnum):
    BEFORE = 0  # No carry feeds it, so it can be done for many steps at once.
    LOOP = 1
    AFTER = 2  # It feeds no carry, so it too can be done for many steps at once. All outer products are here.


@dataclass(frozen=True)
class Schedule:
    """`scan` has the original's inputs and results, but no DETACH, and padding is spelled out as WHERE ops.

    A backend may move elementwise work to whichever phase saves memory traffic.
    """

    scan: Scan
    phases: tuple[Phase, ...]


def schedule(scan: Scan) -> Schedule:
    scan = _lower(scan)
    fed_by_carry = downstream(scan, scan.carries)
    feeds_carry = upstream(scan, scan.carries)
    outers = downstream(scan, (i for i, node in enumerate(scan.nodes) if node.op is Op.OUTER))

    def phase(index: int) -> Phase:
        if index not in fed_by_carry and index not in outers:
            return Phase.BEFORE
        return Phase.LOOP if index in feeds_carry else Phase.AFTER

    return Schedule(scan, tuple(map(phase, range(len(scan.nodes)))))


def _lower(scan: Scan) -> Scan:
    graph = Graph()
    values = [graph.input(*port) for port in scan.inputs]
    live = None if scan.live is None else values[scan.live]

    def if_live(value: Value, otherwise: Value | float = 0) -> Value:
        # Selection, since multiplying by zero would keep a NaN.
        return value if live is None else live.where(value, otherwise)

    factors = {arg for node in scan.nodes if node.op is Op.OUTER for arg in node.args}
    for node in scan.nodes[len(values) :]:
        args = [values[arg] for arg in node.args]
        if node.op is Op.OUTER:
            args = [if_live(arg) for arg in args]
        elif node.op is Op.MATMUL and node.args[0] in factors:
            args[0] = if_live(args[0])  # Not needed, but both products then read one buffer.
        values.append(args[0] if node.op is Op.DETACH else graph.copy(node, args))

    carried = {result: values[carry] for carry, result in scan.carries.items()}
    results: list[tuple[Role, Value]] = []
    for position, (role, index) in enumerate(scan.results):
        if role is Role.INVARIANT:
            outers, others = split_total(scan.nodes, index)
            first, *rest = [values[i] for i in outers] + [if_live(values[i]) for i in others]
            results.append((role, sum(rest, first)))
        else:
            results.append((role, if_live(values[index], carried.get(position, 0))))
    return graph.finish(results, reverse=scan.reverse, keep_subnormals=scan.keep_subnormals)
