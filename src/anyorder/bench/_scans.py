"""Sections on the cumulative product, and on the DNC that is built on it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.autograd import grad

import anyorder
import anyorder.nn
from anyorder.bench._peers import DNC, TORCH
from anyorder.bench._problems import Problem, shapes
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio
from anyorder.bench._torch_jobs import job_step

# Order of derivative, shape, and scanned axis. The second order has one zero in each row.
_CUMPROD_CASES = [
    (1, (32, 4096), 1),
    (1, (4096, 32), 0),
    (1, (4096, 32), 1),
    (1, (2, 1_000_000), 1),
    (1, (1_000_000, 2), 0),
    (2, (32, 4096), 1),
]
_SLOTS, _SLOT_SIZE, _READ_HEADS = 16, 16, 4


def cumprod(session: Session) -> Iterator[Table]:
    """anyorder.cumprod against torch.cumprod, at first order and at second order with zeros."""
    rows: list[Row] = []
    for order, shape, dim in _CUMPROD_CASES:
        if session.jobs is not None and f"order {order}" not in session.jobs:
            continue
        labels = {"Order": str(order), "Shape": f"{shape[0]:,} × {shape[1]:,}", "Axis": str(dim)}
        build = partial(_cumprod_step, order, shape, dim)
        contenders = {host.name: Contender(host, partial(build, host is OURS)) for host in (OURS, TORCH)}
        # PyTorch's second order takes seconds, so one round tells enough.
        times = session.race(f"cumprod {labels}", contenders, rounds=1 if order == 2 else None)
        rows.append({**labels, **times, "× faster": ratio(times.get(TORCH.name), times.get(OURS.name))})
    caption = "Milliseconds for a derivative of the product's sum. At second order, each row holds one zero."
    yield Table("Cumulative product", caption, rows)


def dnc(session: Session) -> Iterator[Table]:
    """The DNC's training step against the `dnc` package's."""
    rows: list[Row] = []
    for problem in session.problems(shapes("40,16,64,8"), ["train"], ["DNC"]):
        contenders = {
            host.name: Contender(host, partial(_dnc_step, problem, host is OURS)) for host in (OURS, DNC)
        }
        times = session.race(problem, contenders, agree=False)
        speed = {"× faster": ratio(times.get(DNC.name), times.get(OURS.name))}
        first_calls = {f"{name}: first call, s": s for name, s in session.first_call_seconds.items()}
        rows.append({**problem.labels(), **times, **speed, **first_calls})
    caption = (
        f"Milliseconds, with one LSTM layer, {_SLOTS} slots of {_SLOT_SIZE} and {_READ_HEADS} read heads. "
        "Our time includes tracing the step, and our first call compiling it. The results are not compared: "
        "the package's activations differ, and its controller does not see what it has read."
    )
    yield Table("Differentiable neural computer", caption, rows)


def _cumprod_step(order: int, shape: tuple[int, int], dim: int, ours: bool) -> Step:
    torch.manual_seed(0)
    # Factors near 1 keep a long product from underflowing.
    x = (1e-3 * torch.randn(shape)).exp()
    if order == 2:
        x.scatter_(dim, torch.rand(shape).argmax(dim, keepdim=True), 0)
    x.requires_grad_()
    direction = torch.rand(shape)

    def step() -> dict[str, Tensor]:
        product = anyorder.cumprod(x, dim) if ours else torch.cumprod(x, dim)
        (slope,) = grad(product.sum(), x, create_graph=order == 2)
        return {"input": grad(slope, x, direction)[0] if order == 2 else slope}

    return step


def _dnc_step(problem: Problem, ours: bool) -> Step:
    inputs, hidden = problem.shape.inputs, problem.shape.hidden
    torch.manual_seed(0)
    if ours:
        model = anyorder.nn.DNC(
            inputs, hidden, memory_slots=_SLOTS, slot_size=_SLOT_SIZE, read_heads=_READ_HEADS
        )
    else:
        import dnc

        memory = {"nr_cells": _SLOTS, "cell_size": _SLOT_SIZE, "read_heads": _READ_HEADS}
        model = dnc.DNC(inputs, hidden, num_hidden_layers=1, batch_first=False, **memory)
    return job_step(problem.job, model, problem.input())
