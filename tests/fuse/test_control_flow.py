"""Loops that stop, branch, or read what they write. Each is fused, and leaves all as it does unfused."""

import math
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_fused
from torch import nn

import anyorder

B, T, H = 3, 12, 4
LOOPS = []


def inputs(dtype=torch.float64):
    torch.manual_seed(1)
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in ((T, B, H), (B, H))]


def loop(function):
    LOOPS.append(function)
    return function


@loop
def breaks_on_data(x, h):
    for t in range(T):
        h = h + x[t].abs()
        if h.sum() > 40:
            break
    return h, t


@loop
def changes_late(x, h):
    for t in range(T):
        h = h.sin() + x[t]
        if t == T - 2:
            h = h.detach()
    return h


@loop
def counts_to_a_late_branch(x, h):
    n = 0
    for x_t in x:
        n += 1
        h = h.sin() + (x_t if n < 9 else -x_t)
    return h, n


@loop
def reads_its_output(x, h):
    out = x.new_zeros(T, B, H)
    for t in range(1, T):
        out[t] = out[t - 1] / 2 + x[t].sin()
    return out


@loop
def reads_its_output_by_a_tensor(x, h):
    out = x.new_zeros(T, B, H)
    for t in torch.arange(1, T):
        out[t] = out[t - 1] / 2 + x[t].sin()
    return out


@loop
def grows_its_state(x, h):
    for t in range(T):
        h = torch.cat([h, x[t]])
    return h


@loop
def logs_numbers(x, h):
    log = []
    for t in range(T):
        h = h + x[t]
        log.append(h.sum().item())
    return h, log


@loop
def samples(x, h):
    for t in range(T):
        h = h.sin() + torch.bernoulli(torch.sigmoid(h + x[t]))
    return h


@loop
def counts_by_hand(x, h):
    t = 0
    while t < T:
        h = h.sin() + x[t]
        t += 1
    return h


@loop
def drops_a_sample(x, h):
    for x_t in x:
        h = h.sin() + x_t
        torch.bernoulli(h.sigmoid())
    return h


@loop
def writes_by_two_subscripts(x, h):
    out = x.new_zeros(T, 2, B, H)
    for t in range(T):
        out[t][1] = h = h.sin() + x[t]
    return out


@loop
def alternates_its_states(x, h):
    hs = [h, -h]
    for t in range(T):
        hs = [hs[t % 2].sin() + x[t], hs[0]]
    return torch.stack(hs)


@loop
def fills_a_list_that_it_reads(x, h):
    hs = [h] + [None] * T
    for t in range(T):
        hs[t + 1] = hs[t].sin() + x[t]
    return torch.stack(hs)


@loop
def fills_a_list_of_empty_tensors(x, h):
    hs = [h] + [torch.empty(0)] * T
    for t in range(T):
        hs[t + 1] = hs[t].sin() + x[t]
    return torch.stack(hs)


@loop
def while_a_list_is_short(x, h):
    ys = []
    while len(ys) < len(x):
        h = torch.tanh(h + x[len(ys)]).clone().squeeze_()
        ys.append(h)
    else:
        h = h * 2
    return torch.stack(ys), h


@loop
def while_a_clock_runs(x, h):
    now, step = 0.0, 0.1
    while now < 1.5:
        h, now, step = h + step * torch.sin(now * h), now + step, step * 1.02
    return h, now, step


@loop
def while_a_tensor_is_large(x, h):
    count = 0
    while h.norm() > 0.05:
        h, count = 0.7 * h + 0.01 * h.sin() * x[0], count + 1
    return h, count


@loop
def while_an_error_is_large(x, h):
    error, errors = math.inf, []
    while error > 1e-3 and len(errors) < 100:
        new = 0.5 * torch.tanh(h) + x[0]
        error, h = (new - h).abs().max().item(), new
        errors.append(math.log(error))
    return h, torch.tensor(errors, dtype=h.dtype)


@loop
def returns_on_data(x, h):
    for i in range(10**9):
        h = h - h / (i + 3) + 0.001 * x[1]
        if float(h.abs().max()) < 0.3:
            return h, i
        last = h * 2
    return last


@loop
def breaks_when_close(x, h):
    for _ in range(200):
        new = 0.5 * torch.tanh(h) + x[0]
        if torch.allclose(new, h, atol=1e-4):
            break
        h = new
    return h, new


@loop
def checks_now_and_then(x, h):
    for i in range(200):
        old, h = h, 0.8 * torch.tanh(h) + 0.1 * x[0]
        if h.isnan().any():
            break
        if i % 3 == 0:
            error = (h - old).norm()
            if error < 1e-3:
                break
    return h, error, i


@loop
def stops_before_an_index_that_is_out_of_range(x, h):
    at = torch.tensor(0)
    for _ in range(100):
        if at >= T:
            break
        h, at = h.sin() + x[at], at + 1
    return h, at


