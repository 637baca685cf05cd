"""Sections on peak memory. Each figure comes from a new process, in which nothing is left over to reuse."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

import anyorder
from anyorder.bench._peers import TORCH, TORCH_NO_ONEDNN
from anyorder.bench._problems import Problem, shapes
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, difference, ratio
from anyorder.bench._torch_jobs import job_step, loss_step, our_step, stock_step

Build = Callable[[Problem], Step]

_FLOOR = "The floor is the same job around an op that saves nothing."


def memory(session: Session) -> Iterator[Table]:
    """Peak memory of inference and of a penalty step, beside torch.nn's."""
    stock: dict[Host, Build] = {TORCH: stock_step, TORCH_NO_ONEDNN: partial(stock_step, onednn=False)}
    rows: list[Row] = []
    for problem in session.problems(shapes("512,32,256"), ["infer", "penalty"]):
        floor, ours = peak_of(session, _floor_step, problem), peak_of(session, our_step, problem)
        peers = {
            host.name: peak_of(session, stock[host], problem, host) for host in stock if problem.cell != "SRU"
        }
        leanest = min((peak for peak in peers.values() if peak is not None), default=None)
        share = ratio(difference(ours, floor), difference(leanest, floor))
        rows.append(
            {**problem.labels(), "floor": floor, "anyorder": ours, **peers, "× leanest, above floor": share}
        )
    caption = (
        f"Megabytes that one step adds to the process. {_FLOOR} "
        "The sru package is left out, as its penalty step needs several gigabytes."
    )
    yield Table("Peak memory", caption, rows)


def growth(session: Session) -> Iterator[Table]:
    """Time and memory when T or B grows ten times."""
    rows: list[Row] = []
    for problem in session.problems(shapes("400,32,64"), ["penalty"]):
        shape = problem.shape
        sizes = {
            "base": problem,
            "10 T": problem._replace(shape=shape._replace(steps=10 * shape.steps)),
            "10 B": problem._replace(shape=shape._replace(batch=10 * shape.batch)),
        }
        contenders = {name: Contender(OURS, partial(our_step, sized)) for name, sized in sizes.items()}
        times = session.race(problem, contenders, agree=False)
        peaks = {name: peak_of(session, our_step, sized) for name, sized in sizes.items()}
        row = {"ms": times.get("base"), "MB": peaks["base"]}
        for name in ("10 T", "10 B"):
            row[f"× time, {name}"] = ratio(times.get(name), times.get("base"))
            row[f"× memory, {name}"] = ratio(peaks[name], peaks["base"])
        rows.append({**problem.labels(), **row})
    yield Table("Growth", "A step's time and peak memory, and their factors at ten times T or B.", rows)


def recompute(session: Session) -> Iterator[Table]:
    """Recomputing in chunks on a long sequence: the memory saved, and the time paid."""
    builds: dict[str, Build] = {"plain": our_step, "chunked": _chunked_step}
    rows: list[Row] = []
    for problem in session.problems(shapes("20000,8,64"), ["train", "penalty"], ["GRU", "LSTM"]):
        times = session.race(
            problem, {name: Contender(OURS, partial(builds[name], problem)) for name in builds}
        )
        floor, plain, chunked = (
            peak_of(session, build, problem) for build in (_floor_step, *builds.values())
        )
        rows.append(
            {
                **problem.labels(),
                "Chunk": str(_chunk_steps(problem)),
                **{f"{name}, ms": ms for name, ms in times.items()},
                "floor, MB": floor,
                "plain, MB": plain,
                "chunked, MB": chunked,
                "× time": ratio(times.get("chunked"), times.get("plain")),
                "× memory, above floor": ratio(difference(chunked, floor), difference(plain, floor)),
            }
        )
    yield Table("Recomputing in chunks", f"With and without `anyorder.recompute`. {_FLOOR}", rows)


def peak_megabytes(build: Build, problem: Problem) -> float:
    """How far one step raises this process's resident memory. It needs Linux's /proc."""
    # A short run first, so that compiling and loading code are not counted.
    build(problem._replace(shape=problem.shape._replace(steps=4)))()
    step = build(problem)
    Path("/proc/self/clear_refs").write_text("5")  # Sets the high-water mark to the present size.
    before = _high_water_megabytes()
    step()
    return _high_water_megabytes() - before


def _high_water_megabytes() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def peak_of(session: Session, build: Build, problem: Problem, host: Host = OURS) -> float | None:
    if not Path("/proc/self/clear_refs").exists():
        session.skip("peak memory: it is read from Linux's /proc")
        return None
    return session.in_new_process(problem, host, peak_megabytes, build, problem)


def _floor_step(problem: Problem) -> Step:
    return loss_step(problem, lambda x: 2 * x)


def _chunk_steps(problem: Problem) -> int:
    """Of the order of √T, which balances the states kept between chunks against what one chunk saves."""
    return min(4 * math.isqrt(problem.shape.steps), math.ceil(problem.shape.steps / 2))


def _chunked_step(problem: Problem) -> Step:
    layer = problem.layer()

    def forward(x: Tensor) -> Tensor:
        with anyorder.recompute(_chunk_steps(problem)):
            output: Tensor = layer(x)[0]
        return output

    return job_step(problem.job, layer, problem.input(), forward)
