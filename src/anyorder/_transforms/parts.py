"""Finds an axis along which a body is independent, such as its heads or channels, and cuts it in parts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import Node, Op, Shape, with_size
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import ALONG_LAST_AXIS, ELEMENTWISE, ON_MATRICES
from anyorder._transforms.analysis import closure

Axis = tuple[int, int]  # A node, and one of its axes.
_SUMS = {Op.ADD, Op.SUB}
_LINEAR = {Op.NEG, Op.CAST, Op.SUM, Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE, Op.JOIN}


class Independence(NamedTuple):
    """A node with no axis here is whole in every part, or else a sum of which each part has a share."""

    axes: dict[int, int]  # By node.
    shares: set[int]
    size: int  # The number of parts must divide this.


def independence(scan: Scan) -> Independence | None:
    """Along the first axis of the largest carry of a scheduled scan, if each part of each port is dense.

    Parts of a sequence may have gaps.
    """
    nodes = scan.nodes
    carry = max(scan.carries, key=lambda index: math.prod(nodes[index].shape), default=None)
    seed = None if carry is None else _first_long_axis(nodes[carry].shape)
    if carry is None or seed is None or (found := independence_along(scan, (carry, seed))) is None:
        return None
    ports = [index for index, port in enumerate(scan.inputs) if port.role is not Role.SEQUENCE]
    ports += [term for role, terms in scan.results if role is not Role.SEQUENCE for term in terms]
    are_dense = all(found.axes[i] == _first_long_axis(nodes[i].shape) for i in ports if i in found.axes)
    return found if are_dense else None


def independence_along(scan: Scan, seed: Axis) -> Independence | None:
    nodes = scan.nodes
    links = [list(_links(nodes, index)) for index in range(len(nodes))]
    tied: dict[Axis, list[Axis]] = defaultdict(list)
    passed_on = [[(i, axis), (scan.next_value(i), axis)] for i in scan.carries for axis in _axes(nodes[i])]
    for link in (*(link for own in links for link in own), *passed_on):
        for member in link:
            tied[member] += link
    members = closure([seed], tied.__getitem__)
    axes = dict(members)
    if len(axes) < len(members):
        return None

    shares: set[int] = set()
    for index, node in enumerate(nodes):
        touched = {(i, axes[i]) for i in (index, *node.args) if i in axes}
        own = [link for link in links[index] if set(link) <= members]
        if node.args and (len(own) > 1 or touched != {member for link in own for member in link}):
            return None
        if (own and index not in axes) or not shares.isdisjoint(node.args):
            if index in axes or not _keeps_shares(nodes, node, shares):
                return None
            shares.add(index)
    for role, terms in scan.results:
        kinds = {(axes.get(term), term in shares) for term in terms}
        if len(kinds) > 1 or (role is Role.CARRY and terms[0] in shares):
            return None
    return Independence(axes, shares, math.gcd(*(nodes[index].shape[axis] for index, axis in members)))


def one_part(scan: Scan, found: Independence, parts: int) -> Scan:
    """The scan for one of some equal, consecutive parts of the axis."""
    graph = Graph()
    values: list[Value] = []
    for index, node in enumerate(scan.nodes):
        axis, args = found.axes.get(index), [values[arg] for arg in node.args]
        shape = node.shape if axis is None else with_size(node.shape, axis, node.shape[axis] // parts)
        if node.op in _SUMS and index in found.shares:  # A term that every part has is shared out too.
            args = [x if at in found.shares else x / parts for at, x in zip(node.args, args, strict=True)]
        if node.op is Op.INPUT:
            values.append(graph.input(scan.inputs[index].role, shape, node.dtype))
        elif node.op in (Op.BROADCAST, Op.RESHAPE):
            values.append(graph.add(node.op, args, shape))
        else:
            values.append(graph.copy(node._replace(shape=shape), args))
    results = [(role, [values[term] for term in terms]) for role, terms in scan.results]
    return graph.finish_like(scan, results)


def _axes(node: Node) -> range:
    return range(len(node.shape))


def _first_long_axis(shape: Shape) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size > 1), None)


def _links(nodes: Sequence[Node], index: int) -> Iterator[list[Axis]]:
    """The sets of axes that an op lets be cut together. One that lacks the op's own node is summed over."""
    node = nodes[index]
    op, args, rank = node.op, node.args, len(node.shape)
    if not args:
        return
    x, shape = args[0], nodes[args[0]].shape

    def aligned(axes: Sequence[int], others: Sequence[int] = args) -> list[list[Axis]]:
        return [[(i, axis) for i in (index, *others)] for axis in axes]

    if op in ELEMENTWISE:
        yield from aligned(range(rank))
    elif op is Op.BROADCAST:
        for axis in range(rank):
            yield from aligned([axis], args if shape[axis] == node.shape[axis] else ())
    elif op is Op.RESHAPE:  # Axes that start at the same place in memory.
        starts = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}
        for axis, size in enumerate(node.shape):
            if size > 1 and (before := math.prod(node.shape[:axis])) in starts:
                yield [(index, axis), (x, starts[before])]
    elif op is Op.TRANSPOSE:
        yield from ([(index, new), (x, old)] for new, old in enumerate(node.attrs))
    elif op in (Op.SLICE, Op.JOIN):
        yield from aligned([axis for axis in range(rank) if axis != node.attrs[0]])
    elif op in (Op.SUM, Op.MAX):
        yield from aligned([axis for axis in range(rank) if axis not in node.attrs])
        yield from ([(x, axis)] for axis in node.attrs if op is Op.SUM)
    elif op in ALONG_LAST_AXIS:
        yield from aligned(range(rank - 1))
    elif op in ON_MATRICES:
        yield from aligned(range(rank - 2))
        if op is Op.BMM:
            yield from aligned([rank - 2], [x]) + aligned([rank - 1], args[1:])
            yield [(x, rank - 1), (args[1], rank - 2)]
    elif op is Op.MATMUL:
        heads = len(nodes[args[1]].shape) - 2
        yield from aligned(range(heads)) + aligned(range(heads, rank - 1), [x])
    elif op is Op.OUTER:
        yield from aligned(range(node.attrs[0]))
        yield from ([(arg, axis) for arg in args] for axis in range(node.attrs[0], len(shape) - 1))
    elif op is Op.TAKE:
        yield from aligned(range(rank - 1), args[1:])


def _keeps_shares(nodes: Sequence[Node], node: Node, shares: set[int]) -> bool:
    """Whether the op on each part's shares gives shares of the op on their sums."""
    count = sum(arg in shares for arg in node.args)
    if not node.dtype.is_float or count == 0 or node.op in _SUMS:
        return node.dtype.is_float
    if node.op is Op.MUL:
        return count == 1
    terms = node.args[1:] if node.op is Op.WHERE else node.args if node.op in _LINEAR else None
    return terms is not None and all(
        arg in shares or (nodes[arg].op is Op.CONST and nodes[arg].number == 0) for arg in terms
    )
