"""Lays a body's values out on the lanes of one-dimensional tiles.

Triton can neither slice nor join a tile. So a value is cut into segments, such as an LSTM's four gates, and a
segment is named by the flat positions of its elements. Slices, joins and other views then only change which
positions are asked of their arguments, and cost nothing when the kernel runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyorder._backends.triton.errors import DoesNotFit
from anyorder._ir.graph import Value
from anyorder._ir.ops import Node, Op, Shape
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import (
    ALONG_LAST_AXIS,
    ELEMENTWISE,
    INVARIANT_ARGUMENT,
    ON_MATRICES,
    REDUCTIONS,
    TERMS,
)
from anyorder._transforms.analysis import downstream

Elements = NDArray[np.intp]

# Each segment is a copy of the code that computes it.
_MAX_SEGMENTS = 64
# Sums for each of a few heads, or of a few terms, are written out one by one.
_MAX_UNROLLED = 8
# A sum across lanes needs a whole row in one program: this is 32 elements for each of 256 threads.
_MAX_ROW_LANES = 8192
# A sort, gather or scatter compares all pairs of a line's lanes, and the pairs must fit in registers.
_MAX_LINE_LANES = 32
_MAX_INDEX_TERMS = 64

_VIEWS: dict[Op, Callable[[Elements, Any], Elements]] = {
    Op.BROADCAST: np.broadcast_to,
    Op.RESHAPE: np.reshape,
    Op.TRANSPOSE: np.transpose,
    Op.SLICE: lambda x, attrs: x[(slice(None),) * attrs[0] + (slice(*attrs[1:]),)],
}


def _positions(shape: Shape) -> Elements:
    return np.arange(math.prod(shape)).reshape(shape)


def _reduction_sizes(scan: Scan, node: Node) -> tuple[int, int]:
    """The number of results, and of terms in each."""
    results = math.prod(node.shape)
    return results, math.prod(scan.nodes[node.args[0]].shape) // results


def works_on_lines(scan: Scan, node: Node) -> bool:
    return node.op in ALONG_LAST_AXIS and not is_count(scan, node)


def longest_line(scan: Scan, node: Node) -> int:
    return max(node.shape[-1], scan.nodes[node.args[0]].shape[-1])


def crosses_lanes(scan: Scan, node: Node) -> bool:
    if works_on_lines(scan, node):
        is_small = math.prod(node.shape[:-1]) <= _MAX_UNROLLED and longest_line(scan, node) <= _MAX_LINE_LANES
        return is_small and node.op is not Op.OVERWRITE and _widest_value(scan) <= _MAX_ROW_LANES
    if node.op not in REDUCTIONS:
        return node.op is Op.MATMUL
    results, terms = _reduction_sizes(scan, node)
    return results <= _MAX_UNROLLED and results < terms and _widest_value(scan) <= _MAX_ROW_LANES


@functools.lru_cache(maxsize=8)
def _widest_value(scan: Scan) -> int:
    """Matrices, tables and the terms that add to them are never laid on lanes."""
    used = {term for result in scan.results for term in result.terms}
    for node in scan.nodes:
        used.update(arg for at, arg in enumerate(node.args) if at != INVARIANT_ARGUMENT.get(node.op))
    return max(math.prod(scan.nodes[index].shape) for index in used if scan.nodes[index].op not in TERMS)


def is_left_to_pytorch(scan: Scan, node: Node) -> bool:
    """No kernel holds a large sum, maximum or sort, a lookup in a table, or an op on per-row matrices."""
    if works_on_lines(scan, node):
        return not crosses_lanes(scan, node)
    if node.op not in REDUCTIONS:
        return node.op is Op.TAKE or node.op in ON_MATRICES
    return not crosses_lanes(scan, node) and _reduction_sizes(scan, node)[1] > _MAX_UNROLLED


def is_small_product(a: Value, b: Value) -> bool:
    """Whether a kernel can hold the sums in `a @ b`."""
    results, terms = math.prod(a.shape[:-1]) * b.shape[-1], a.shape[-1]
    return terms <= _MAX_UNROLLED or (results <= _MAX_UNROLLED and results * terms <= _MAX_ROW_LANES)


def is_thin_product(a: Value, b: Value) -> bool:
    """Whether `a @ b` has only a few times as many terms as its largest matrix has elements."""
    return min(*a.shape[-2:], b.shape[-1]) <= _MAX_UNROLLED


def is_count(scan: Scan, node: Node) -> bool:
    """The IR spells 1, 2, 3... as a running sum of ones. Each lane gets that from its own number."""
    args = [scan.nodes[arg] for arg in node.args]
    return node.op is Op.RECUR and all(arg.op is Op.CONST and arg.number == 1 for arg in args)


def terms_of(scan: Scan, node: Node) -> Elements:
    """The argument's elements, as one row for each result of a reduction or for each vector of a product."""
    elements = _positions(scan.nodes[node.args[0]].shape)
    if node.op is Op.MATMUL:
        return elements.reshape(-1, elements.shape[-1])
    last = range(-len(node.attrs), 0)
    return np.moveaxis(elements, node.attrs, last).reshape(math.prod(node.shape), -1)


