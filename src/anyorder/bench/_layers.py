"""Sections that race our layers against every peer."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from anyorder.bench._peers import LAYER_PEERS, SRU, TORCH, layer_contenders
from anyorder.bench._problems import AWKWARD_SHAPES, DESCRIPTIONS, HIGHER_JOBS, STANDARD_SHAPES, Problem
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._share import SHARE
from anyorder.bench._tables import Row, Table, column, geometric_mean, ratio

OVER_FASTEST, OVER_STOCK = "× fastest peer", "× stock"

_AVX2 = {
    "ANYORDER_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def layers(session: Session) -> Iterator[Table]:
    """SRU, RNN, GRU and LSTM against every peer: inference, a training step and a penalty step."""
    yield from against_peers(session, "Layers", session.problems(STANDARD_SHAPES + AWKWARD_SHAPES))


def higher(session: Session) -> Iterator[Table]:
    """A Hessian-vector product, a third derivative and per-sample gradients."""
    yield from against_peers(
        session, "Other derivatives", session.problems(STANDARD_SHAPES[1:2], HIGHER_JOBS)
    )


def avx2(session: Session) -> Iterator[Table]:
    """The layers again, with everyone held to AVX2. ONNX Runtime has no such setting."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        session.skip("avx2: this processor has no AVX-512 to switch off")
        return
    title = "Held to AVX2 (ONNX Runtime cannot be)"
    yield from against_peers(session, title, session.problems(STANDARD_SHAPES[1:3]), **_AVX2)


def against_peers(
    session: Session, title: str, problems: Sequence[Problem], **environment: str
) -> Iterator[Table]:
    """A table for each job, then their summary."""
    summary: list[Row] = []
    for job, group in groupby(problems, key=lambda problem: problem.job):
        rows = {problem: _row(session, problem, environment) for problem in group}
        caption = f"{DESCRIPTIONS[job]}. Milliseconds, then how many times faster anyorder is."
        yield Table(f"{title}: {job}", caption, list(rows.values()))
        summary += _summarise(job, rows)
    yield Table(f"{title}: summary", "How many times faster anyorder is, as geometric means.", summary)


def _row(session: Session, problem: Problem, environment: dict[str, str]) -> Row:
    contenders = {
        label: Contender(contender.host.with_environment(**environment), contender.build)
        for label, contender in layer_contenders(problem).items()
    }
    times = session.race(problem, contenders, with_share=True)
    ours = times.get(OURS.name)
    fastest = min((ms for label, ms in times.items() if label != OURS.name), default=None)
    return {
        "Cell": problem.cell,
        "T, B, H": str(problem.shape),
        **{host.name: times.get(host.name) for host in (OURS, *LAYER_PEERS)},
        SHARE: session.our_share,
        OVER_FASTEST: ratio(fastest, ours),
        OVER_STOCK: ratio(times.get(SRU.name, times.get(TORCH.name)), ours),
    }


def _summarise(job: str, rows: dict[Problem, Row]) -> Iterator[Row]:
    groups = {"all": list(rows.values())}
    for problem, row in rows.items():
        if problem.shape in STANDARD_SHAPES:
            groups.setdefault("standard shapes", []).append(row)
            groups.setdefault(f"{problem.cell}, standard shapes", []).append(row)
    for name, group in groups.items():
        if name == "all" or 1 < len(group) < len(rows):
            yield {
                "Job": job,
                "Cases": name,
                OVER_FASTEST: geometric_mean(group, OVER_FASTEST),
                "× fastest peer, worst case": min(column(group, OVER_FASTEST), default=None),
                OVER_STOCK: geometric_mean(group, OVER_STOCK),
            }
