"""Runs one loop with and without `fuse`."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

import anyorder
from anyorder.bench.census._case import Case, Maker, built

# Relative to the largest element at that order. Some packages compute parts of a float64 model in float32.
TOLERANCE = 1e-6
_WARM_CALLS, _FEWEST_ROUNDS = 3, 3


@dataclass
class Outcome:
    """Times are in milliseconds, unfused and then fused. `errors` has one entry for each order, from 0."""

    source: str
    loop: str
    errors: list[float] = field(default_factory=list)
    checked_launches: int = 0  # Of kernels, while the errors were found.
    fused: list[str] = field(default_factory=list)
    as_written: list[str] = field(default_factory=list)
    times: dict[str, tuple[float, float]] = field(default_factory=dict)
    fault: str | None = None

    def gain(self, job: str) -> float | None:
        return self.times[job][0] / self.times[job][1] if job in self.times else None


def measure(source: str, loop: str, make: Maker, checks: bool, seconds: float) -> Outcome:
    """`seconds` is about how long each job is timed for. With 0, nothing runs at the realistic size."""
    outcome = Outcome(source, loop)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `explain` gives the same reasons.
            if checks:
                outcome.errors, outcome.checked_launches = _errors(make)
                if not all(error <= TOLERANCE for error in outcome.errors):
                    outcome.fault = f"differs from the unfused code by {outcome.errors}, order by order"
            if seconds:
                _time(built(make, small=False), outcome, seconds)
    except Exception as error:
        outcome.fault = f"{type(error).__name__}: {error}"
    return outcome


def _fused(case: Case) -> Case:
    return case._replace(function=anyorder.fuse(case.function))


@contextmanager
def _in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        # Several packages cast to float32 in these two ways.
        with (
            mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
            mock.patch.object(torch, "FloatTensor", torch.DoubleTensor),
        ):
            yield
    finally:
        torch.set_default_dtype(before)


def _errors(make: Maker) -> tuple[list[float], int]:
    with _in_float64():
        expected = built(make, small=True).derivatives()
        try:
            with anyorder.backend("cpu"):  # No loop is then too small to fuse.
                account = anyorder.explain(_fused(built(make, small=True)).derivatives)
        except RuntimeError as error:
            if "is forced" not in str(error):
                raise
            # One of its loops runs as written. At the realistic size, the others fuse by themselves.
            expected = built(make, small=False).derivatives()
            account = anyorder.explain(_fused(built(make, small=False)).derivatives)
    errors = []
    for ours, theirs in zip(account.result, expected, strict=True):
        a, b = (torch.cat([x.flatten().double() for x in each]) for each in (ours, theirs))
        errors.append(float((a - b).abs().max() / b.abs().max().clamp(min=1e-300)))
    return errors, sum(launch.backend == "cpu" for launch in account.launches)


def _time(case: Case, outcome: Outcome, seconds: float) -> None:
    jobs: dict[str, Callable[[Case], object]] = {"inference": Case.infer, "training": Case.train}
    fused = _fused(case)
    for name, job in list(jobs.items())[: 1 + bool(case.orders)]:
        loops = anyorder.explain(job, fused).loops
        for each in (case, *[fused] * (_WARM_CALLS - 1)):
            job(each)
        times: tuple[list[float], list[float]] = [], []
        while len(times[0]) < _FEWEST_ROUNDS or sum(map(sum, times)) < seconds:
            for each, found in zip((case, fused), times, strict=True):
                start = time.perf_counter()
                job(each)
                found.append(time.perf_counter() - start)
        outcome.times[name] = 1e3 * statistics.median(times[0]), 1e3 * statistics.median(times[1])
    for loop in loops:
        told = str(loop).replace(loop.file, Path(loop.file).name)
        (outcome.as_written if loop.reason else outcome.fused).append(told)
