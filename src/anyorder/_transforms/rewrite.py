"""Copies a scan while changing it, which is what most passes do."""

from collections.abc import Callable, Sequence

from anyorder._ir.graph import Graph, Value
from anyorder._ir.scan import Scan


class Rewrite:
    """The new graph, and what stands in it for each node of the old one that has been visited."""

    def __init__(self, scan: Scan) -> None:
        self.scan, self.graph = scan, Graph()
        self.values = {index: self.graph.input(*port) for index, port in enumerate(scan.inputs)}
        self.live = None if scan.live is None else self.values[scan.live]

    def args(self, index: int) -> list[Value]:
        return [self.values[arg] for arg in self.scan.nodes[index].args]

    def copy(self, index: int, args: Sequence[Value] | None = None) -> Value:
        return self.graph.copy(self.scan.nodes[index], self.args(index) if args is None else args)


# Gives what stands for a node, or None if nothing will read it whole.
NodeRule = Callable[[Rewrite, int], Value | None]
# Gives what stands for one term of the result at a position.
ResultRule = Callable[[Rewrite, int, Value], Value]


def rewrite(scan: Scan, rule: NodeRule, result_rule: ResultRule | None = None) -> Scan:
    """The inputs, the roles of the results, the direction and the padding stay as they are."""
    work = Rewrite(scan)
    for index in range(len(scan.inputs), len(scan.nodes)):
        value = rule(work, index)
        if value is not None:
            work.values[index] = value
    results = []
    for position, (role, terms) in enumerate(scan.results):
        values = [work.values[term] for term in terms]
        results.append((role, [result_rule(work, position, x) for x in values] if result_rule else values))
    return work.graph.finish_like(scan, results, live=work.live)
