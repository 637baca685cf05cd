"""Finds sums of large products, such as a convolution's taps, which can all add into one buffer.

In a derivative each tap lands a few lines after the one before, which is spelled with slices and a join.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Scan

# With fewer lines a launch may leave the matrix unpacked, and such products cannot accumulate.
MOST_LINES_UNPACKED = 32


class ProductSum(NamedTuple):
    starts: dict[int, int]  # For each product, the element of the sum at which it starts.
    parts: set[int]  # The products and the nodes between them and the sum. Nothing else reads these.


class _Run(NamedTuple):
    """Consecutive elements of a node, which are added to the sum from element `at` on."""

    node: int
    at: int
    first: int
    size: int


def product_sums(scan: Scan, users: Mapping[int, Sequence[int]]) -> dict[int, ProductSum]:
    nodes, sums = scan.nodes, dict[int, ProductSum]()
    results = {term for result in scan.results for term in result.terms}
    linear: set[int] = set()
    for index, node in enumerate(nodes):
        is_large_product = node.op is Op.MATMUL and math.prod(
            node.shape[:-1]
        ) > MOST_LINES_UNPACKED * math.prod(nodes[node.args[1]].shape[:-2])
        if is_large_product or (_keeps_runs(node) and linear.issuperset(node.args)):
            linear.add(index)
    taken: set[int] = set()
    for index in sorted(linear, reverse=True):
        if nodes[index].op in (Op.ADD, Op.JOIN) and index not in taken and (found := _as_sum(nodes, index)):
            is_private = all(user == index or user in found.parts for i in found.parts for user in users[i])
            if is_private and results.isdisjoint(found.parts):
                sums[index] = found
                taken |= found.parts
    return sums


def _keeps_runs(node: Node) -> bool:
    """Whether consecutive elements of the node come from consecutive elements of its arguments."""
    if node.op in (Op.SLICE, Op.JOIN):
        return math.prod(node.shape[: node.attrs[0]]) == 1 and (node.op is Op.JOIN or node.attrs[3] == 1)
    return node.op in (Op.ADD, Op.RESHAPE)


def _as_sum(nodes: Sequence[Node], root: int) -> ProductSum | None:
    """None unless each product is added whole, and once."""
    pending, seen = [_Run(root, 0, 0, math.prod(nodes[root].shape))], set[_Run]()
    runs: dict[int, list[_Run]] = defaultdict(list)
    while pending:
        run = pending.pop()
        if run in seen:
            return None
        seen.add(run)
        if nodes[run.node].op is Op.MATMUL:
            runs[run.node].append(run)
        else:
            pending += _sources(nodes, run)
    starts = {}
    for product, own in sorted(runs.items()):
        done, starts[product] = 0, min(own).at
        for run in sorted(own):
            if (run.at, run.first) != (starts[product] + done, done):
                return None
            done += run.size
        if done != math.prod(nodes[product].shape):
            return None
    return ProductSum(starts, {run.node for run in seen} - {root})


def _sources(nodes: Sequence[Node], run: _Run) -> Iterator[_Run]:
    node = nodes[run.node]
    if node.op is Op.SLICE:
        axis, start, *_ = node.attrs
        yield run._replace(node=node.args[0], first=run.first + start * math.prod(node.shape[axis + 1 :]))
    elif node.op is Op.JOIN:
        start = 0
        for piece in node.args:
            end = start + math.prod(nodes[piece].shape)
            low, high = max(start, run.first), min(end, run.first + run.size)
            if low < high:
                yield _Run(piece, run.at + low - run.first, low - start, high - low)
            start = end
    else:
        yield from (run._replace(node=arg) for arg in node.args)