@loop
def stops_with_the_generator_where_the_loop_leaves_it(x, h):
    for t in range(100):
        h = h + x[t % T].abs() + 0.1 * torch.randn_like(h)
        if h.sum() > 100:
            break
    return h


@loop
def continues_on_its_input(x, h):
    for x_t in x:
        if x_t.sum() < 0:
            continue
        h = h.sin() + x_t
    return h


@loop
def flips_with_its_state(x, h):
    out, last = torch.zeros_like(x[:, 0, 0]), 0
    for t in range(T):
        if x[t, 0, 0] > last:
            last = 0.5 * last + 0.5 * x[t, 0, 0]
        else:
            last = 0.9 * last + 0.1 * x[t, 0, 0] * h.mean()
        out[t] = last
    return out


@loop
def has_no_derivative_on_the_side_not_taken(x, h):
    for x_t in x[:, 0, 0]:
        h = h.sin() + (x_t.sqrt() if x_t > 0 else (-x_t).log())
    return h


@loop
def counts_one_side(x, h):
    rises = 0
    for x_t in x:
        if x_t.mean() > 0:
            rises += 1
        h = h.sin() + x_t * rises
    return h, rises


@loop
def detaches_periodically(x, h):
    ys = []
    for t in range(T):
        h = h.sin() + F.dropout(x[t], 0.2)
        if t % 3 == 2:
            h = h.detach()
        ys.append(h)
    return torch.stack(ys)


@loop
def treats_the_last_step_apart(x, h):
    for t in range(T):
        h = h.sin() + (x[t + 1] if t < T - 1 else 0)
    return h


@loop
def forces_by_a_coin(x, h):
    random.seed(3)
    given, ys = x[0], []
    for t in range(1, T):
        h = torch.tanh(h + F.dropout(given, 0.1))
        ys.append(h)
        given = x[t] if random.random() < 0.5 else h
    return torch.stack(ys), random.random()


@loop
def reports_in_an_inner_while(x, h):
    grid = torch.arange(T + 1, dtype=h.dtype) / 4
    wanted = grid[::4]
    out, k = h.new_zeros(len(wanted), B, H), 1
    for now, then in zip(grid[:-1], grid[1:], strict=True):  # noqa: RUF007
        ahead = h + (then - now) * (x[0] - h).sin()
        while k < len(wanted) and then >= wanted[k]:
            out[k] = h + (wanted[k] - now) / (then - now) * (ahead - h)
            k += 1
        h = ahead
    return out, k


@loop
def reads_two_lags_and_a_window(x, h):
    y = x.transpose(0, 1).clone()
    for t in range(3, T):
        y[:, t] = y[:, t - 1] / 2 - y[:, t - 3] / 4 + y[:, t - 3 : t].clone().sin().mean(1) + y[:, t]
    return y


@loop
def smooths_backwards(x, h):
    means = x.clone()
    for t in reversed(range(T - 1)):
        means[t] += 0.5 * (means[t + 1] - x[t + 1]).sin() + h
    return means


@loop
def overlaps_and_adds(x, h):
    out = x.new_zeros(T + 1, B, H)
    for t in range(T):
        h = h.sin() + x[t]
        out[t] += h
        out[t + 1] += h.cos()
    return out


@loop
def keeps_a_ring_in_a_list(x, h):
    ring, head, ys, lags = [h.detach() * k for k in range(5)], 0, [], torch.tensor([1, 3, 2, 5])
    for t in range(T):
        y = x[t] + ring[int((head - lags[t % len(lags)]) % 5)]
        ring[head] = y.sin() * h
        head = (head + 1) % 5
        ys.append(y)
    return torch.stack(ys), head


@loop
def keeps_a_ring_in_a_tensor(x, h):
    ring, head = x.new_zeros(B, 4, H), 0
    for t in range(T):
        h = x[t] + 0.5 * ring[:, (head - 1 - t % 3) % 4] + h / 2
        ring[:, head] = h.sin()
        head = (head + 1) % 4
    return h, ring


@loop
def fills_a_table(x, h):
    cost = x.permute(1, 2, 0).square()
    table = cost.new_full((B, H + 1, T + 1), math.inf)
    table[:, 0, 0] = 0
    for i in range(1, H + 1):
        for j in range(1, T + 1):
            before = torch.stack((table[:, i - 1, j - 1], table[:, i - 1, j], table[:, i, j - 1]))
            table[:, i, j] = cost[:, i - 1, j - 1] - torch.logsumexp(-before, 0)
    return table[:, H, T]


@loop
def rebuilds_its_containers(x, h):
    hs, state = (h, h), {"sum": h}
    for x_t in x:
        new = []
        for each in hs:
            new.append(torch.tanh(each + x_t))
        state["sum"] = state["sum"] / 2 + new[0]
        hs, state = new, dict(state)
    return torch.stack(new), state


