"""The processes that contenders run in, and the code that times a step inside one."""

import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from anyorder import FallbackWarning
from anyorder.bench._share import percent_in_generated_code

# The work that is timed. It returns its results by name, and only when they are ready.
Step = Callable[[], Mapping[str, Any]]
Arrays = dict[str, NDArray[Any]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Host:
    """A kind of process: the library that it runs, the modules that this needs, and its environment."""

    name: str
    requires: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()

    def with_environment(self, **variables: str) -> "Host":
        return replace(self, environment=(*self.environment, *variables.items()))


class Worker:
    """One process. Functions and arguments reach it by pickle; an exception there is raised here."""

    def __init__(self, host: Host) -> None:
        # Forking from a server that has only imported torch saves seconds, but would ignore the environment.
        can_fork = sys.platform == "linux" and not host.environment
        context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        # Not this package, whose kernels keep to one thread in a process that was forked after its import.
        context.set_forkserver_preload(["torch"])
        self._pool = ProcessPoolExecutor(1, context)
        with mock.patch.dict(os.environ, host.environment):
            self._imported = self._pool.submit(_import_all, host.requires)

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        self._imported.result()
        return self._pool.submit(function, *args).result()

    def call_within(self, seconds: float, function: Callable[..., Result], *args: object) -> Result:
        """If the time runs out, the process is ended."""
        process, outcome = self.call(os.getpid), self._pool.submit(function, *args)
        if not wait([outcome], seconds).done:
            os.kill(process, signal.SIGTERM)
            raise TimeoutError(f"its first call took more than {seconds:g} s")
        return outcome.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


# Everything below runs inside a worker.

_steps: dict[str, Step] = {}


def prepare(label: str, build: Callable[[], Step]) -> tuple[float, Arrays]:
    """Builds a step and keeps it. Returns the seconds that its first call took, and that call's results."""
    step = _steps[label] = build()
    start = time.perf_counter()
    results = step()
    seconds = time.perf_counter() - start
    arrays = {name: np.asarray(x.detach().cpu() if torch.is_tensor(x) else x) for name, x in results.items()}
    return seconds, arrays


def take_turn(label: str, seconds: float) -> float:
    """Repeats a prepared step for about this long, and at least once. Returns the median time of a call."""
    step, times = _steps[label], list[float]()
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    _wait_until_idle()
    return statistics.median(times)


def measure_share(label: str, seconds: float) -> float:
    share = percent_in_generated_code(_steps[label], seconds)
    _wait_until_idle()
    return share


def forget_steps() -> None:
    _steps.clear()


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would take a core from the next contender."""
    window = 0.01  # Longer than a scheduler tick, at which other threads' time is booked.
    for _ in range(100):
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < window / 10:
            return


def _import_all(modules: tuple[str, ...]) -> None:
    # Our backend frees a large block once, which quietens glibc's allocator. Every contender gets the same.
    np.empty(30 << 20, np.uint8)
    # `sru` builds itself with the ninja beside this interpreter, and the environment may not be activated.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    os.environ["ANYORDER_CACHE"] = "0"  # A first call is timed with its compiling.
    # It warns of having no CUDA when it is imported, and of running on a CPU at every call.
    warnings.filterwarnings("ignore", module=r"sru\.")
    warnings.simplefilter("error", FallbackWarning)  # A slow path must never pass for the real thing.
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ImportError(f"cannot import {module}: {error}") from error
