"""An account of which loops a function fused, and which kernels it called."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from anyorder._bridge.settings import setting_for_backward_too

T = TypeVar("T")

_RAN_ON = {
    "cpu": "Compiled for the CPU",
    "triton": "Compiled by Triton",
    "native": "Run by PyTorch's own op",
    "eager": "Not compiled, but run on the eager backend",
}

_NOTHING = (
    "No loop was found, and no kernel was called. Only code under anyorder.fuse is searched for loops, and "
    "torch.nn's recurrent layers need anyorder.convert."
)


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
        shapes = Counter("×".join(map(str, shape)) for shape in self.saved)
        saved = ", ".join(shape if count == 1 else f"{count} of {shape}" for shape, count in shapes.items())
        parts = [f"backend {self.backend}", f"order {self.order}", self.description]
        parts += [f"saved {saved or 'nothing'}"] * (self.backend not in ("native", "loop"))
        return "; ".join(filter(None, [*parts, self.reason and f"fell back because {self.reason}"]))


@dataclass(frozen=True)
class Loop:
    """One `for` or `while` in code that `fuse` was given.

    Attributes:
        file: the file that it is written in.
        line: the line on which it starts.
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
        outcome = "fused" if self.reason is None else f"as written, because {self.reason}"
        return f"{_place_of(self)}: {outcome}"


def _place_of(loop: Loop) -> str:
    is_named = loop.module is None or loop.function.split(".")[-2:-1] == [loop.module]
    return f"{loop.file}:{loop.line} in {loop.function}" + ("" if is_named else f", run by {loop.module}")


@dataclass(frozen=True, repr=False)
class Explanation(Generic[T]):
    """What `explain` returns: the function's `result`, its `launches` in order, and its `loops`."""

    result: T
    launches: tuple[Launch, ...]
    loops: tuple[Loop, ...] = ()

    def __repr__(self) -> str:
        calls = [launch for launch in self.launches if launch.backend != "loop"]
        lines = [*_loop_lines(self.loops, self.launches), *_backend_lines(calls)]
        details = [
            f"{number}. {call}" + (f" ({times:,} times)" if times > 1 else "")
            for number, (call, times) in enumerate(Counter(map(str, calls)).items(), 1)
        ]
        lines += _section(f"{len(calls):,} kernel call{'s' * (len(calls) != 1)}:", details)
        return "\n".join(lines) or _NOTHING


def _section(heading: str, lines: Sequence[str]) -> list[str]:
    return [heading, *[f"  {line}" for line in lines]] if lines else []


def _loop_lines(loops: Sequence[Loop], launches: Sequence[Launch]) -> list[str]:
    """Loops that drew a warning are set apart from those that ask nothing of the user."""
    warned = dict.fromkeys(launch.reason or "" for launch in launches if launch.backend == "loop")
    unclaimed = dict(warned)
    fused, refused, passed_over = [], [], []
    for loop in loops:
        if loop.reason is None:
            fused.append(_place_of(loop))
            continue
        # A warning tells more than the loop's own reason, which may lack the remedy.
        told = [text for text in warned if loop.reason.removeprefix("it ") in text]
        here = [text for text in told if re.search(rf"{re.escape(loop.file)}:{loop.line}\b", text)]
        if told:
            unclaimed.pop(text := (here or told)[0], None)
            refused += [_place_of(loop), *_advice(text)]
        else:
            passed_over.append(f"{_place_of(loop)}: {loop.reason}")
    for text in unclaimed:
        refused += ["A loop ran as plain Python", *_advice(text)]
    return [
        *[f"{len(fused)} of {len(loops)} loop{'s' * (len(loops) != 1)} fused."] * bool(loops),
        *_section("Fused:", fused),
        *_section("Not fused:", refused),
        *_section("Left as written, with no warning:", passed_over),
    ]


def _advice(warning: str) -> list[str]:
    """A line for each obstacle that the warning names, and one for its remedy."""
    lines = []
    for obstacle in re.split(r"; and (?=it )", warning):
        match = re.fullmatch(r"(.*?) \(to fuse it, (.*)\)(?: at (.*?))?(?:, in the loop at .*)?", obstacle)
        reason, remedy, place = match.groups() if match else (obstacle, None, None)
        lines.append(f"  Why: {reason}" + (f" ({place})" if place else ""))
        lines += [f"  To fuse it: {remedy}"] if remedy else []
    return lines


def _backend_lines(calls: Sequence[Launch]) -> list[str]:
    lines = []
    for backend, heading in _RAN_ON.items():
        own = [call for call in calls if call.backend == backend]
        if orders := sorted({call.order for call in own}):
            lines.append(f"{heading}: {_in_words(orders)}.")
            lines += [f"  Why: {why}" for why in dict.fromkeys(call.reason for call in own) if why]
    return lines


def _in_words(orders: Sequence[int]) -> str:
    higher = ", ".join(str(order) for order in orders if order)
    return " and ".join(
        ["the forward pass"] * (0 in orders) + [f"derivatives of order {higher}"] * bool(higher)
    )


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
    """Runs `fn(*args, **kwargs)`, and returns a printable account of what was fused.

    Printed, it says which loops were fused, which were not and how to fuse them, and what was compiled. Then
    it lists the kernel calls. Derivatives appear if `fn` takes them.

    Returns:
        An object with the function's `result`, its `loops` and its `launches`. Each loop that `fuse` met has
        a `file`, `line`, `function`, `module` and `reason`, which is None if it was fused. Each launch, or
        kernel call, has a `backend`, an `order` of derivative, the shapes that it `saved`, a `description`
        and the `reason` for any fallback.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    recorder = Recorder()
    try:
        with setting_for_backward_too(recorders, (*recorders.get(), recorder)):
            result = fn(*args, **kwargs)
    finally:
        recorder.is_open = False
    return Explanation(result, tuple(recorder.launches), tuple(recorder.loops.values()))
