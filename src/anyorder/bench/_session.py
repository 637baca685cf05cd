"""One run of the benchmark: what was selected, and races between contenders."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from anyorder.bench._problems import CELLS, JOBS, Problem, Shape
from anyorder.bench._processes import (
    Arrays,
    Host,
    Result,
    Step,
    Worker,
    forget_steps,
    measure_share,
    prepare,
    take_turn,
)

OURS = Host("anyorder")

# Relative to an array's largest element. Rounding stays far below this, and a wrong equation far above.
_TOLERANCE = 1e-3


class Contender(NamedTuple):
    """`build` runs in the host's process, so it is a module's function or a `partial` of one."""

    host: Host
    build: Callable[[], Step]
    limit_seconds: float | None = None  # For building it and its first call.


@dataclass
class Session:
    """A selection of None leaves the choice to each section."""

    cells: Collection[str] | None = None
    shapes: Sequence[Shape] | None = None
    jobs: Collection[str] | None = None
    peers: Collection[str] | None = None
    rounds: int = 3
    turn_seconds: float = 0.05
    compile_seconds: float = 120  # The limit for `torch.compile`. Zero leaves it out.
    # What a peer could not run, and what went wrong on our side or between the two.
    skipped: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # Of the last race, by contender.
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    our_share: float | None = (
        None  # The percentage of our time that was in generated code, if it was asked for.
    )
    _workers: dict[Host, Worker] = field(default_factory=dict)

    def problems(
        self, shapes: Sequence[Shape], jobs: Sequence[str] = JOBS, cells: Sequence[str] = CELLS
    ) -> list[Problem]:
        """The selected ones among a section's jobs and cells, at the selected shapes or else at its own."""
        jobs = [job for job in jobs if self.jobs is None or job in self.jobs]
        cells = [cell for cell in cells if self.cells is None or cell in self.cells]
        return [Problem(cell, shape, job) for job, cell, shape in product(jobs, cells, self.shapes or shapes)]

    def race(
        self,
        case: object,
        contenders: Mapping[str, Contender],
        *,
        agree: bool = True,
        rounds: int | None = None,
        tolerance: float = _TOLERANCE,
        with_share: bool = False,
    ) -> dict[str, float]:
        """Times contenders in alternating rounds. A time is the best round's median call, in milliseconds.

        With `agree`, nothing is timed unless all give the same results. Those that cannot run are left out.
        """
        print(f"  {case}", file=sys.stderr, flush=True)
        hosts = {label: each.host for label, each in contenders.items() if self._is_selected(each.host)}
        for host in set(hosts.values()) - set(self._workers):
            self._workers[host] = Worker(host)
        self.first_call_seconds, self.our_share, results = {}, None, {}
        for label, host in hosts.items():
            with self._noting_failure(case, host):
                worker, (_, build, limit) = self._workers[host], contenders[label]
                call = worker.call if limit is None else partial(worker.call_within, limit)
                self.first_call_seconds[label], results[label] = call(prepare, label, build)
        times: dict[str, list[float]] = {label: [] for label in results if hosts[label] in self._workers}
        if agree and (mismatches := list(disagreements(results, tolerance))):
            self.faults.append(f"{case} was not timed: {'; '.join(mismatches)}")
            times.clear()
        for _, label in product(range(rounds or self.rounds), times):
            times[label].append(self._workers[hosts[label]].call(take_turn, label, self.turn_seconds))
        if with_share and OURS.name in times:
            self.our_share = self._workers[hosts[OURS.name]].call(
                measure_share, OURS.name, self.turn_seconds / 2
            )
        for host in {hosts[label] for label in results} & set(self._workers):
            self._workers[host].call(forget_steps)
        return {label: 1e3 * min(turns) for label, turns in times.items()}

    def in_new_process(
        self, case: object, host: Host, function: Callable[..., Result], *args: object
    ) -> Result | None:
        """The function's result, or None if the host cannot run it."""
        if self._is_selected(host):
            print(f"  {case}: {host.name}", file=sys.stderr, flush=True)
            with closing(Worker(host)) as worker, self._noting_failure(case, host):
                return worker.call(function, *args)
        return None

    def skip(self, note: str) -> None:
        if note not in self.skipped:
            self.skipped.append(note)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _is_selected(self, host: Host) -> bool:
        return host.name == OURS.name or self.peers is None or host.name in self.peers

    @contextmanager
    def _noting_failure(self, case: object, host: Host) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).partition("\n")[0]
            where = "" if isinstance(error, ImportError) else f" at {case}"
            note = f"{host.name}{where}: {type(error).__name__}: {reason}"
            if host.name == OURS.name:
                self.faults.append(note)
            else:
                self.skip(note)
            if isinstance(error, (BrokenExecutor, TimeoutError)) and host in self._workers:
                self._workers.pop(host).close()


def disagreements(results: Mapping[str, Arrays], tolerance: float = _TOLERANCE) -> Iterator[str]:
    """Compares each contender's results with those of the first."""
    labels = list(results)
    for label in labels[1:]:
        expected, actual = results[labels[0]], results[label]
        if {name: x.shape for name, x in expected.items()} != {name: x.shape for name, x in actual.items()}:
            yield f"{label} and {labels[0]} return different names or shapes"
            continue
        for name, array in expected.items():
            error, scale = np.abs(actual[name] - array).max(), np.abs(array).max()
            if not error <= tolerance * scale < np.inf:
                yield f"{label} and {labels[0]} differ in {name} by {error:.2g}, at a scale of {scale:.2g}"
                break