def sources_of(scan: Scan, node: Node) -> list[tuple[int, Elements]]:
    """For an op that keeps to its lanes: each argument, and which element of it each result reads, or -1."""
    if node.op in ELEMENTWISE:
        return [(arg, _positions(node.shape).ravel()) for arg in node.args]
    if node.op in REDUCTIONS:
        return [(node.args[0], column) for column in terms_of(scan, node).T]
    pieces = [_positions(scan.nodes[arg].shape) for arg in node.args]
    if node.op in _VIEWS:
        return [(node.args[0], _VIEWS[node.op](pieces[0], node.attrs).ravel())]
    sources = []
    for arg, piece in zip(node.args, pieces, strict=True):
        alone = [other if other is piece else np.full_like(other, -1) for other in pieces]
        sources.append((arg, np.concatenate(alone, node.attrs[0]).ravel()))
    return sources


class Partition:
    """The coarsest segments that never straddle a join, and that read carries and products whole."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._labels = [np.zeros(math.prod(node.shape), np.intp) for node in scan.nodes]
        self._in_registers = downstream(scan, scan.carries)
        self._edges: list[tuple[int, int, Elements]] = []
        self._changed = True
        for index, node in enumerate(scan.nodes):
            if works_on_lines(scan, node):
                for member in (index, *node.args):
                    self._refine(member, np.arange(self._labels[member].size) // scan.nodes[member].shape[-1])
            elif crosses_lanes(scan, node):
                self._separate_terms(index, node)
            elif node.args and not is_count(scan, node):
                self._edges += [(index, arg, source) for arg, source in sources_of(scan, node)]
        for carry in scan.carries:
            self._edges.append((carry, scan.next_value(carry), np.arange(self._labels[carry].size)))
        while self._changed:  # Segments only get finer, so this ends.
            self._changed = False
            self._spread()

    def segments(self, index: int) -> list[Elements]:
        labels = self._labels[index]
        return [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]

    def _separate_terms(self, index: int, node: Node) -> None:
        terms = terms_of(self._scan, node)
        rows = np.arange(len(terms))
        row_of_term = np.empty(terms.size, np.intp)
        row_of_term[terms] = rows[:, None]
        self._refine(node.args[0], row_of_term)
        self._refine(index, rows.repeat(self._labels[index].size // len(rows)))

    def _spread(self) -> None:
        for index, arg, source in self._edges:
            self._refine(index, np.where(source < 0, 0, self._labels[arg][source] + 1))
        # Memory can be read in any order, but a tile in registers must be cut as its readers are.
        for index, arg, source in reversed(self._edges):
            if arg in self._in_registers:
                readers = np.zeros_like(self._labels[arg])
                readers[source[source >= 0]] = self._labels[index][source >= 0] + 1
                self._refine(arg, readers)

    def _refine(self, index: int, by: Elements) -> None:
        labels = self._labels[index]
        if by.min() == by.max():
            return
        distinct, self._labels[index] = np.unique(labels * (by.max() + 1) + by, return_inverse=True)
        if len(distinct) > _MAX_SEGMENTS:
            raise DoesNotFit(f"a value in the step is cut or joined into more than {_MAX_SEGMENTS} pieces")
        self._changed |= len(distinct) > labels.max() + 1


def index_formula(elements: Elements, lane: str) -> str:
    """An expression in `lane` that gives `elements[lane]`. A regular pattern needs one term for each axis."""
    lanes = np.arange(len(elements))
    terms = [lane] if len(elements) == 1 else []  # Zero, but it gives the expression a tile's shape.
    rest = elements - elements[0]
    while rest.any():
        if len(terms) == _MAX_INDEX_TERMS:
            raise DoesNotFit("the step reads a value in an order that has no short formula")
        period = int(np.flatnonzero(rest)[0])
        factor = int(rest[period])
        rest = rest - factor * (lanes // period)
        count = lane if period == 1 else f"{lane} // {period}"
        terms.append(count if factor == 1 else f"{count} * {factor}")
    return " + ".join([*terms, str(elements[0])] if elements[0] else terms)
