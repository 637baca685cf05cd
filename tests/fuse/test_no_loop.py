"""Code with no loop over time pays next to nothing for `fuse`, and a loop that turns up later is fused."""

import functools
import sys

import pytest
import torch
from support.stored_models import smooth
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyorder

STEPS = 200


def calls_of_ours(function, *args):
    names = []

    def note(frame, event, arg):
        if event == "call" and frame.f_globals["__name__"].startswith("anyorder"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


def sequence(steps=STEPS):
    return torch.randn(steps, 3, 4, requires_grad=True)


def is_fused(result):
    """Asks the graph, since `explain` and `backend` would themselves make `fuse` look for loops."""
    seen, pending = set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [edge for edge, _ in node.next_functions]
    return len(seen) < STEPS


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.linear, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return self.inner(self.linear(x).relu().view(x.shape))


def test_calls_of_libraries_and_of_functions_that_only_make_those_are_not_adapted():
    def leaf(x):
        return nn.functional.relu(torch.tanh(x)) * len(x)

    def outer(x):
        return torch.sin(nn.functional.softplus(leaf(torch.exp(x)))) * min(1, 2)

    assert calls_of_ours(anyorder.fuse(outer), torch.ones(3)).count("adapt") == 2


def test_a_model_with_no_loop_runs_as_written_at_most_calls():
    blocks = functools.reduce(lambda inner, _: Block(inner), range(10), nn.Identity())
    model, x = anyorder.fuse(nn.Sequential(blocks)), sequence(2)
    calls = [calls_of_ours(model, x) for _ in range(64)]
    assert [n for n, names in enumerate(calls) if "adapt" in names] == [0, 1, 32]
    assert len(calls[-1]) <= 15


def test_code_with_a_loop_is_fused_at_every_call():
    model, x = anyorder.fuse(Block(smooth)), sequence()
    assert not is_fused(Block(smooth)(x))
    assert all(is_fused(model(x)) for _ in range(6))


def test_a_callee_that_changes_later_is_fused():
    model, x = anyorder.fuse(Block(torch.tanh)), sequence()
    for _ in range(5):
        model(x)
    model.inner = smooth
    found = [is_fused(model(x)) for _ in range(32)]
    assert found == sorted(found)
    assert found[-4:] == [True] * 4


def test_explain_always_looks():
    model, x = anyorder.fuse(Block(torch.tanh)), sequence()
    for _ in range(5):
        model(x)
    model.inner = smooth
    assert anyorder.explain(model, x).launches
    assert is_fused(model(x))


class Branching(nn.Module):
    def forward(self, x, wanted=True):
        return smooth(x) if self.training and wanted and len(x) > 1 else x


@pytest.mark.parametrize(
    "without_loop",
    [
        lambda model, x: model.eval()(x, True),
        lambda model, x: model(x, False),
        lambda model, x: model(x[:1], True),
    ],
    ids=["mode", "flag", "size"],
)
def test_a_branch_that_leads_to_a_loop_is_fused_at_once(without_loop):
    model, x = anyorder.fuse(Branching()), sequence()
    for _ in range(5):
        without_loop(model, x)
    assert is_fused(model.train()(x, True))


def test_both_runs_of_a_checkpoint_look_for_loops():
    child, x = Block(torch.tanh), sequence()
    model = anyorder.fuse(nn.Sequential(Block(child)))
    for _ in range(30):
        model(x)
    child.inner = smooth
    found = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)
    assert_close(found, torch.autograd.grad(anyorder.revert(model)(x).sum(), x))
