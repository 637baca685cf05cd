"""The one way to say that a step cannot be fused. Any other exception is a fault: see `_bridge/faults.py`."""

from typing import NamedTuple

OUTSIDE_THE_STEP = "write it with other ops, or apply it to xs or ys outside the loop"


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Unfusable(Exception):
    """`reason` completes "the step ...", and `remedy` completes "to fuse it, ..."."""

    def __init__(self, reason: str, remedy: str | None = None, place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.place = reason, remedy, place

    def __str__(self) -> str:
        at = "" if self.place is None else f" at {self.place}"
        return self.reason + ("" if self.remedy is None else f" (to fuse it, {self.remedy})") + at


class HasEffect(Unfusable):
    """The step was about to change something. Once it has really done so, it may have no more to change."""


class ReadsValues(Unfusable):
    def __init__(self, remedy: str = "keep them tensors, and select with torch.where or masked_fill") -> None:
        reason = "branches on a tensor's values, reads them into Python or lets them decide a shape"
        super().__init__(reason, remedy)


class KeepsChanging(Unfusable):
    """Unlike other refusals, this one must not be remembered: a size that recurs is fused after all."""

    def __init__(self) -> None:
        super().__init__(
            "would be compiled again and again, because a size or a number in it keeps changing",
            "pad to a few sizes, or replace Python loops over that size by ops on whole tensors",
        )
