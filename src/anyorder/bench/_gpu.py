"""The sections on accelerators. Only the first runs without one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

import anyorder
from anyorder.bench._examples import EXAMPLES, Example, as_plain_loop
from anyorder.bench._peers import SRU, TORCH
from anyorder.bench._problems import DESCRIPTIONS, STANDARD_SHAPES, Problem, shapes
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, geometric_mean, ratio
from anyorder.bench._torch_jobs import job_step, stock_layer

CUDNN, NO_CUDNN = Host("cudnn"), Host("cudnn-off")
KERNELS = "anyorder, Triton forced"

# A width whose weights stay on chip, the narrowest whose weights do not, and a wide one.
_SHAPES = shapes("100,16,64", "256,32,128", "35,64,512")
# cuDNN's TF32 and autocast's float16 both keep ten bits, and errors grow over hundreds of steps.
_TEN_BIT_TOLERANCE = 5e-2


def native(session: Session) -> Iterator[Table]:
    """The route that RNN, GRU and LSTM take on an accelerator, forced on the CPU, against torch.nn."""
    rows: list[Row] = []
    for problem in session.problems(STANDARD_SHAPES, ["train"], ("RNN", "GRU", "LSTM")):
        # In one process, since both run the same op and differ by less than two processes do.
        contenders = {
            host.name: Contender(OURS, partial(_native_step, problem, host is OURS)) for host in (OURS, TORCH)
        }
        times = session.race(problem, contenders)
        speed = ratio(times.get(TORCH.name), times.get(OURS.name))
        rows.append({**problem.labels(), **times, "× stock": speed})
    mean: list[Row] = [{"Job": "geometric mean", "× stock": geometric_mean(rows, "× stock")}] if rows else []
    caption = f'{DESCRIPTIONS["train"]}, in milliseconds, under backend("native"). The aim is 0.9 × stock.'
    yield Table("The native route on the CPU", caption, rows + mean)


def gpu(session: Session) -> Iterator[Table]:
    """Training and penalty steps on CUDA, with and without autocast, beside cuDNN and the sru package."""
    return _on_cuda(layers_on, session)


def gpu_recurrences(session: Session) -> Iterator[Table]:
    """The twelve example recurrences on CUDA, beside their plain loops."""
    return _on_cuda(recurrences_on, session)


def _on_cuda(section: Callable[[str, Session], Iterator[Table]], session: Session) -> Iterator[Table]:
    if not torch.cuda.is_available():
        session.skip("gpu: PyTorch finds no CUDA device")
        return
    for table in section("cuda", session):
        yield Table(f"{table.title}, on {torch.cuda.get_device_name()}", table.caption, table.rows)


def layers_on(device: str, session: Session) -> Iterator[Table]:
    problems = session.problems(_SHAPES, ("train", "penalty"), ("LSTM", "GRU", "SRU"))
    for job, group in groupby(problems, key=lambda problem: problem.job):
        rows = [_layer_row(device, session, problem, half) for problem in group for half in (False, True)]
        caption = (
            f"{DESCRIPTIONS[job]}. Milliseconds, then how many times faster anyorder is. Everyone has "
            "PyTorch's defaults, so cuDNN uses TF32. cuDNN and the sru package have no second derivative."
        )
        yield Table(f"Layers: {job}", caption, rows)


def _layer_row(device: str, session: Session, problem: Problem, autocast: bool) -> Row:
    is_sru, trains = problem.cell == "SRU", problem.job == "train"
    peers = [SRU] * trains if is_sru else [CUDNN if trains else NO_CUDNN]
    step = partial(_layer_step, problem, device, autocast)
    contenders = {host.name: Contender(host, partial(step, host)) for host in (OURS, *peers)}
    if not is_sru:  # This shows where our kernels would beat the native route.
        contenders[KERNELS] = Contender(OURS, partial(step, OURS, "triton"))
    precision = "autocast" if autocast else "float32"
    times = session.race(f"{problem}, {precision}", contenders, tolerance=_TEN_BIT_TOLERANCE)
    ratios = {f"× {peer.name}": ratio(times.get(peer.name), times.get(OURS.name)) for peer in peers}
    return {**problem.labels(), "Precision": precision, **times, **ratios}


def recurrences_on(device: str, session: Session) -> Iterator[Table]:
    names = [name for name in EXAMPLES if session.cells is None or name in session.cells]
    for job in [job for job in ("train", "hvp") if session.jobs is None or job in session.jobs]:
        rows: list[Row] = []
        for name in names:
            step = partial(_example_step, EXAMPLES[name], job, device)
            contenders = {host.name: Contender(host, partial(step, host is OURS)) for host in (OURS, TORCH)}
            times = session.race(f"{name} {job}", contenders)
            speed = ratio(times.get(TORCH.name), times.get(OURS.name))
            rows.append({"Model": name, "Input and sizes": str(EXAMPLES[name]), **times, "× the loop": speed})
        caption = f"{DESCRIPTIONS[job]}, in milliseconds. The column for torch is the step in a Python loop."
        yield Table(f"Recurrences: {job}", caption, rows)


def _native_step(problem: Problem, is_ours: bool) -> Step:
    step = job_step(problem.job, problem.layer() if is_ours else stock_layer(problem), problem.input())

    def forced_step() -> Mapping[str, Tensor]:
        with anyorder.backend("native"):
            return step()

    return forced_step if is_ours else step


def _layer_step(problem: Problem, device: str, autocast: bool, host: Host, forced: str | None = None) -> Step:
    layer = (problem.layer() if host == OURS else stock_layer(problem)).to(device)
    torch.backends.cudnn.enabled = host != NO_CUDNN  # Each host is a process.

    def forward(x: Tensor) -> Tensor:
        with anyorder.backend(forced) if forced else nullcontext(), torch.autocast(device, enabled=autocast):
            output: Tensor = layer(x)[0]
        return output.float()

    return _finished(job_step(problem.job, layer, problem.input().to(device), forward), device)


def _example_step(example: Example, job: str, device: str, is_ours: bool) -> Step:
    model, x = example.build()
    forward = model.to(device) if is_ours else partial(as_plain_loop, model.to(device))
    return _finished(job_step(job, model, x.to(device), forward), device)


def _finished(step: Step, device: str) -> Step:
    def finished_step() -> Mapping[str, Tensor]:
        results = step()
        torch.get_device_module(device).synchronize()
        return results

    return finished_step
