"""Sections on `fuse`: other people's models, and what it costs over `scan`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import anyorder
from anyorder.bench._models import MODELS, Sizes
from anyorder.bench._peers import TORCH
from anyorder.bench._problems import Problem, shapes
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio
from anyorder.bench._torch_jobs import TORCH_JOBS, job_step


def models(session: Session) -> Iterator[Table]:
    """Public models with and without anyorder.fuse."""
    rows: list[Row] = []
    # Unfused, Mamba's penalty takes memory that grows as T². At twice the steps and rows it passes 20 GB.
    for problem in session.problems(shapes("128,4,64"), cells=list(MODELS)):
        # In float32, rounding can move a spike, and it outweighs one gradient of LTC, where two sums cancel.
        is_steady = problem.cell not in ("snntorch", "LTC")
        if problem.cell == "LTC" and not session.race(problem, _contenders(problem, torch.float64), rounds=1):
            continue
        times = session.race(problem, _contenders(problem, torch.float32), agree=is_steady)
        rows.append(
            {**problem.labels(), **times, "× faster": ratio(times.get(TORCH.name), times.get(OURS.name))}
        )
    caption = (
        "Milliseconds for the whole model, with random weights: two layers from `transformers`, its gated "
        "delta rule between projections, a layer from `ncps`, or two layers of `snntorch` neurons."
    )
    yield Table("Models as written", caption, rows)


def fuse_cost(session: Session) -> Iterator[Table]:
    """A loop under anyorder.fuse against the same anyorder.scan."""
    rows: list[Row] = []
    for problem in session.problems(shapes("20,4,16", "1000,16,64"), ["infer", "train"], ["RNN", "GRU"]):
        contenders = {name: Contender(OURS, partial(_cell_step, problem, name)) for name in ("fuse", "scan")}
        times = session.race(problem, contenders)
        cost = ratio(times.get("fuse"), times["scan"] + 1 if "scan" in times else None)
        rows.append({**problem.labels(), **times, "fuse ÷ (scan + 1 ms)": cost})
    yield Table("The cost of fuse", "Milliseconds for a loop over one of `torch.nn`'s cells.", rows)


def _contenders(problem: Problem, dtype: torch.dtype) -> dict[str, Contender]:
    return {
        host.name: Contender(host, partial(_model_step, problem, host is OURS, dtype))
        for host in (OURS, TORCH)
    }


def _model_step(problem: Problem, ours: bool, dtype: torch.dtype) -> Step:
    torch.manual_seed(0)
    steps, batch, width, _ = problem.shape
    model, x = MODELS[problem.cell](Sizes(batch, steps, width))
    model, x = model.to(dtype), x.to(dtype)
    # Given vectors, a language model leaves its table of embeddings unused.
    weights = {name: weight for name, weight in model.named_parameters() if "embed" not in name}
    weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    forward = anyorder.fuse(model) if ours else model
    # The jobs take time to come first.
    x = x.transpose(0, 1).requires_grad_()
    return partial(TORCH_JOBS[problem.job], lambda x: forward(x.transpose(0, 1)), weights, x)


def _cell_step(problem: Problem, way: str) -> Step:
    torch.manual_seed(0)
    cell = getattr(torch.nn, f"{problem.cell}Cell")(problem.shape.inputs, problem.shape.hidden)
    start = torch.zeros(problem.shape.batch, problem.shape.hidden)

    @anyorder.fuse
    def looped(x: Tensor) -> Tensor:
        h, ys = start, []
        for t in range(len(x)):
            h = cell(x[t], h)
            ys.append(h)
        return torch.stack(ys)

    def scanned(x: Tensor) -> Any:
        return anyorder.scan(lambda h, x_t: (cell(x_t, h),) * 2, start, x)[1]

    return job_step(problem.job, cell, problem.input(), looped if way == "fuse" else scanned)
