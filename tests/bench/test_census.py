"""The census's own machinery, on loops that need no other package."""

import json

import pytest
import torch

from anyorder.bench.census import _command
from anyorder.bench.census._case import Case, learnt
from anyorder.bench.census._measuring import Outcome, measure
from anyorder.bench.census._packages import PACKAGES
from anyorder.bench.census._report import summary


def test_it_checks_times_and_draws_a_loop(tmp_path):
    assert _command.main(["--only", "Euler", "--seconds", "0.001", "--output", str(tmp_path)]) == 0
    (found,) = json.loads((tmp_path / "census.json").read_text())["idioms"]
    assert len(found["errors"]) == 3 and len(found["fused"]) == 1
    assert list(found["times"]) == ["inference", "training"]
    assert (tmp_path / "census.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_second_derivative_is_a_fault():
    functions = iter([lambda x: x * x, lambda x: 2 * x * x.detach() - x.detach() ** 2])
    outcome = measure("a", "b", lambda small: Case(next(functions), (learnt(torch.randn(3)),)), True, 0)
    assert max(outcome.errors[:2]) < 1e-12 and "differs" in outcome.fault


def test_the_summary_counts_losses_and_loops_that_cannot_train():
    times = [{"inference": (8, 1), "training": (8, 1)}, {"inference": (2, 1), "training": (1, 2)}]
    outcomes = [Outcome("a", "b", times=each) for each in (*times, {"inference": (1, 16)})]
    assert [row["Result"] for row in summary(outcomes, []).rows] == pytest.approx([50, 1, 2, 1 / 16])


def test_the_list_is_as_wide_as_the_manual_says():
    assert len(PACKAGES) >= 30 and len({package for package, _ in PACKAGES}) >= 20
