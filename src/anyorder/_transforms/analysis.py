"""What depends on what, within a step and across steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import differentiable_positions

Edges = Callable[[Node], Sequence[int]]
Vertex = TypeVar("Vertex")


def reads(node: Node) -> Sequence[int]:
    return node.args


def differentiable_reads(node: Node) -> Sequence[int]:
    """The arguments that a derivative passes through."""
    return [node.args[position] for position in differentiable_positions(node)]


def unguarded_reads(node: Node) -> Sequence[int]:
    """The arguments that a derivative passes through at every step."""
    return () if node.op is Op.GUARD else differentiable_reads(node)


def closure(seeds: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    found = set(seeds)
    pending = list(found)
    while pending:
        for index in neighbours(pending.pop()):
            if index not in found:
                found.add(index)
                pending.append(index)
    return found


def upstream(scan: Scan, seeds: Iterable[int], edges: Edges = reads) -> set[int]:
    """The seeds and the nodes that they depend on, at this step or an earlier one."""
    return closure(seeds, lambda index: _sources(scan, index, edges))


def downstream(scan: Scan, seeds: Iterable[int], edges: Edges = reads) -> set[int]:
    """The seeds and the nodes that depend on them, at this step or a later one."""
    users: list[list[int]] = [[] for _ in scan.nodes]
    for index in range(len(scan.nodes)):
        for source in _sources(scan, index, edges):
            users[source].append(index)
    return closure(seeds, users.__getitem__)


def result_roots(scan: Scan, chosen: tuple[bool, ...]) -> list[int]:
    """The node to follow back from each chosen result. A final carry may be the initial one, passed on."""
    carry_at = {position: carry for carry, position in scan.carries.items()}
    return [
        carry_at.get(position, term)
        for position, result in enumerate(scan.results)
        if chosen[position]
        for term in result.terms
    ]


def _sources(scan: Scan, index: int, edges: Edges) -> Sequence[int]:
    return (scan.next_value(index),) if index in scan.carries else edges(scan.nodes[index])
