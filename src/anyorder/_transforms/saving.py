"""Chooses what a scan saves for its backward.

A backward cannot recompute carries, since it runs the other way, and should not repeat matrix products
of many terms. So we save the fewest numbers that separate those two from the values that the backward reads:
a minimum cut, in which repeating a small product has a price too. For an LSTM that is the state and the
four gates.
"""

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Result, Role, Scan
from anyorder._ir.signatures import ON_MATRICES
from anyorder._transforms.analysis import closure
from anyorder._transforms.derivation import Origin
from anyorder._transforms.vjp import backward_body

_START, _END = -1, -2
_ITEM_BYTES = {DType.BOOL: 1, DType.INT64: 8, DType.FLOAT32: 4, DType.FLOAT64: 8}
_DWARFING = 4
_LARGE_PRODUCT, _FEW_TERMS = 4096, 32
# Multiply-adds that take as long as a number's trip to the last cache and back, and as the bias and
# activation that are repeated along with a product.
_WORK_FOR_A_NUMBER, _WORK_AFTER_A_PRODUCT = 16, 5
_WORK_FOR_A_BYTE = 16  # Multiply-adds that take as long as a byte's trip to fresh memory and back.


def with_saved(
    scan: Scan,
    visible: int,
    wanted: tuple[bool, ...],
    seeded: tuple[bool, ...] | None = None,
    changeable: frozenset[int] = frozenset(),
) -> Scan:
    """Appends, as differentiable sequences, what gradients for `wanted` need and is not yet saved.

    By default every result is `seeded`. The backward may not read the input sequences that are `changeable`.
    """
    work = backward_body(scan, visible, seeded or (True,) * len(scan.results), wanted)
    read = [index for index in work.needed(stop_at=len(scan.nodes)) if index < len(scan.nodes)]
    # With other seeds, a backward may guard the same value by another condition.
    read += [arg for index in read if scan.nodes[index].op is Op.GUARD for arg in scan.nodes[index].args]
    at_hand = {index for index, (role, _) in work.given.items() if role is not Role.CARRY}
    at_hand -= {index for index in changeable if work.given[index][1].origin is Origin.OPERAND}

    def recomputed_from(index: int) -> tuple[int, ...]:
        return (
            () if index in at_hand or _cost_of_repeating(scan, index) == math.inf else scan.nodes[index].args
        )

    # Node i is the edge from vertex 2i to vertex 2i + 1, and cutting that edge saves the node.
    capacity: dict[int, dict[int, float]] = defaultdict(dict)
    candidates = sorted(closure(read, recomputed_from) - at_hand)
    for index in candidates:
        node = scan.nodes[index]
        capacity[2 * index][2 * index + 1] = _cost_of_saving(node)
        capacity[_START][2 * index] = _cost_of_repeating(scan, index)
        for arg in recomputed_from(index):
            capacity[2 * arg + 1][2 * index] = math.inf
    for index in read:
        capacity[2 * index + 1][_END] = math.inf

    beyond = _end_side_of_minimum_cut(capacity)
    return _saving(scan, [i for i in candidates if 2 * i + 1 in beyond and 2 * i not in beyond])


def _cost_of_repeating(scan: Scan, index: int) -> float:
    """In numbers that could be saved in the same time. It is infinite where saving is always better."""
    node = scan.nodes[index]
    if node.op is not Op.MATMUL and node.op not in ON_MATRICES:
        # A backward of its own need not be linear, so all of a CUSTOM's cotangent must meet in one copy.
        return math.inf if node.op in (Op.INPUT, Op.CUSTOM) else 0
    size, terms = math.prod(node.shape), scan.nodes[node.args[0]].shape[-1]
    # A few channels at each of many positions would be saved far from the cache.
    if (
        node.op is Op.MATMUL
        and size >= _LARGE_PRODUCT
        and terms <= min(_FEW_TERMS, node.shape[-1] // _DWARFING)
    ):
        return 0
    if node.op not in (Op.MATMUL, Op.BMM):
        terms = 2 * terms if node.op in (Op.SOLVE, Op.CHOLESKY) else terms**3
    work = terms + _WORK_AFTER_A_PRODUCT
    return size * work / _WORK_FOR_A_NUMBER if work < _WORK_FOR_A_NUMBER else math.inf


class Footprint(NamedTuple):
    """In bytes. What is saved is for one row at one step."""

    saved: int
    weights: int
    is_better_recomputed: bool


def footprint(scan: Scan) -> Footprint:
    """Saved values are better recomputed if they dwarf the inputs and outputs, and are cheap to make."""
    nodes = scan.nodes

    def size(indices: Iterable[int]) -> int:
        return sum(math.prod(nodes[index].shape) * _ITEM_BYTES[nodes[index].dtype] for index in indices)

    weights = size(scan.positions[Role.INVARIANT])
    passing = size(scan.positions[Role.SEQUENCE])
    passing += size(terms[0] for role, terms in scan.results if role is Role.SEQUENCE)
    if size(scan.carries) < passing:
        return Footprint(0, weights, False)
    fuller = with_saved(scan, len(scan.results), tuple([port.dtype.is_float for port in scan.inputs]))
    saved = size(terms[0] for _, terms in fuller.results[len(scan.results) :] if terms[0] < len(nodes))
    products = [node for node in nodes if node.op is Op.MATMUL or node.op in ON_MATRICES]
    work = sum(math.prod(node.shape) * nodes[node.args[0]].shape[-1] for node in products)
    return Footprint(saved, weights, saved > _DWARFING * passing and work <= _WORK_FOR_A_BYTE * saved)


def _saving(scan: Scan, saved: list[int]) -> Scan:
    if not saved:
        return scan
    graph, pairs = Graph.of(scan), list(scan.result_witnesses)
    results = [*scan.results, *[Result(Role.SEQUENCE, (index,)) for index in saved]]
    for position, index in enumerate(saved, len(scan.results)):
        if scan.tracks_absence and (dtype := scan.nodes[index].dtype).is_float:
            pairs.append((position, len(results)))
            results.append(Result(Role.SEQUENCE, (graph.const(1, (), dtype).index,)))
    return dataclasses.replace(
        scan, nodes=tuple(graph.nodes), results=tuple(results), result_witnesses=tuple(pairs)
    )


def _cost_of_saving(node: Node) -> float:
    """A maximum is compared with its argument for equality, so both must come from the same computation.

    A comparison, once saved, would cut the gradient's graph where PyTorch's goes on and gives zeros.
    """
    is_comparison = node.dtype is DType.BOOL and node.op is not Op.INPUT
    return math.inf if node.op is Op.MAX or is_comparison else math.prod(node.shape)


def _end_side_of_minimum_cut(capacity: dict[int, dict[int, float]]) -> set[int]:
    """Of all the minimum cuts, the one nearest the end, which leaves the least to recompute."""
    spare: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # spare[head][tail]
    for tail, heads in capacity.items():
        for head, amount in heads.items():
            spare[head][tail] = amount
    while True:
        towards_end, pending = {_END: _END}, deque([_END])
        while pending and _START not in towards_end:
            head = pending.popleft()
            for tail, amount in spare[head].items():
                if amount > 0 and tail not in towards_end:
                    towards_end[tail] = head
                    pending.append(tail)
        if _START not in towards_end:
            return set(towards_end)
        path, tail = [], _START
        while tail != _END:
            path.append((tail, towards_end[tail]))
            tail = towards_end[tail]
        flow = min(spare[head][tail] for tail, head in path)
        for tail, head in path:
            spare[head][tail] -= flow
            spare[tail][head] += flow
