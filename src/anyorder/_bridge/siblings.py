"""The nodes of one launch that has several branches. A backward through many of them is still one launch.

The engine runs later nodes first. So a node hands its cotangents to an earlier sibling, if that is linked to
all the same inputs and is sure to run in this backward.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.vetting import Operands
from anyorder._transforms.branches import Branch

# The operands, the results and the cotangents of a backward. Those that it does not need are None.
Work = tuple[Operands, Operands, Operands]


class Sibling:
    """One for each node. `family` is shared, and does not keep any node alive."""

    def __init__(self, ctx: Any, branch: Branch, family: list[weakref.ref[Any]]) -> None:
        self._branch, self._family, self._place = branch, family, len(family)
        self._handed: dict[int, list[Work]] = {}  # By the number of the backward.
        self._finished: set[int] = set()
        family.append(weakref.ref(ctx))

    def share(self, work: Work) -> Work | None:
        """Returns the work that this node must do now, which includes what it was handed."""
        backward, own, taker = _torch.running_backward(), self._branch, None
        self._finished.add(backward)
        for other in self._handed.pop(backward, ()):
            work = _merged(work, other)
        for place, reference in enumerate(self._family):
            if place == self._place or (node := reference()) is None or backward in node.sibling._finished:
                continue
            theirs, will_run = node.sibling._branch, _torch.will_surely_execute(node)
            if will_run is False and not own.overlaps.isdisjoint(theirs.results):
                _torch.free_saved_unless_retained(node)
            # The gradient's own graph would lead to the taker, which must then keep enough for both.
            suits = own.inputs <= theirs.inputs and (
                own.serves <= theirs.serves or not torch.is_grad_enabled()
            )
            if will_run and suits and taker is None:
                taker = node.sibling
        if taker is None:
            return work
        taker._handed.setdefault(backward, []).append(work)
        return None


def _merged(own: Work, other: Work) -> Work:
    def either(first: Operands, second: Operands) -> Sequence[Tensor | None]:
        return [b if a is None else a for a, b in zip(first, second, strict=True)]

    pairs = zip(own[2], other[2], strict=True)
    cotangents = [b if a is None else a if b is None else a + b for a, b in pairs]
    return either(own[0], other[0]), either(own[1], other[1]), cotangents
