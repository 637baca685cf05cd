"""Finds the steps for which a kernel would do so much more than PyTorch does that it would be slower.

A kernel computes every side of a merged branch, and makes a new state where PyTorch changes a few elements.
Work is counted in small calls of PyTorch, whose overhead is what a kernel is sure to save.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from anyorder._loops.verdicts import NotOverTime, Why
from anyorder._lowering.tape import Entry, Leaf
from anyorder._lowering.terms import Application, Terms

# What one core does in the time of a small call.
_ELEMENTS_A_CALL, _TERMS_A_CALL = 6_000, 100_000
_COPIED_A_CALL = 3_000  # A table that matters here does not fit in the cache.
_FUSED_SHARE = 0.5  # Of the time of elementwise ops, a kernel needs at most this.
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "linear"}
_CALLS_A_PRODUCT = 4  # Even a tiny one goes through views, and a library's set-up.

_UNEVEN = Why("has far more work on one side of a branch, so a kernel would be slower", kind=NotOverTime)
_SPARSE = Why("changes a few elements of a large tensor, so a kernel would be slower", kind=NotOverTime)


def waste_of(tape: Sequence[Leaf | Entry], bounds: Sequence[int]) -> Why | None:
    """Each path's entries lie between two neighbours in `bounds`."""
    terms = Terms()
    for entry in tape:
        terms.replay(entry)
    products: dict[int, float] = defaultdict(float)
    elements: dict[int, float] = defaultdict(float)
    partial: dict[int, int] = {}  # By entry, the size of the tensor of which it changes a part.
    for each in terms.applications:
        name, size = each.op.overloadpacket.__name__, _size_of(each)
        if name in _PRODUCTS:
            products[each.entry] += size * each.operands[0].shape[-1] / _TERMS_A_CALL
        elif ("scatter" in name or "put" in name) and tape[each.entry].call.written:  # type: ignore[union-attr]
            partial[each.entry] = max(size, partial.get(each.entry, 0))
        elif not each.op.is_view and name not in ("clone", "detach"):
            elements[each.entry] = max(elements[each.entry], size / _ELEMENTS_A_CALL)

    def work(at: int, share: float) -> float:
        return 0 if at in partial else products[at] + share * elements[at]

    def overhead(at: int) -> int:
        return _CALLS_A_PRODUCT if products[at] else 1

    copies = sum(set(partial.values())) / _COPIED_A_CALL  # Several changes of one tensor share a pass.
    merged = sum(work(at, _FUSED_SHARE) for at in _distinct(tape[: bounds[-1]]))
    as_written = min(
        sum(overhead(at) + work(at, 1) for at in range(*ends) if isinstance(tape[at], Entry))
        for ends in itertools.pairwise(bounds)
    )
    return _UNEVEN if merged > as_written else _SPARSE if merged + copies > as_written else None


def _size_of(application: Application) -> int:
    return sum(math.prod(x.shape) for x in application.results if not x.is_invariant)


def _distinct(tape: Sequence[Leaf | Entry]) -> list[int]:
    """The entries that repeat no earlier one. What several paths compute, a kernel computes once."""
    firsts: dict[Hashable, int] = {}
    values: list[Hashable] = []  # For each slot.
    for at, entry in enumerate(tape):
        if isinstance(entry, Leaf):
            values.append(at)
        else:
            first = firsts.setdefault((entry.call, *map(values.__getitem__, entry.slots)), at)
            values += [(first, position) for position in range(len(entry.call.returned))]
    return list(firsts.values())
