"""An account of the scans that a function launches."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """One run of a scan.

    Attributes:
        backend: "cpu", "triton", "eager", or "loop" for a step that ran as a plain Python loop.
        order: 0 for a forward pass, 1 for its derivative, and so on.
        saved: the shape of each tensor kept for the next derivative.
        reason: why the launch fell back, or None.
        description: its sizes and dtype, in words.
    """

    backend: str
    order: int
    saved: tuple[tuple[int, ...], ...] = ()
    reason: str | None = None
    description: str = ""

    def __str__(self) -> str:
        saved = ", ".join("×".join(map(str, shape)) for shape in self.saved) or "nothing"
        parts = [f"backend {self.backend}", f"order {self.order}", self.description, f"saved {saved}"]
        return "; ".join(filter(None, [*parts, self.reason and f"fell back because {self.reason}"]))


@dataclass(frozen=True, repr=False)
class Explanation(Generic[T]):
    """What `explain` returns: the function's `result`, and its `launches` in order."""

    result: T
    launches: tuple[Launch, ...]

    def __repr__(self) -> str:
        count = len(self.launches)
        lines = [f"{number}. {launch}" for number, launch in enumerate(self.launches, 1)]
        return "\n".join([f"{count} scan{'' if count == 1 else 's'} launched", *lines])


@dataclass
class Recorder:
    launches: list[Launch] = field(default_factory=list)
    is_open: bool = True


# A launch also hands these to its derivatives, since a GPU's backward runs on another thread.
recorders: ContextVar[tuple[Recorder, ...]] = ContextVar("recorders", default=())


def record(launch: Launch, inherited: tuple[Recorder, ...] = ()) -> None:
    for recorder in recorders.get() or inherited:
        if recorder.is_open:
            recorder.launches.append(launch)


def explain(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Explanation[T]:
    """Runs `fn(*args, **kwargs)` and returns a printable account of each scan that it launched.

    The account gives each launch's backend, its order of derivative, what it saved, and the reason for any
    fallback. Derivatives appear if `fn` takes them.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    recorder = Recorder()
    token = recorders.set((*recorders.get(), recorder))
    try:
        return Explanation(fn(*args, **kwargs), tuple(recorder.launches))
    finally:
        recorder.is_open = False
        recorders.reset(token)
