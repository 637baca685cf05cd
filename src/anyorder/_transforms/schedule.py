"""Splits a body into the work before the loop, in it and after it. Every backend starts from this."""

from dataclasses import dataclass, replace
from enum import IntEnum

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import TERMS
from anyorder._transforms.analysis import downstream, upstream
from anyorder._transforms.rewrite import Rewrite, rewrite


class Phase(IntEnum):
    BEFORE = 0  # No carry feeds it, so it can be done for many steps at once.
    LOOP = 1
    AFTER = 2  # It feeds no carry, so it too can be done for many steps at once. OUTER and PUT are here.


@dataclass(frozen=True)
class Schedule:
    """`scan` has the original's ports, no op that only shapes derivatives, and padding as WHERE ops.

    A backend may move elementwise work to whichever phase saves memory traffic.
    """

    scan: Scan
    phases: tuple[Phase, ...]


def schedule(scan: Scan) -> Schedule:
    scan = _lower(scan)
    fed_by_carry = downstream(scan, scan.carries)
    feeds_carry = upstream(scan, scan.carries)

    def phase(index: int) -> Phase:
        if index not in fed_by_carry and scan.nodes[index].op not in TERMS:
            return Phase.BEFORE
        return Phase.LOOP if index in feeds_carry else Phase.AFTER

    return Schedule(scan, tuple(map(phase, range(len(scan.nodes)))))


def _lower(scan: Scan) -> Scan:
    factors = {arg for node in scan.nodes if node.op is Op.OUTER for arg in node.args}
    carried = {result: carry for carry, result in scan.carries.items()}

    def if_live(work: Rewrite, value: Value, otherwise: Value | float = 0) -> Value:
        # Selection, since multiplying by zero would keep a NaN.
        return value if work.live is None else work.live.where(value, otherwise)

    def rule(work: Rewrite, index: int) -> Value:
        node, args = scan.nodes[index], work.args(index)
        if node.op in (Op.DETACH, Op.ALIAS, Op.CUSTOM):
            return args[0]
        if node.op is Op.GUARD:
            return args[1].where(args[0], 0)
        if node.op in TERMS:
            args = [if_live(work, arg) if arg.dtype.is_float else arg for arg in args]
        elif node.op is Op.MATMUL and node.args[0] in factors:
            args[0] = if_live(work, args[0])  # Not needed, but both products then read one buffer.
        return work.copy(index, args)

    def result_rule(work: Rewrite, position: int, value: Value) -> Value:
        if value.node.op in TERMS:
            return value
        return if_live(work, value, work.values[carried[position]] if position in carried else 0)

    return replace(rewrite(scan, rule, result_rule), live=None)
