"""A seeded slice of PyTorch's operator database, and the manual's list. `make op-database` runs all of it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.nesting import fused
from support.op_database.comparison import ONE_ROW, PER_ROW, RAISED, WRONG, judge
from support.op_database.trials import HUGE, Trial

import anyorder
from anyorder._lowering import table
from anyorder._lowering.axes import broadcasting

_TESTS = Path(__file__).parents[1]


def test_a_slice_is_right_and_the_manual_names_only_fused_ops():
    pytest.importorskip("expecttest")
    page = _TESTS.parent / "docs" / "ops.md"
    options = ["--entries", "70", "--samples", "2", "--check-page", str(page)]
    paths = os.pathsep.join([str(_TESTS), *sys.path])
    run = subprocess.run(
        [sys.executable, "-m", "support.op_database", *options],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) are fused", run.stdout)[1]) >= 40
    assert int(re.search(r"differentiable \| (\d+)", page.read_text(encoding="utf-8"))[1]) >= 300


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float64, HUGE), (torch.float32, 1e30)])
@pytest.mark.parametrize("is_per_row", [False, True])
def test_a_product_that_overflows_one_way_is_infinite(dtype, huge, is_per_row):
    """The database keeps its products from overflowing, since terms of both signs have no one result."""
    weight = torch.tensor([[huge, -huge, 0], [1, 1, 2]], dtype=dtype)
    xs = torch.tensor([huge, 1], dtype=dtype).repeat(4, 5, 1)

    def step(_, x):
        return None, torch.bmm(x[:, None], weight + 0 * x[:, :, None])[:, 0] if is_per_row else x @ weight

    _, ys = fused(anyorder.scan, step, None, xs)
    assert torch.equal(ys, torch.tensor([torch.inf, -torch.inf, 2], dtype=dtype).expand(4, 5, 3))


def trial(function, width, axis=None):
    """The lowering remembers each shape, so a planted fault has a width of its own."""
    x = torch.arange(2.0 * width, dtype=torch.float64).view(2, width) - 1
    return Trial("", lambda x: [function(x)], [x.requires_grad_()], {0: axis}, 2)


def test_the_verdicts_on_right_ops():
    assert judge(trial(torch.relu, 3, axis=0))[::2] == (PER_ROW, 2)
    assert judge(trial(lambda x: x.softmax(0), 3, axis=0)).kind == ONE_ROW
    assert judge(trial(lambda x: x.softmax(2), 3)).kind == RAISED


@pytest.mark.parametrize(
    ("width", "formula", "order"),
    [
        (101, lambda x: (x <= 0).where(1e-6, x), 0),
        (102, lambda x: (x < 0).where(0, x), 1),  # Only at the kink.
        (103, lambda x: (x <= 0).where(0, x) + (x - x.detach()).power(2), 2),
    ],
)
def test_a_wrong_rule_is_noticed(width, formula, order, monkeypatch):
    wrong = table.RULES["relu"]._replace(restate=lambda site, x: formula(x.value))
    monkeypatch.setitem(table.RULES, "relu", wrong)
    verdict = judge(trial(torch.relu, width))
    assert (verdict.kind, verdict.detail[:7]) == (WRONG, f"order {order}")


def test_a_wrong_label_is_noticed(monkeypatch):
    monkeypatch.setitem(table.RULES, "_softmax", table.RULES["_softmax"]._replace(labelling=broadcasting))
    assert judge(trial(lambda x: x.softmax(0), 104, axis=0)).kind == WRONG
