"""The section on the cases where fusing has least to gain, each against plain PyTorch."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import anyorder
import anyorder.nn
from anyorder.bench import _awkward_steps as awkward
from anyorder.bench._examples import plain_scan
from anyorder.bench._memory import peak_of
from anyorder.bench._peers import TORCH
from anyorder.bench._problems import Problem, Shape
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio
from anyorder.bench._torch_jobs import TORCH_JOBS, job_step

_TOKENS = 50


class Case(NamedTuple):
    """`build(ours, problem)`. The problem's cell is the case's name, by which `--cells` selects it."""

    description: str
    build: Callable[[bool, Problem], Step]
    shape: Shape
    jobs: tuple[str, ...] = ("infer", "train")
    weighs: bool = False  # Whether a training step's memory is measured too.


def losses(session: Session) -> Iterator[Table]:
    """Cases where fusing has least to gain, against the plain loop or the stock layer."""
    rows: list[Row] = []
    for name, case in CASES.items():
        for problem in session.problems([case.shape], case.jobs, [name]):
            builds = {host: partial(case.build, host is OURS) for host in (OURS, TORCH)}
            times = session.race(
                problem, {host.name: Contender(host, partial(builds[host], problem)) for host in builds}
            )
            weighed = builds if case.weighs and problem.job == "train" else {}
            peaks = {f"{host.name}, MB": peak_of(session, builds[host], problem, host) for host in weighed}
            labels = {"Case": name, "What": case.description, "Job": problem.job}
            speed = ratio(times.get(TORCH.name), times.get(OURS.name))
            rows.append({**labels, "T, B, H": str(problem.shape), **times, **peaks, "× speed": speed})
    caption = "Milliseconds, and megabytes that a step adds. torch is the plain loop, or `torch.nn`'s layer."
    yield Table("Where fusing has least to gain", caption, rows)


def _scanned(make: Callable[[Shape], awkward.Model], ours: bool, problem: Problem) -> Step:
    torch.manual_seed(0)
    step, start, x, weights = make(problem.shape)
    scan: Callable[..., Any] = anyorder.scan if ours else plain_scan
    return partial(TORCH_JOBS[problem.job], lambda x: scan(step, start, x)[1], weights, x.requires_grad_())


def _unfused(ours: bool, problem: Problem) -> Step:
    step = _scanned(awkward.counting, ours, problem)

    def quietly() -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", anyorder.FallbackWarning)
            return step()

    return quietly


def _lstm(ours: bool, shape: Shape, name: str = "LSTM") -> nn.Module:
    torch.manual_seed(0)
    module: nn.Module = getattr(anyorder.nn if ours else nn, name)(shape.inputs, shape.hidden)
    return module


def _one_long_row(shape: Shape) -> list[int]:
    lengths = [max(1, shape.steps // 100)] * shape.batch
    lengths[shape.batch // 2] = shape.steps
    return lengths


def _packed(ours: bool, problem: Problem) -> Step:
    layer, width = _lstm(ours, problem.shape), problem.shape.inputs
    rows = pack_sequence([torch.randn(n, width) for n in _one_long_row(problem.shape)], enforce_sorted=False)
    return job_step(problem.job, layer, rows.data, lambda x: layer(rows._replace(data=x))[0].data)


def _padded(ours: bool, problem: Problem) -> Step:
    layer, lengths = _lstm(ours, problem.shape), torch.tensor(_one_long_row(problem.shape))

    def forward(x: Tensor) -> Any:
        if ours:
            return layer(x, lengths=lengths)[0]
        return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    return job_step(problem.job, layer, problem.input(), forward)


def _generating(name: str, ours: bool, problem: Problem) -> Step:
    module, x = _lstm(ours, problem.shape, name), problem.input()
    tokens = x.unbind() if name == "LSTMCell" else x.split(1)

    def forward(_: Tensor) -> Any:
        state: Any = None
        for token in tokens:
            state = module(token, state) if name == "LSTMCell" else module(token, state)[1]
        return state[0]

    return partial(TORCH_JOBS[problem.job], forward, {}, x)


def _step_case(
    description: str, make: Callable[[Shape], awkward.Model], shape: str, weighs: bool = False
) -> Case:
    return Case(description, partial(_scanned, make), Shape.parse(shape), weighs=weighs)


def _token_case(name: str, width: int) -> Case:
    shape = Shape(_TOKENS, 1, width, width)
    return Case(f"a call of {name} for each token", partial(_generating, name), shape, ("infer",))


_SKEWED = Shape.parse("2000,256,64")

CASES = {
    "topk": _step_case("the 8 largest of H", awkward.top_k, "20,8,3000"),
    "scatter": _step_case("scatter_add of H into H", awkward.scattering, "20,8,3000"),
    "sort": _step_case("sort of H", awkward.sorting, "20,8,1000"),
    "dict": _step_case("a step that reaches 50,000 words", awkward.with_vocabulary, "20,4,16"),
    "packed": Case("LSTM, one row of T and the rest of T/100", _packed, _SKEWED, weighs=True),
    "lengths": Case("the same, padded in and out", _padded, _SKEWED, ("infer",)),
    "row-products": _step_case("H × H by H × H in each row", awkward.row_products, "10,4,160"),
    "heads": _step_case("delta rule, 12 heads of H × H", awkward.heads, "128,1,128", weighs=True),
    "cell": _token_case("LSTMCell", 64),
    "wide-cell": _token_case("LSTMCell", 1024),
    "token": _token_case("LSTM", 64),
    "wide-token": _token_case("LSTM", 1024),
    "scalars": _step_case("H scalar carries", awkward.scalar_carries, "100,32,60"),
    "one-carry": _step_case("the same as one carry", awkward.one_carry, "100,32,60"),
    "fallback": Case("a step that cannot be fused", _unfused, Shape.parse("200,8,32")),
}
