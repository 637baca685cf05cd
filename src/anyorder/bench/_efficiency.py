"""Sections on how well our layers use the machine."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from anyorder.bench._peers import layer_contenders
from anyorder.bench._problems import CELLS, STANDARD_SHAPES, Problem, shapes
from anyorder.bench._processes import Step, prepare
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, difference, ratio
from anyorder.bench._torch_jobs import loss_step, our_step

# The matrix arithmetic that a job needs, in forward passes.
_PASSES = {"infer": 1, "train": 3, "penalty": 6}


def fma(session: Session) -> Iterator[Table]:
    """The machine's limit of multiply-adds, and our share of it."""
    from anyorder.bench._fma import fma_step, fma_step_flops  # Only this section imports llvmlite.

    rows: list[Row] = []
    for problem in session.problems(STANDARD_SHAPES[3:]):
        contenders = {
            "anyorder": Contender(OURS, partial(our_step, problem)),
            "loss": Contender(OURS, partial(loss_step, problem, torch.nn.Identity())),
            "limit": Contender(OURS, fma_step),
        }
        times = session.race(problem, contenders, agree=False)
        limit = ratio(fma_step_flops() / 1e6, times.get("limit"))
        speed = ratio(_flops(problem) / 1e6, difference(times.get("anyorder"), times.get("loss")))
        rows.append(
            {
                **problem.labels(),
                "step, ms": times.get("anyorder"),
                "loss alone, ms": times.get("loss"),
                "GFLOP/s": speed,
                "limit, GFLOP/s": limit,
                "share, %": ratio(speed and 100 * speed, limit),
            }
        )
    caption = (
        "The limit is a loop of multiply-adds in registers, on every thread. Our rate counts matrix "
        "products only (a training step as 3 forward passes, a penalty step as 6), over the step's time "
        "less the loss's own."
    )
    yield Table("Share of the FMA limit", caption, rows)


def threads(session: Session) -> Iterator[Table]:
    """One thread against two, at the wide shapes."""
    hosts = {
        label: OURS.with_environment(OMP_NUM_THREADS=count, MKL_NUM_THREADS=count)
        for label, count in (("1 thread", "1"), ("2 threads", "2"))
    }
    rows: list[Row] = []
    for problem in session.problems(STANDARD_SHAPES[2:]):
        times = session.race(
            problem, {name: Contender(hosts[name], partial(our_step, problem)) for name in hosts}
        )
        rows.append(
            {**problem.labels(), **times, "× faster": ratio(times.get("1 thread"), times.get("2 threads"))}
        )
    yield Table("Threads", "Milliseconds.", rows)


def subnormals(session: Session) -> Iterator[Table]:
    """Gradients that decay into subnormal numbers."""
    # The output's gradient: at the last step, and at all earlier ones.
    gradients = {"ordinary": (1.0, 1.0), "decaying": (1.0, 0.0), "subnormal": (1e-40, 1e-40)}
    rows: list[Row] = []
    for problem in session.problems(shapes("500,16,64"), ["train"]):
        contenders = {
            name: Contender(OURS, partial(_backward_step, problem, *g)) for name, g in gradients.items()
        }
        times = session.race(problem, contenders, agree=False)
        slowest = ratio(max(times.values(), default=None), times.get("ordinary"))
        rows.append({**problem.labels(), **times, "× slower, at worst": slowest})
    caption = (
        "Milliseconds for a forward and a backward pass. The output's gradient is 1 at every step "
        "(ordinary), 1 at the last step only (decaying), or 1e-40 at every step (subnormal)."
    )
    yield Table("Subnormal gradients", caption, rows)


def first_call(session: Session) -> Iterator[Table]:
    """The first penalty step in a new process, with all its compiling."""
    rows: list[Row] = []
    for problem in session.problems(STANDARD_SHAPES[1:2], ["penalty"], (*CELLS, "LayerNormLSTM")):
        times = {
            label: session.in_new_process(problem, host, _first_call_seconds, build)
            for label, (host, build, _) in layer_contenders(problem).items()
        }
        host, build, _ = layer_contenders(problem)[OURS.name]
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                again = session.in_new_process(problem, host, _first_call_seconds, build, folder)
        stored = {"with kernels on disk": again, "× faster with them": ratio(times[OURS.name], again)}
        rows.append({**problem.labels(), **times, **stored})
    caption = "Seconds, in a new process, after the imports. LayerNormLSTM is traced, as a user's cell is."
    yield Table("First call", caption, rows)


def _flops(problem: Problem) -> int:
    steps, batch, hidden, inputs = problem.shape
    if problem.cell == "SRU":
        weights = inputs * hidden * (3 if inputs == hidden else 4)
    else:
        weights = (inputs + hidden) * hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[problem.cell]
    return 2 * steps * batch * weights * _PASSES[problem.job]


def _backward_step(problem: Problem, last: float, earlier: float) -> Step:
    layer, x = problem.layer(), problem.input().requires_grad_()
    gradient = torch.full(problem.shape[:3], earlier)
    gradient[-1] = last

    def step() -> dict[str, Tensor]:
        return {"input": torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], gradient)[0]}

    return step


def _first_call_seconds(build: Callable[[], Step], kernel_folder: str | None = None) -> float:
    if kernel_folder:
        os.environ.update(ANYORDER_CACHE="1", ANYORDER_CACHE_DIR=kernel_folder)
    return prepare("first call", build)[0]
