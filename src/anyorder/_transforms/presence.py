"""Derivatives that exist at some steps only.

A carry's tangent is absent while its start is constant, and its cotangent while nobody reads it. PyTorch's
loop then forms nothing, whereas a zero would meet an infinite slope as NaN. So a share of a derivative says
when it is present. At other steps it may hold anything, and a GUARD selects it away where it meets another
share or leaves the body. That op passes the absence on to its own derivatives, so this holds at every order.

Between launches a witness does the same: a number beside a sequence or carry, whose derivative is zero just
where that one's derivative is absent.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS

# Boolean nodes, of which at least one is true. With none, there is no condition.
When = frozenset[int]
ALWAYS: When = frozenset()


class Share(NamedTuple):
    value: Value
    when: When = ALWAYS
    is_zeroed: bool = False  # Whether it is known to be zero when it is absent.

    def to(self, value: Value) -> "Share":
        """A linear function of this share."""
        return self if value.index == self.value.index else Share(value, self.when)

    def only_if(self, condition: Value) -> "Share":
        both = self.is_present() & condition if self.when else condition
        return Share(self.value, frozenset({both.index}))

    def is_present(self) -> Value:
        graph = self.value.graph
        flags = [Value(graph, index) for index in sorted(self.when)]
        return functools.reduce(operator.or_, flags) if flags else graph.const(True, (), DType.BOOL)

    def within(self, when: When = ALWAYS) -> Value:
        """A value that is right under that wider condition."""
        value, graph = self.value, self.value.graph
        if self.when == when or self.is_zeroed:
            return value
        if value.node.op in TERMS:  # Either factor may be infinite.
            args = [Share(arg, self.when).within() if arg.dtype.is_float else arg for arg in value.args]
            return graph.copy(value.node, args)
        return graph.add(Op.GUARD, [value, self.is_present()])


def any_present(shares: Sequence[Share]) -> When:
    conditions = [share.when for share in shares]
    return ALWAYS.union(*conditions) if all(conditions) else ALWAYS


def sum_of(shares: Sequence[Share]) -> Share:
    """Shares with one condition are added first, and so need only one GUARD."""
    alike: dict[When, Share] = {}
    for share in shares:
        other = alike.get(share.when)
        alike[share.when] = Share(other.value + share.value, share.when) if other else share
    if len(alike) == 1:
        return alike[shares[0].when]
    when = any_present(shares)
    first, *rest = [share.within(when) for share in alike.values()]
    return Share(sum(rest, first), when, is_zeroed=when not in alike)


def with_carry_witnesses(scan: Scan) -> Scan:
    """For a scan that runs in pieces. Each float carry gains a witness, after all inputs and results."""
    graph, pairs = Graph.of(scan), []
    results = [(role, [Value(graph, term) for term in terms]) for role, terms in scan.results]
    for carry in scan.carries:
        dtype = scan.inputs[carry].dtype
        if dtype.is_float:
            pairs.append((carry, len(graph.inputs)))
            results.append((Role.CARRY, [graph.input(Role.CARRY, (), dtype)]))
    live = None if scan.live is None else Value(graph, scan.live)
    longer = graph.finish(results, live=live)
    return dataclasses.replace(
        scan,
        nodes=longer.nodes,
        inputs=longer.inputs,
        results=longer.results,
        input_witnesses=(*scan.input_witnesses, *pairs),
        result_witnesses=(
            *scan.result_witnesses,
            *[(longer.carries[a], longer.carries[b]) for a, b in pairs],
        ),
    )


class Lean(NamedTuple):
    """A scan without some of its ports."""

    scan: Scan
    inputs: list[int]  # Those that stay.
    blank_results: list[int]  # Those that go, in order.


def without_idle_witnesses(scan: Scan, visible: int) -> Lean:
    """Only the derivative of a saved witness means anything, so no kernel need write or be given one."""
    read = {arg for node in scan.nodes for arg in node.args} | {t for r in scan.results for t in r.terms}
    idle = {witness for _, witness in scan.input_witnesses if witness not in scan.carries} - read
    saved = {at for at, result in enumerate(scan.results) if at >= visible and result.role is Role.SEQUENCE}
    blank = sorted(saved & {witness for _, witness in scan.result_witnesses})
    graph, count = Graph(), len(scan.inputs)
    values = {index: graph.input(*port) for index, port in enumerate(scan.inputs) if index not in idle}
    inputs = list(values)
    graph.replay(scan.nodes, values, range(count, len(scan.nodes)))
    kept = [result for position, result in enumerate(scan.results) if position not in blank]
    live = None if scan.live is None else values[scan.live]
    lean = graph.finish_like(
        scan, [(role, [values[term] for term in terms]) for role, terms in kept], live=live
    )
    return Lean(lean, inputs, blank)
