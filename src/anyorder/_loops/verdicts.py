"""The refusals after which a loop goes on in a way of its own."""

import re

from anyorder._lowering.refusal import Unfusable

WITHOUT_CHANGE = "write h = h + x for h += x"


class NotOverTime(Unfusable):
    """There is nothing to gain, and nothing to warn of."""


class Unsteady(Unfusable):
    """This step differs from the later ones. Those from `settles` steps on may be alike."""

    def __init__(self, reason: str, remedy: str | None = None, settles: int = 1) -> None:
        super().__init__(reason, remedy)
        self.settles = settles


class EndsShort(Unfusable):
    """Only the last step differs, since its slice is shorter."""


class MayRaise(Unfusable):
    """The loop will probably end in an error, which no warning should come before."""


class Learnt(Unfusable):
    """The step must be recorded again, with what is now known of it."""

    def __init__(self) -> None:
        super().__init__("changes too much to be followed", "keep its state in local variables")


def remedy_for(refusal: Unfusable) -> str:
    """Some refusals are shared with `scan`, and speak of its arguments, which a loop does not have."""
    if refusal.remedy is None or re.search(r"\b(xs|ys|carry|part of y)\b", refusal.remedy):
        return "write that in another way, or do it before or after the loop"
    return refusal.remedy


def reads_what_it_writes() -> Unfusable:
    return Unfusable("writes to what it also reads", "keep the value that it reads in a variable of its own")
