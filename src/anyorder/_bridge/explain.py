"""An account of the scans that a function launches."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """One run of a scan.

    Attributes:
        backend: "cpu", "triton", "eager", "native" for PyTorch's own op, or "loop" for a plain Python loop.
        order: 0 for a forward pass, 1 for its derivative, and so on.
        saved: the shape of each tensor kept for the next derivative. What PyTorch's op keeps is not listed.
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
        parts = [f"backend {self.backend}", f"order {self.order}", self.description]
        parts += [f"saved {saved}"] * (self.backend != "native")
        return "; ".join(filter(None, [*parts, self.reason and f"fell back because {self.reason}"]))


@dataclass(frozen=True)
class Loop:
    """One `for` in code that `fuse` was given.

    Attributes:
        file: the file that it is written in.
        line: the line of its `for`.
        function: the name of its function, after that of any class.
        module: the class of the `nn.Module` that ran it, or None.
        reason: why it ran as written, or None if it was fused.
    """

    file: str
    line: int
    function: str
    module: str | None
    reason: str | None

    def __str__(self) -> str:
        is_named = self.module is None or self.function.split(".")[-2:-1] == [self.module]
        within = self.function if is_named else f"{self.function}, run by {self.module}"
        outcome = "fused" if self.reason is None else f"as written, because {self.reason}"
        return f"{self.file}:{self.line} in {within}: {outcome}"


@dataclass(frozen=True, repr=False)
class Explanation(Generic[T]):
    """What `explain` returns: the function's `result`, its `launches` in order, and its `loops`."""

    result: T
    launches: tuple[Launch, ...]
    loops: tuple[Loop, ...] = ()

    def __repr__(self) -> str:
        count = len(self.launches)
        lines = [f"{count} scan{'' if count == 1 else 's'} launched"]
        for number, (launch, times) in enumerate(Counter(map(str, self.launches)).items(), 1):
            lines.append(f"{number}. {launch}" + (f" ({times:,} times)" if times > 1 else ""))
        if self.loops:
            fused = sum(loop.reason is None for loop in self.loops)
            lines.append(f"{fused} of {len(self.loops)} loop{'' if len(self.loops) == 1 else 's'} fused")
        return "\n".join([*lines, *map(str, self.loops)])


@dataclass
class Recorder:
    launches: list[Launch] = field(default_factory=list)
    loops: dict[tuple[str, int], Loop] = field(default_factory=dict)
    is_open: bool = True


# A launch also hands these to its derivatives, since a GPU's backward runs on another thread.
recorders: ContextVar[tuple[Recorder, ...]] = ContextVar("recorders", default=())


def record(launch: Launch, inherited: tuple[Recorder, ...] = ()) -> None:
    for recorder in recorders.get() or inherited:
        if recorder.is_open:
            recorder.launches.append(launch)


def record_loop(loop: Loop) -> None:
    """A loop that runs many times is listed by the first time that it is not fused, if there is one."""
    for recorder in recorders.get():
        known = recorder.loops.get((loop.file, loop.line))
        if known is None or known.reason is None:
            recorder.loops[loop.file, loop.line] = loop


def explain(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Explanation[T]:
    """Runs `fn(*args, **kwargs)` and returns a printable account of each scan that it launched.

    The account gives each launch's backend, its order of derivative, what it saved, and the reason for any
    fallback. Derivatives appear if `fn` takes them, and like launches are printed as one line. Each loop
    that `fuse` met is listed once, with its file, line and module: fused, or why not.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    recorder = Recorder()
    token = recorders.set((*recorders.get(), recorder))
    try:
        return Explanation(fn(*args, **kwargs), tuple(recorder.launches), tuple(recorder.loops.values()))
    finally:
        recorder.is_open = False
        recorders.reset(token)
