"""What `fuse` spends on a loop, in counts of recordings, calls, kernels and bytes."""

import functools
import sys
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anyorder
from anyorder._lowering import noise, program
from anyorder._tracing.host import Host

T, B, H = 200, 3, 4


@pytest.fixture
def recordings(monkeypatch):
    made, recording = [], Host.recording
    monkeypatch.setattr(Host, "recording", lambda host: made.append(None) or recording(host))
    return made


def data(steps=T):
    return torch.randn(steps, B, H)


def calls_of_ours(function, *args):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call" and frame.f_globals.get("__name__", "").startswith("anyorder")

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


def has_launched(account):
    return any(launch.backend != "loop" for launch in account.launches)


def assert_costs_nothing_once_warm(function, args, recordings):
    """`explain` always looks at the loops, so it shows what is remembered. Other calls do not even look."""
    fused, expected = anyorder.fuse(function), function(*args)
    for _ in range(2):
        assert_close(fused(*args), expected)
    assert calls_of_ours(fused, *args) <= 15
    assert len(recordings) <= 8
    anyorder.explain(fused, *args)
    recordings.clear()
    account = anyorder.explain(fused, *args)
    assert not recordings
    assert not has_launched(account)
    return account


def test_a_warm_call_records_nothing_though_weights_and_data_change(recordings):
    def run(cell, xs):
        h, states = torch.zeros(B, H), []
        for x in xs:
            h = cell(x, h)
            states.append(h)
        return torch.stack(states)

    fused, counts = anyorder.fuse(run), []
    for _ in range(4):
        cell, xs = nn.RNNCell(H, H), data()
        account = anyorder.explain(fused, cell, xs)
        assert has_launched(account)
        assert_close(account.result, run(cell, xs))
        counts.append(len(recordings))
    assert 0 < counts[0] == counts[-1]


def reads_a_prefix(xs):
    h = xs[0]
    for t in range(len(xs)):
        h = h / 2 + xs[: t + 1].mean(0)
    return h


def reads_a_prefix_in_an_inner_loop(xs):
    h = xs[0]
    for t in range(len(xs)):
        for k in range(8):
            h = h / 2 + xs[: t + k + 1].mean(0)
    return h


@pytest.mark.parametrize("function", [reads_a_prefix, reads_a_prefix_in_an_inner_loop])
def test_a_refusal_is_remembered(function, recordings):
    with pytest.warns(anyorder.FallbackWarning, match="a slice whose length changes") as caught:
        assert_costs_nothing_once_warm(function, [data()], recordings)
    assert len(caught) == 1


@pytest.mark.parametrize("steps", [3, 5, 12])
def test_a_loop_that_is_too_small_runs_as_written_unless_a_backend_is_forced(steps, recordings):
    def smooth(xs):
        h = torch.zeros(B, H)
        for x in xs:
            h = h / 2 + x
        return h

    account = assert_costs_nothing_once_warm(smooth, [xs := data(steps)], recordings)
    assert [loop.reason for loop in account.loops] == ["it is too small to gain"]
    with anyorder.backend("eager"):
        assert has_launched(anyorder.explain(anyorder.fuse(smooth), xs))


def test_an_edit_distance_on_plain_numbers(recordings):
    def distance(a, b):
        row = list(range(len(b) + 1))
        for i in range(1, len(a) + 1):
            corner, row[0] = row[0], i
            for j in range(1, len(b) + 1):
                corner, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, corner + (a[i - 1] != b[j - 1]))
        return row[-1]

    words = [i % 7 for i in range(40)], [i % 5 for i in range(40)]
    assert_costs_nothing_once_warm(distance, words, recordings)


