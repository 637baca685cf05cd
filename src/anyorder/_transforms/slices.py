"""Moves slices towards the inputs, so that gates which are summed and then cut apart need only one pass."""

import itertools
from collections import defaultdict

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import ELEMENTWISE, Op
from anyorder._ir.scan import Scan

Cut = tuple[int, ...]  # The attributes of a SLICE.


def push_slices(scan: Scan) -> Scan:
    """An elementwise node that is only ever read in separate pieces is computed in those pieces."""
    cuts: dict[int, set[Cut]] = defaultdict(set)
    whole = {result.node for result in scan.results}
    for index in reversed(range(len(scan.nodes))):
        node = scan.nodes[index]
        if node.op not in ELEMENTWISE or not _are_separate(cuts[index]):
            whole.add(index)
        for arg in node.args:
            if node.op is Op.SLICE:
                cuts[arg].add(node.attrs)
            elif index in whole:
                whole.add(arg)
            else:
                cuts[arg] |= cuts[index]

    graph = Graph()
    values = {index: graph.input(*port) for index, port in enumerate(scan.inputs)}
    pieces: dict[tuple[int, Cut], Value] = {}

    def piece(index: int, cut: Cut) -> Value:
        return values[index].slice(*cut) if index in whole else pieces[index, cut]

    for index in range(len(values), len(scan.nodes)):
        node = scan.nodes[index]
        if node.op is Op.SLICE:
            values[index] = piece(node.args[0], node.attrs)
        elif index in whole:
            values[index] = graph.copy(node, [values[arg] for arg in node.args])
        else:
            for cut in sorted(cuts[index]):
                pieces[index, cut] = graph.copy(node, [piece(arg, cut) for arg in node.args])
    return graph.finish(
        [(role, values[index]) for role, index in scan.results],
        reverse=scan.reverse,
        live=None if scan.live is None else values[scan.live],
        keep_subnormals=scan.keep_subnormals,
    )


def _are_separate(cuts: set[Cut]) -> bool:
    ordered = sorted(cuts)
    same_axis = len({axis for axis, *_ in cuts}) == 1
    apart = all(before[2] <= after[1] for before, after in itertools.pairwise(ordered))
    return same_axis and apart and all(step == 1 for *_, step in cuts)
