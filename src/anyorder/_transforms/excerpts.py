"""States part of a scan as a scan of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyorder._ir.graph import Graph
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import closure


class Part(NamedTuple):
    scan: Scan
    reads: list[int]  # The node of the original that each input stands for.


def cut_out(scan: Scan, known: Mapping[int, Role], results: Sequence[tuple[Role, int]]) -> Part:
    """The work that leads from the `known` nodes to the results, in a scan without padding.

    A known node becomes an input if it is a carry, or if it is needed and is not a constant.
    """
    nodes, graph = scan.nodes, Graph()
    carries = [index for index, role in known.items() if role is Role.CARRY]
    roots = [*carries, *(index for _, index in results)]
    used = closure(roots, lambda index: () if index in known else nodes[index].args)
    reads = sorted(index for index in used if index in known and nodes[index].op is not Op.CONST)
    values = {index: graph.input(known[index], nodes[index].shape, nodes[index].dtype) for index in reads}
    graph.replay(nodes, values, used)
    part = graph.finish_like(
        scan, [(role, values[index]) for role, index in results], reverse=scan.reverse and bool(carries)
    )
    return Part(part, reads)


def one_step(scan: Scan) -> Scan:
    """The body with no loop: each carry is a constant of its row, and each result is given for the step."""
    inputs = [port._replace(role=Role.ROW) if port.role is Role.CARRY else port for port in scan.inputs]
    results = [result._replace(role=Role.SEQUENCE) for result in scan.results]
    return dataclasses.replace(scan, inputs=tuple(inputs), results=tuple(results))
