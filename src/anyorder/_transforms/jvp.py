"""Forward mode."""

from collections.abc import Iterable

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS
from anyorder._transforms.analysis import differentiable_reads, downstream, unguarded_reads
from anyorder._transforms.derivation import Derivation, Derivative, positions, without_witnesses
from anyorder._transforms.presence import Share, any_present, sum_of
from anyorder._transforms.rules import FORWARD


def jvp(scan: Scan, seeded: tuple[bool, ...]) -> Derivative:
    """(h, x) -> (h_next, y) becomes (h, dh, x, dx) -> (h_next, dh_next, dy), for the inputs in `seeded`."""
    work = Derivation(scan, seeded, is_reverse=False)
    given = positions(without_witnesses(seeded, scan.input_witnesses))
    active = downstream(scan, given, differentiable_reads)
    tangents = {i: work.seed(scan.inputs[i].role, i, i) for i in given if i not in scan.carries}
    unconditional = {index for index, tangent in tangents.items() if not tangent.when}

    def certain_after(carries: Iterable[int]) -> set[int]:
        reached = {*unconditional, *carries}
        for index, node in enumerate(scan.nodes):
            if not reached.isdisjoint(unguarded_reads(node)):
                reached.add(index)
        return {carry for carry in scan.carries if scan.next_value(carry) in reached}

    tangents |= work.carried_seeds({i: i for i in scan.carries if i in active}, certain_after)
    for index in sorted(active - tangents.keys()):
        if scan.nodes[index].op not in TERMS:
            tangents[index] = sum_of(_shares(work.value(index), tangents))
    for carry, position in scan.carries.items():
        work.keep_carry(carry)
        if carry in active:
            work.add_carry(tangents[carry], tangents.get(scan.next_value(carry)), position)
    for position, (role, terms) in enumerate(scan.results):
        shares: list[Share] = []
        for term in filter(active.__contains__, terms):
            shares += [tangents[term]] if term in tangents else _shares(work.value(term), tangents)
        if role is not Role.CARRY and shares:
            work.add_result(role, shares, position)
    return work.finish(scan.reverse)


def _shares(out: Value, tangents: dict[int, Share]) -> list[Share]:
    """What adds up to a node's tangent."""
    args = out.args
    given = {position: tangents[arg.index] for position, arg in enumerate(args) if arg.index in tangents}
    if out.node.op is Op.JOIN:
        when = any_present(list(given.values()))
        pieces = [given[at].within(when) if at in given else arg.full(0) for at, arg in enumerate(args)]
        return [Share(out.graph.copy(out.node, pieces), when)]
    if out.node.op is Op.GUARD:
        return [given[0].only_if(args[1])]
    if out.node.op is Op.CUSTOM:
        raise NotImplementedError("a step's autograd.Function has a backward, but no forward-mode derivative")
    rules = FORWARD[out.node.op].items()
    return [given[at].to(rule(given[at].value, out, *args)) for at, rule in rules if at in given]
