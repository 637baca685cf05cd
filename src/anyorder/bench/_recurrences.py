"""The section on the example recurrences."""

from collections.abc import Iterator
from functools import partial

from anyorder.bench._examples import EXAMPLES, Example, as_plain_loop
from anyorder.bench._peers import JAX, TORCH
from anyorder.bench._problems import DESCRIPTIONS
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, geometric_mean, ratio
from anyorder.bench._torch_jobs import job_step

OVER_LOOP, OVER_JAX = "× the loop", "× jax"

_JOBS = ("infer", "train", "hvp")
_RATIOS = {OVER_LOOP: [TORCH.name], OVER_JAX: [JAX.name], "× the faster": [TORCH.name, JAX.name]}


def recurrences(session: Session) -> Iterator[Table]:
    """Twelve models written with anyorder.scan, against their plain loops and jitted JAX scans."""
    names = [name for name in EXAMPLES if session.cells is None or name in session.cells]
    for job in [job for job in _JOBS if names and (session.jobs is None or job in session.jobs)]:
        rows = [_race(session, name, job) for name in names]
        means = {column: geometric_mean(rows, column) for column in _RATIOS}
        caption = f"{DESCRIPTIONS[job]}, in milliseconds. The column for torch is the step in a Python loop."
        yield Table(f"Recurrences: {job}", caption, [*rows, {"Model": "geometric mean", **means}])


def _race(session: Session, name: str, job: str) -> Row:
    example = EXAMPLES[name]
    builders = {OURS: _our_step, TORCH: _loop_step, JAX: _jax_step}
    contenders = {
        host.name: Contender(host, partial(build, example, job)) for host, build in builders.items()
    }
    times = session.race(f"{name} {job}", contenders)
    ratios = {
        column: ratio(min(times[peer] for peer in peers), times.get(OURS.name))
        for column, peers in _RATIOS.items()
        if times.keys() >= set(peers)
    }
    return {"Model": name, "Input and sizes": str(example), **times, **ratios}


def _our_step(example: Example, job: str) -> Step:
    model, x = example.build()
    return job_step(job, model, x, model)


def _loop_step(example: Example, job: str) -> Step:
    model, x = example.build()
    return job_step(job, model, x, partial(as_plain_loop, model))


def _jax_step(example: Example, job: str) -> Step:
    from anyorder.bench._jax_recurrences import example_step

    return example_step(example, job)
