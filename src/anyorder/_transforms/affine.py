"""Finds scans whose next state is A·state + b, elementwise, and states the two scans that run them in chunks.

The derivatives of such a scan are of the same kind, with several carries and a triangular A. For booleans,
OR is the sum and AND the product.
"""

from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import closure, downstream, upstream
from anyorder._transforms.excerpts import Part, cut_out

# A has up to the square of this many entries, each of which is a carry. A third derivative has 8 carries.
_MAX_CARRIES = 8

# The arguments that may depend on the state at the same time, in an op that keeps it affine.
_LINEAR_IN = {
    Op.NEG: [{0}],
    Op.ADD: [{0, 1}],
    Op.SUB: [{0, 1}],
    Op.MUL: [{0}, {1}],
    Op.DIV: [{0}],
    Op.OR: [{0, 1}],
    Op.AND: [{0}, {1}],
    Op.WHERE: [{1, 2}],
}


class Chunking(NamedTuple):
    """How to run an affine scan in chunks.

    Attributes:
        entries: the (row, column) of each entry of A that need not be zero. Both are carry inputs.
        summary: gives a chunk's b, then its A. It takes the scan's operands with zero carries, then I.
        link: gives the state at the start of each chunk. It takes the first state, then every b and A.
    """

    entries: list[tuple[int, int]]
    summary: Scan
    link: Scan


def find_chunking(scan: Scan) -> Chunking | None:
    fed = downstream(scan, scan.carries)
    recurrent = sorted((fed & upstream(scan, scan.carries)) - set(scan.carries))
    for index in recurrent:
        node = scan.nodes[index]
        varying = {position for position, arg in enumerate(node.args) if arg in fed}
        is_bitwise = node.op in (Op.AND, Op.OR) and node.dtype is not DType.BOOL
        if is_bitwise or not any(varying <= allowed for allowed in _LINEAR_IN.get(node.op, [])):
            return None
    if len(scan.carries) > _MAX_CARRIES:
        return None
    entries = [
        (row, column)
        for column in scan.carries
        for row in sorted(downstream(scan, [column]) & set(scan.carries))
    ]
    return Chunking(entries, _summary(scan, recurrent, entries), _link(scan, entries))


class Split(NamedTuple):
    """A scan whose flags and counts do not depend on its float carries, as two that run in turn.

    Either may be affine where the whole is not, as when a flag says whether a derivative has yet begun.

    Attributes:
        flags: the carry inputs that are not floats.
        first: gives the last value of each of those, then its value on entering each step.
        rest: takes those values as sequences, and gives all other results.
    """

    flags: list[int]
    first: Part
    rest: Part


def split_off_flags(scan: Scan) -> Split | None:
    floats = {carry for carry in scan.carries if scan.nodes[carry].dtype.is_float}
    flags = [carry for carry in scan.carries if carry not in floats]
    if not floats or not flags or not floats.isdisjoint(upstream(scan, flags)):
        return None
    roles = {index: port.role for index, port in enumerate(scan.inputs)}
    finals = {scan.carries[flag]: (Role.CARRY, scan.next_value(flag)) for flag in flags}
    history = [(Role.SEQUENCE, flag) for flag in flags]
    others = [(result.role, result.node) for at, result in enumerate(scan.results) if at not in finals]
    first = cut_out(scan, {i: roles[i] for i in roles.keys() - floats}, [*finals.values(), *history])
    return Split(flags, first, cut_out(scan, roles | dict.fromkeys(flags, Role.SEQUENCE), others))


def _summary(scan: Scan, recurrent: list[int], entries: list[tuple[int, int]]) -> Scan:
    """b is the state reached from zero. A column of A is the state reached from a unit, with b left out."""
    graph = Graph()
    values = dict(enumerate(graph.input(*port) for port in scan.inputs))
    matrix = {(row, column): graph.input(*scan.inputs[row]) for row, column in entries}
    graph.replay(
        scan.nodes, values, closure(map(scan.next_value, scan.carries), lambda i: scan.nodes[i].args)
    )
    results = [values[scan.next_value(carry)] for carry in scan.carries]

    for column in scan.carries:
        slopes = {row: value for (row, of), value in matrix.items() if of == column}
        rows = list(slopes)
        for index in recurrent:
            if any(arg in slopes for arg in scan.nodes[index].args):
                slopes[index] = _linear_part(graph, scan.nodes[index], values, slopes)
        results += [slopes.get(scan.next_value(row), values[row].full(0)) for row in rows]
    return graph.finish_like(scan, [(Role.CARRY, value) for value in results])


def _linear_part(graph: Graph, node: Node, values: dict[int, Value], slopes: dict[int, Value]) -> Value:
    """Of the arguments that the state does not reach, factors and conditions stay, and terms become zero."""
    linear = next(group for group in _LINEAR_IN[node.op] if any(node.args[at] in slopes for at in group))
    zero = graph.const(0, node.shape, node.dtype)
    return graph.copy(
        node, [slopes.get(arg, zero) if at in linear else values[arg] for at, arg in enumerate(node.args)]
    )


def _link(scan: Scan, entries: list[tuple[int, int]]) -> Scan:
    graph = Graph()

    def port(role: Role, carry: int) -> Value:
        return graph.input(role, scan.nodes[carry].shape, scan.nodes[carry].dtype)

    state = {carry: port(Role.CARRY, carry) for carry in scan.carries}
    following = {carry: port(Role.SEQUENCE, carry) for carry in scan.carries}
    for row, column in entries:
        entry, x = port(Role.SEQUENCE, row), state[column]
        following[row] = following[row] | entry & x if x.dtype is DType.BOOL else following[row] + entry * x
    results = [(Role.CARRY, value) for value in following.values()]
    return graph.finish(results + [(Role.SEQUENCE, value) for value in state.values()])
