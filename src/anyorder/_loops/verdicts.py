"""The refusals after which a loop goes on in a way of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyorder._lowering.refusal import Place, Unfusable
from anyorder._tracing.purity import Position, place_of

WITHOUT_CHANGE = "write h = h + x for h += x"
KEEP_A_CLONE = "keep a clone"
HOLDS_A_LOOP = "holds a longer loop"


class NotOverTime(Unfusable):
    """There is nothing to gain, and nothing to warn of."""


class TooSmall(NotOverTime):
    def __init__(self) -> None:
        super().__init__("is too small to gain")


class Leaves(NotOverTime):
    """The step breaks or returns."""


class Unsteady(Unfusable):
    """This step differs from the next. The later ones may be alike."""


class MayRaise(Unfusable):
    """The loop will probably end in an error, which no warning should come before."""


class Learnt(Unfusable):
    """The step must be recorded again, with what is now known of it."""

    def __init__(self) -> None:
        super().__init__("changes too much to be followed", "keep its state in local variables")


class Why(NamedTuple):
    """What a step does that the recorded one did not. It becomes a refusal if that goes on happening."""

    reason: str
    remedy: str | None = None
    position: Position = None
    kind: type[Unfusable] = Unsteady

    def refusal(self) -> Unfusable:
        return self.kind(self.reason, self.remedy, self.position and place_of(self.position))


class Refusal(NamedTuple):
    """One that can be kept: it holds no frame. Each obstacle is a reason, a remedy and a place."""

    kind: type[Unfusable]
    obstacles: tuple[tuple[str, str | None, Place | None], ...]
    is_on_one_path: bool = False  # Other steps may take another branch before they come to it.

    @staticmethod
    def of(found: Sequence[Unfusable], places: Sequence[Any] = (), is_on_one_path: bool = False) -> Refusal:
        pairs = zip(found, places or [each.place for each in found], strict=True)
        obstacles = dict.fromkeys([(each.reason, each.remedy, place) for each, place in pairs])
        return Refusal(type(found[-1]), tuple(obstacles), is_on_one_path)

    def in_words(self, loop: Place) -> str:
        """Completes "the step ..."."""
        told = [
            Unfusable(reason, _for_a_loop(remedy), place or loop) for reason, remedy, place in self.obstacles
        ]
        return "; and it ".join(map(str, told))


def _for_a_loop(remedy: str | None) -> str:
    """Some refusals are shared with `scan`, and speak of its arguments, which a loop does not have."""
    if remedy is None or re.search(r"\b(xs|ys|carry|part of y|in y)\b", remedy):
        return "write that in another way, or do it before or after the loop"
    return remedy


def is_looked_at() -> Unfusable:
    return Unfusable(
        "keeps tensors that need a gradient in a list whose items other code can reach",
        "keep the list in a local variable, and stack it before it is sliced, returned or passed on",
    )


READS_WHAT_IT_WRITES = Why(
    "writes to what it also reads, in a way that changes from step to step",
    "keep the value that it reads in a variable of its own",
)


def shares_memory() -> Unfusable:
    return Unfusable(
        "writes to a tensor that it also reads as a whole, or through another view",
        "read it only by the index, as in out[t - 1], or keep its parts in separate tensors",
    )
