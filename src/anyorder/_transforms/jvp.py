"""Forward mode."""

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import differentiable_reads, downstream
from anyorder._transforms.derivation import Derivation, Derivative, positions
from anyorder._transforms.rules import FORWARD


def jvp(scan: Scan, seeded: tuple[bool, ...]) -> Derivative:
    """(h, x) -> (h_next, y) becomes (h, dh, x, dx) -> (h_next, dh_next, dy), for the inputs in `seeded`."""
    work = Derivation(scan)
    active = downstream(scan, positions(seeded), differentiable_reads)
    tangents: dict[int, Value] = {}
    for index in sorted(active):
        if index < len(scan.inputs):
            tangents[index] = work.seed(*scan.inputs[index], index, present=seeded[index])
        else:
            tangents[index] = _tangent(work.value(index), tangents)
    for carry, position in scan.carries.items():
        following = scan.next_value(carry)
        work.add_carry(work.value(carry), work.value(following), None)
        if carry in active:
            work.add_carry(tangents[carry], tangents.get(following), position)
    for position, (role, index) in enumerate(scan.results):
        if role is not Role.CARRY and index in active:
            work.add_result(role, tangents[index], position)
    return work.finish(scan.reverse)


def _tangent(out: Value, tangents: dict[int, Value]) -> Value:
    graph, args = out.graph, out.args
    if out.node.op is Op.JOIN:
        return graph.copy(out.node, [tangents.get(arg.index) or graph.const(0, arg.shape) for arg in args])
    first, *rest = [
        rule(tangents[args[position].index], out, *args)
        for position, rule in FORWARD[out.node.op].items()
        if args[position].index in tangents
    ]
    return sum(rest, first)
