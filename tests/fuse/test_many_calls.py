"""What many calls of a loop cost, counted in recordings and in the steps of each launch."""

import math
import random

import pytest
import torch

import anyorder
from anyorder._loops import course


@pytest.fixture
def recordings(monkeypatch):
    found, plan_for = [], course.plan_for
    monkeypatch.setattr(course, "plan_for", lambda *args: found.append(1) or plan_for(*args))
    return found


def shrinking_batch(x, w, call):
    h, lengths = x[0], [random.randint(20, 200) for _ in range(8)]
    for t in range(max(lengths)):
        rows = sum(length > t for length in lengths)
        h = torch.tanh(h[:rows] @ w + x[t, :rows])
    return h


def scheduled_sampling(x, w, call):
    h, ratio = x[0], 0.99 ** (call + 20)
    for x_t in x:
        h = torch.tanh(h @ w + (x_t if random.random() < ratio else h))
    return h


def annealed_clamp(x, w, call):
    h, limit = x[0], 1 / (call + 2)
    for x_t in x:
        h = (h @ w + x_t).clamp(-limit, limit)
    return h


def root_of_a_changing_step(x, w, call):
    h, dt = x[0], 1 / (call + 2)
    for x_t in x:
        h = h + dt * torch.tanh(h @ w) + math.sqrt(dt) * x_t
    return h


def global_step_number(x, w, call):
    h = x[0]
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t] / (1 + t + call))
    return h


def periodic_input(s, table):
    for t in range(2000):
        s = 0.5 * s + table[t % 4]
    return s


def two_buffers(s, table):
    u = table[:2].clone()
    for t in range(2000):
        u[(t + 1) % 2] = 0.5 * u[t % 2] + 1
    return u


def two_buffers_in_a_list(s, table):
    u = [s, s]
    for t in range(2000):
        u[(t + 1) % 2] = 0.5 * u[t % 2] + 1
    return u[0]


def few_snapshots(s, table):
    out = torch.zeros_like(table)
    for t in range(2000):
        s = 0.5 * s + 1
        out[t // 500] = s
    return out


@pytest.mark.parametrize(
    "program", [scheduled_sampling, annealed_clamp, root_of_a_changing_step, global_step_number]
)
def test_a_number_that_changes_between_calls_becomes_an_input(program, recordings):
    fused, x, w = anyorder.fuse(program), torch.randn(40, 3, 8).double(), 0.3 * torch.randn(8, 8).double()
    for call in range(10):
        if call == 6:
            recordings.clear()
        random.seed(call)
        with anyorder.backend("eager"):
            account = anyorder.explain(fused, x, w, call)
        random.seed(call)
        torch.testing.assert_close(account.result, program(x, w, call))
        assert account.launches
    assert len(recordings) <= 1


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
def test_a_loop_whose_plans_never_pay_is_recorded_no_more(recordings):
    random.seed(0)
    fused, x, w = anyorder.fuse(shrinking_batch), torch.randn(200, 8, 8), 0.3 * torch.randn(8, 8)
    for call in range(20):
        if call == 10:
            assert recordings
            recordings.clear()
        with torch.no_grad():
            fused(x, w, call)
    assert len(recordings) <= 1


@pytest.mark.parametrize("program", [periodic_input, two_buffers, two_buffers_in_a_list, few_snapshots])
def test_what_comes_round_again_is_copied_a_block_at_a_time(program, monkeypatch):
    counts, carry_out = [], course.carry_out
    monkeypatch.setattr(course, "carry_out", lambda *args: counts.append(len(args[-1])) or carry_out(*args))
    monkeypatch.setattr("anyorder._loops.stretches._MOST_COPIED_BYTES", 100 * 40)
    args = torch.rand(10), torch.rand(4, 10)
    with anyorder.backend("eager"):
        torch.testing.assert_close(anyorder.fuse(program)(*args), program(*args))
    assert max(counts) <= 100 and sum(counts) > 1900
