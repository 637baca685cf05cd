"""Moves slices towards the inputs, so that gates which are summed and then cut apart need only one pass."""

import itertools
from collections import defaultdict

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import ELEMENTWISE
from anyorder._transforms.rewrite import Rewrite, rewrite

Cut = tuple[int, ...]  # The attributes of a SLICE.


def push_slices(scan: Scan) -> Scan:
    """An elementwise node that is only ever read in separate pieces is computed in those pieces."""
    cuts: dict[int, set[Cut]] = defaultdict(set)
    whole = {term for result in scan.results for term in result.terms}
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

    pieces: dict[tuple[int, Cut], Value] = {}

    def rule(work: Rewrite, index: int) -> Value | None:
        def piece(index: int, cut: Cut) -> Value:
            return work.values[index].slice(*cut) if index in whole else pieces[index, cut]

        node = scan.nodes[index]
        if node.op is Op.SLICE:
            return piece(node.args[0], node.attrs)
        if index in whole:
            return work.copy(index)
        for cut in sorted(cuts[index]):
            pieces[index, cut] = work.copy(index, [piece(arg, cut) for arg in node.args])
        return None

    return rewrite(scan, rule)


def _are_separate(cuts: set[Cut]) -> bool:
    ordered = sorted(cuts)
    same_axis = len({axis for axis, *_ in cuts}) == 1
    apart = all(before[2] <= after[1] for before, after in itertools.pairwise(ordered))
    return same_axis and apart and all(step == 1 for *_, step in cuts)
