"""The section on recurrences whose state is a matrix, at one row."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import anyorder
from anyorder.bench._memory import peak_of
from anyorder.bench._problems import Problem, shapes
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio
from anyorder.bench._torch_jobs import TORCH_JOBS, job_step
from anyorder.bench.recurrences.mamba import SelectiveScan

TRANSFORMERS = Host("transformers", requires=("transformers",))

_HEADS = 12
_JOBS = ("infer", "train")


def matrix_states(session: Session) -> Iterator[Table]:
    """The delta rule against its chunked form in transformers, and Mamba on one thread and on two."""
    rows: list[Row] = []
    builds = {host: partial(_delta_step, host is OURS) for host in (OURS, TRANSFORMERS)}
    for problem in session.problems(shapes("1024,1,128"), _JOBS, ["delta-rule"]):
        times = session.race(
            problem, {host.name: Contender(host, partial(builds[host], problem)) for host in builds}
        )
        peaks = {f"{host.name}, MB": peak_of(session, builds[host], problem, host) for host in builds}
        speed = ratio(times.get(TRANSFORMERS.name), times.get(OURS.name))
        rows.append({**problem.labels(), **times, **peaks, "× faster": speed})
    caption = (
        f"Milliseconds, and megabytes that a step adds, for {_HEADS} heads of H × H. "
        "Ours is a scan of the step, and transformers is `torch_chunk_gated_delta_rule`."
    )
    yield Table("The delta rule", caption, rows)

    rows = []
    hosts = {
        label: OURS.with_environment(OMP_NUM_THREADS=count, MKL_NUM_THREADS=count)
        for label, count in (("1 thread", "1"), ("2 threads", "2"))
    }
    for problem in session.problems(shapes("256,1,256", "1024,1,1536"), _JOBS, ["mamba"]):
        times = session.race(
            problem, {name: Contender(hosts[name], partial(_mamba_step, problem)) for name in hosts}
        )
        speed = ratio(times.get("1 thread"), times.get("2 threads"))
        rows.append({**problem.labels(), **times, "× faster": speed})
    yield Table("Mamba's threads", "Milliseconds, for H channels of 16 states.", rows)


def _delta_step(ours: bool, problem: Problem) -> Step:
    torch.manual_seed(0)
    steps, batch, width, _ = problem.shape
    q, k, v = [F.normalize(torch.randn(batch, steps, _HEADS, width), dim=-1) for _ in range(3)]
    g, beta = -torch.rand(batch, steps, _HEADS) / 10, torch.rand(batch, steps, _HEADS)
    others = {name: x.requires_grad_() for name, x in {"k": k, "v": v, "g": g, "beta": beta}.items()}
    rule = _by_scan if ours else _by_chunks
    return partial(TORCH_JOBS[problem.job], lambda q: rule(q, k, v, g, beta), others, q.requires_grad_())


def _by_scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    def step(S: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = inputs
        S = g.exp()[..., None, None] * S
        error = beta[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, S))
        S = S + k[..., :, None] * error[..., None, :]
        return S, torch.einsum("bhk,bhkv->bhv", q * q.shape[-1] ** -0.5, S)

    empty = q.new_zeros(len(q), *k.shape[2:], v.shape[-1])
    output: Tensor = anyorder.scan(step, empty, tuple([x.transpose(0, 1) for x in (q, k, v, g, beta)]))[1]
    return output.transpose(0, 1)


def _by_chunks(*inputs: Tensor) -> Tensor:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    output: Tensor = torch_chunk_gated_delta_rule(*inputs)[0]
    return output


def _mamba_step(problem: Problem) -> Step:
    torch.manual_seed(0)
    channels = problem.shape.inputs
    model = SelectiveScan(channels, states=16, rank=-(-channels // 32))
    return job_step(problem.job, model, problem.input(), model)