@loop
def slides_a_window(x, h):
    recent = [h, h]
    for x_t in x:
        recent.append(x_t)
        h = torch.stack(recent).mean(0) + h.sin()
        recent.pop(0)
    return h, recent


@loop
def reads_the_end_of_a_tensor_that_grows(x, h):
    ys = torch.stack([h, h], 1)
    for t in range(T):
        y = ys[:, -1].sin() + ys[:, -2:].mean(1) * x[t] / ys.size(1)
        ys = torch.cat([ys, y.unsqueeze(1)], dim=1)
    return ys


@loop
def keeps_records_that_are_stacked(x, h):
    pairs, logs = [], defaultdict(list)
    for x_t in x:
        h = h.sin() + x_t
        pairs.append((h, h.cos()))
        logs["square"].append(h * h)
    first, second = zip(*pairs, strict=True)
    logs = {name: torch.stack(each) for name, each in logs.items()}
    return torch.stack(first), torch.cat(second), torch.stack([pair[0].unsqueeze(0) for pair in pairs]), logs


@loop
def drops_its_first_and_last_outputs(x, h):
    total, ys = torch.zeros_like(h), []
    for t in range(T):
        total = total + t * x[t].square()
        ys.append((total * (T - 1 - t)).sqrt())
    return torch.stack(ys[1:-1])


@loop
def looks_at_its_first_outputs(x, h):
    before, after = [], []
    for x_t in x:
        before.append(h)
        h = h / 2 + x_t
        after.append(h)
    after[3].mul_(2)
    return torch.stack(before), after[1]


@loop
def draws_from_its_state(x, h):
    for x_t in x:
        h = torch.tanh(h + x_t) + 0.1 * torch.multinomial(h.softmax(-1), 1)
    return h


@loop
def wraps_round_a_table(x, h):
    place, gains = 0, np.linspace(0, 1, 5)
    for x_t in x:
        h = x[place] * h * gains[place] + x_t
        place = (place + 2) % 5
    return h, place


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_it_is_fused_and_equal(function):
    assert_fused(function, *inputs(), calls=2)


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_it_is_fused_and_equal_without_gradients(function):
    with torch.no_grad():
        assert_fused(function, *[x.detach() for x in inputs()], order=0, calls=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize("function", [while_a_tensor_is_large, flips_with_its_state, reads_its_output])
def test_a_kernel_runs_at_each_order(function, dtype, tolerance):
    account = assert_fused(function, *inputs(dtype), backend="cpu", tolerance=tolerance)
    assert {launch.order for launch in account.launches} == {0, 1, 2}


@pytest.mark.parametrize("function", [flips_with_its_state, detaches_periodically, forces_by_a_coin])
def test_a_branch_that_keeps_changing_is_within_one_launch(function):
    x, h = inputs()
    account = assert_fused(function, x, h.detach(), order=1)
    assert sum(launch.order == 1 for launch in account.launches) == 1


class Hedger(nn.Module):
    """Keeps its last output in a buffer, by a hook, and has a parameter for each step."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(H, H).double()
        self.gains = nn.ParameterList(torch.randn(H).double() for _ in range(T))
        self.net.register_forward_hook(self.remember)

    @staticmethod
    def remember(module, inputs, output):
        module.register_buffer("position", output, persistent=False)

    def forward(self, x, h):
        self.remember(self.net, (), h)
        positions = []
        for t in range(T):
            positions.append(self.net(x[t] * self.gains[t] + self.net.get_buffer("position").sin()))
        positions.append(positions[-1])
        return torch.cat(positions, -2)


def test_buffers_that_are_registered_again_and_a_parameter_for_each_step():
    assert_fused(Hedger(), *inputs())


def test_a_weight_that_only_an_untaken_side_uses_has_no_gradient():
    def run(x, rare, h):
        for x_t in x:
            if x_t.sum() > 0:
                h = h.sin() + x_t
            elif x_t.sum() > -50:
                h = h.cos() - x_t
            else:
                h = h * rare
        return h

    x, h = inputs()
    rare, fused, low = torch.ones(H, requires_grad=True), anyorder.fuse(run), x.detach().clone()
    low[4::3] = -10
    for each in (low, x, low, x):
        with anyorder.backend("eager"):
            found = torch.autograd.grad(fused(each, rare, h).sum(), [rare, h], allow_unused=True)
        expected = torch.autograd.grad(run(each, rare, h).sum(), [rare, h], allow_unused=True)
        torch.testing.assert_close(found, expected)


def test_an_error_in_python_comes_at_its_own_step():
    x, log = torch.ones(T, B, H), []
    x[7] = 0

    def divides(x, log):
        for x_t in x:
            log.append(1 / x_t.sum().item())

    with pytest.raises(ZeroDivisionError), anyorder.backend("eager"):
        anyorder.fuse(divides)(x, log)
    assert log == [1 / (B * H)] * 7
