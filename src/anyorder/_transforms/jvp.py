"""Forward mode."""

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS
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
            tangents[index] = work.seed(scan.inputs[index].role, index, index, present=seeded[index])
        elif scan.nodes[index].op not in TERMS:
            first, *rest = _shares(work.value(index), tangents)
            tangents[index] = sum(rest, first)
    for carry, position in scan.carries.items():
        following = scan.next_value(carry)
        work.add_carry(work.value(carry), work.value(following), None)
        if carry in active:
            work.add_carry(tangents[carry], tangents.get(following), position)
    for position, (role, terms) in enumerate(scan.results):
        shares: list[Value] = []
        for term in filter(active.__contains__, terms):
            shares += [tangents[term]] if term in tangents else _shares(work.value(term), tangents)
        if role is not Role.CARRY and shares:
            work.add_result(role, shares, position)
    return work.finish(scan.reverse)


def _shares(out: Value, tangents: dict[int, Value]) -> list[Value]:
    """What adds up to a node's tangent."""
    args = out.args
    if out.node.op is Op.JOIN:
        return [out.graph.copy(out.node, [tangents.get(arg.index) or arg.full(0) for arg in args])]
    if out.node.op is Op.CUSTOM:
        raise NotImplementedError("a step's autograd.Function has a backward, but no forward-mode derivative")
    return [
        rule(tangents[args[position].index], out, *args)
        for position, rule in FORWARD[out.node.op].items()
        if args[position].index in tangents
    ]
