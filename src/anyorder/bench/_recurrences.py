"""The section on the example recurrences."""

from collections.abc import Iterator
from functools import partial

import torch

from anyorder.bench._examples import EXAMPLES, Example, as_plain_loop
from anyorder.bench._peers import COMPILE, JAX, TORCH
from anyorder.bench._problems import DESCRIPTIONS
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._share import SHARE
from anyorder.bench._tables import Row, Table, column, geometric_mean, ratio
from anyorder.bench._torch_jobs import job_step

OVER_LOOP, OVER_JAX, OVER_FASTER, OVER_COMPILE = "× the loop", "× jax", "× the faster", "× torch.compile"

_JOBS = ("infer", "train", "hvp")
_COMPILED_JOBS = ("infer", "train")  # Compiled code has no second derivative.
_RATIOS = {
    OVER_LOOP: [TORCH.name],
    OVER_JAX: [JAX.name],
    OVER_FASTER: [TORCH.name, JAX.name],
    OVER_COMPILE: [COMPILE.name],
}


def recurrences(session: Session) -> Iterator[Table]:
    """Twelve models written with anyorder.scan, against their plain loops, torch.compile and JAX."""
    names = [name for name in EXAMPLES if session.cells is None or name in session.cells]
    compiled = set(names) if session.compile_seconds else set()
    summary: list[Row] = []
    for job in [job for job in _JOBS if names and (session.jobs is None or job in session.jobs)]:
        rows = [_race(session, name, job, name in compiled and job in _COMPILED_JOBS) for name in names]
        # What did not compile in time for one job would take longer for the next.
        compiled &= {str(row["Model"]) for row in rows if COMPILE.name in row}
        means = {name: geometric_mean(rows, name) for name in (SHARE, *_RATIOS)}
        caption = (
            f"{DESCRIPTIONS[job]}, in milliseconds. The column for torch is the step in a Python loop, and "
            f"{OVER_FASTER!r} compares with that or JAX."
        )
        yield Table(f"Recurrences: {job}", caption, [*rows, {"Model": "geometric mean", **means}])
        worst = min(column(rows, OVER_FASTER), default=None)
        summary.append({"Job": job, **means, f"{OVER_FASTER}, worst case": worst})
    yield Table(
        "Recurrences: summary", "Geometric means, each over the models that have the figure.", summary
    )


def _race(session: Session, name: str, job: str, with_compile: bool) -> Row:
    example = EXAMPLES[name]
    builders = {OURS: _our_step, TORCH: _loop_step, JAX: _jax_step}
    contenders = {
        host.name: Contender(host, partial(build, example, job)) for host, build in builders.items()
    }
    if with_compile:
        contenders[COMPILE.name] = Contender(
            COMPILE, partial(_compiled_step, example, job), session.compile_seconds
        )
    times = session.race(f"{name} {job}", contenders, with_share=True)
    ratios = {
        heading: ratio(min(times[peer] for peer in peers), times.get(OURS.name))
        for heading, peers in _RATIOS.items()
        if times.keys() >= set(peers)
    }
    first = {
        f"first call of {host.name}, s": session.first_call_seconds.get(host.name) for host in (OURS, COMPILE)
    }
    return {
        "Model": name,
        "Input and sizes": str(example),
        **times,
        SHARE: session.our_share,
        **first,
        **ratios,
    }


def _our_step(example: Example, job: str) -> Step:
    model, x = example.build()
    return job_step(job, model, x, model)


def _loop_step(example: Example, job: str) -> Step:
    model, x = example.build()
    return job_step(job, model, x, partial(as_plain_loop, model))


def _compiled_step(example: Example, job: str) -> Step:
    """Dynamo unrolls the plain loop for this one length."""
    torch.compiler.reset()
    model, x = example.build()
    return job_step(job, model, x, partial(as_plain_loop, torch.compile(model)))


def _jax_step(example: Example, job: str) -> Step:
    from anyorder.bench._jax_recurrences import example_step

    return example_step(example, job)