def test_a_generous_limit_on_the_steps_costs_nothing():
    def solve(x, limit):
        for i in range(limit):
            x = x - x / (i + 2)
            if x.norm() < 0.1:
                break
        return x, i

    def cost(limit):
        tracemalloc.start()
        try:
            calls = calls_of_ours(fused, start, limit)
            return calls, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    fused, start = anyorder.fuse(solve), torch.full((10,), 2.0)
    for limit in (10**6, 10**9):
        account = anyorder.explain(fused, start, limit)
        assert has_launched(account)
        assert_close(account.result, solve(start, limit))
    (calls, peak), (more_calls, higher_peak) = cost(10**6), cost(10**9)
    assert more_calls < 2 * calls
    assert higher_peak < 2 * peak < 1 << 20


def test_noise_is_drawn_a_block_of_steps_at_a_time(monkeypatch):
    def paths(prices):
        for _ in range(T):
            prices = prices * (1 + 0.01 * torch.randn_like(prices))
        return prices

    start = torch.ones(64)
    monkeypatch.setattr(program, "_MOST_NOISE_BYTES", 16 * start.nbytes)
    torch.manual_seed(0)
    with mock.patch.object(program, "draw_steps", wraps=noise.draw_steps) as draw:
        found = anyorder.fuse(paths)(start)
    torch.manual_seed(0)
    assert_close(found, paths(start))
    assert max(call.args[1] for call in draw.call_args_list) == 16


def test_twenty_source_lengths_share_four_kernels(monkeypatch):
    def decode(xs, source):
        h = torch.zeros(B, H)
        for x in xs:
            h = torch.tanh(x + ((source @ h[:, :, None]).softmax(1) * source).sum(1))
        return h

    def noting(launch, scan, *args):
        scans.append(scan)
        return launch(scan, *args)

    fused, xs, scans = anyorder.fuse(decode), data(8), []
    for name in ("launch", "launch_padded"):
        monkeypatch.setattr(program, name, functools.partial(noting, getattr(program, name)))
    with anyorder.backend("eager"):
        for length in range(11, 31):
            source = torch.randn(B, length, H)
            assert_close(fused(xs, source), decode(xs, source))
    assert len(scans) == 20
    assert len(set(scans)) <= 4


@pytest.mark.parametrize(("size", "is_worth_it"), [(20, True), (200_000, False)])
def test_a_few_changes_to_a_large_table_run_as_written(size, is_worth_it):
    def learn(table, rows):
        table = table.clone()
        for each in rows:
            table.index_add_(0, each, -0.01 * table[each].tanh())
        return table

    args = torch.randn(size, H), torch.randint(size, (T, B))
    account = anyorder.explain(anyorder.fuse(learn), *args)
    assert_close(account.result, learn(*args))
    assert has_launched(account) == is_worth_it
    assert is_worth_it or "would be slower" in account.loops[0].reason


@pytest.mark.parametrize(("width", "is_merged"), [(4, True), (20_000, False)])
def test_a_heavy_side_of_a_branch_is_not_computed_at_every_step(width, is_merged):
    def act(x, up, down):
        h = action = x[0]
        for t in range(T):
            if t % 25 == 0:
                action = torch.tanh(h @ up) @ down
            h = h + 0.01 * (action - h.sin() + x[t])
        return h

    args = torch.randn(T, 32, H), torch.randn(H, width), torch.randn(width, H) / width
    account = anyorder.explain(anyorder.fuse(act), *args)
    assert_close(account.result, act(*args))
    longest = max(int(launch.description.split()[0]) for launch in account.launches)
    assert (longest > 25) == is_merged


def test_a_warm_sampler_that_branches_draws_its_numbers_about_once():
    @anyorder.fuse
    def sample(x):
        for _ in range(1000):
            y = x + torch.randn_like(x)
            if torch.rand(()) < 0.5:
                x = 0.9 * y
        return x, torch.rand(())

    def from_a_seed(function):
        torch.manual_seed(0)
        return function(torch.zeros(H))

    from_a_seed(sample)
    with mock.patch.object(program, "draw_steps", wraps=noise.draw_steps) as draws:
        assert_close(from_a_seed(sample), from_a_seed(sample.__wrapped__))
    assert 990 <= sum(call.args[1] for call in draws.call_args_list) <= 1300
