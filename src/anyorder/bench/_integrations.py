"""Sections on our layers under other libraries: Opacus and TensorFlow."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from anyorder.bench._problems import DESCRIPTIONS, STANDARD_SHAPES, Problem
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio

OPACUS = Host("opacus", requires=("opacus",))
TENSORFLOW = Host("tensorflow", requires=("tensorflow",))


def opacus(session: Session) -> Iterator[Table]:
    """A private training step under Opacus, against its own DPLSTM and DPGRU."""
    # Wider layers are left out: their gradients for each sample take gigabytes.
    problems = session.problems(STANDARD_SHAPES[:3], ["train"], ["GRU", "LSTM"])
    caption = "Milliseconds for the forward pass, per-sample gradients of Σy², clipping and noise."
    yield Table("Opacus", caption, _against(session, OPACUS, private_step, problems))


def tensorflow(session: Session) -> Iterator[Table]:
    """The penalty step of anyorder.tensorflow.sru, against an SRU written with tf.scan."""
    problems = session.problems(STANDARD_SHAPES, ["penalty"], ["SRU"])
    caption = f"{DESCRIPTIONS['penalty']}. Milliseconds, both inside tf.function."
    yield Table("TensorFlow", caption, _against(session, TENSORFLOW, _tensorflow_step, problems))


def _against(
    session: Session, peer: Host, build: Callable[[Problem, bool], Step], problems: list[Problem]
) -> list[Row]:
    """Our side runs under the peer's library too, so without that there is nothing to measure."""
    if not all(map(find_spec, peer.requires)):
        session.skip(f"{peer.name}: not installed")
        return []
    ours = replace(peer, name=OURS.name)
    rows: list[Row] = []
    for problem in problems:
        contenders = {
            host.name: Contender(host, partial(build, problem, host is ours)) for host in (ours, peer)
        }
        times = session.race(problem, contenders)
        rows.append(
            {**problem.labels(), **times, "× faster": ratio(times.get(peer.name), times.get(ours.name))}
        )
    return rows


def private_step(problem: Problem, ours: bool) -> Step:
    from opacus import GradSampleModule, layers
    from opacus.optimizers import DPOptimizer

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    layer, x = problem.layer(), problem.input()
    if not ours:
        weights = layer.state_dict()
        layer = getattr(layers, f"DP{problem.cell}")(problem.shape.inputs, problem.shape.hidden)
        layer.load_state_dict(weights)
    parameters = dict(layer.named_parameters())
    private = GradSampleModule(layer, batch_first=False, loss_reduction="sum")
    # With a rate of zero every step does the same work.
    optimizer = DPOptimizer(
        torch.optim.SGD(layer.parameters(), lr=0),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        expected_batch_size=problem.shape.batch,
        loss_reduction="sum",
    )

    def step() -> dict[str, Tensor]:
        optimizer.zero_grad()
        private(x)[0].square().sum().backward()
        optimizer.step()
        return {name: weight.summed_grad for name, weight in parameters.items()}  # type: ignore[attr-defined]

    return step


def _tensorflow_step(problem: Problem, ours: bool) -> Step:
    from anyorder.bench._tensorflow_jobs import penalty_step

    return penalty_step(problem, ours)
