"""Loops that are not proved equal run as written, with one warning if they are over time."""

import inspect
import itertools
import random
import re
from collections import deque

import pytest
import torch
from support.fusing import compare

import anyorder
from anyorder._backends.warning import forget_warnings

B, T, H = 3, 40, 4
REFUSED = {}


def inputs():
    torch.manual_seed(1)
    return [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in ((T, B, H), (B, H))]


def refused(reason):
    return lambda function: REFUSED.setdefault(function.__name__, (function, reason))[0]


@refused("writes to a tensor that it also reads")
def writes_its_input_through_a_view(x, h):
    x = x.clone()
    ahead = x[1:]
    for t in range(T - 1):  # Here.
        ahead[t] = h = h + x[t]
    return x


@refused("writes to a tensor that it also reads")
def sums_its_output(x, h):
    out = torch.zeros(T, B, H, dtype=x.dtype)
    for t in range(T):  # Here.
        out[t] = x[t] + out.sum(0) / 2
    return out


@refused("writes to a tensor that it also reads")
def changes_a_tensor_with_another_view(x, h):
    h = h.clone()
    row = h[0]
    for t in range(T):  # Here.
        h += x[t] + row / 4
    return h


@refused("keeps a view of a tensor that it changes in place")
def keeps_views(x, h):
    h, ys = h.clone(), []
    for t in range(T):  # Here.
        h += x[t]
        ys.append(h[0])
    return ys


@refused("a state that the step before also kept elsewhere")
def changes_its_last_output(x, h):
    h, ys = h.clone(), []
    for t in range(T):  # Here.
        h += x[t]
        h = h / 2
        ys.append(h)
    return ys


@refused("reads the whole of a list")
def attends_to_its_outputs(x, h):
    ys = [h]
    for t in range(T):
        ys.append(torch.stack(ys).mean(0) + x[t])  # Here.
    return ys


@refused("reads the whole of a list")
def counts_its_outputs_by_another_name(x, h):
    ys = []
    held = {"ys": ys}
    for t in range(T):
        ys.append(x[t] * len(held["ys"][:]))  # Here.
    return ys


@refused("a slice whose length changes")
def reads_a_prefix(x, h):
    for t in range(T):
        h = h + x[: t + 1].mean(0)  # Here.
    return h


@refused("changes h from")
def widens_its_state(x, h):
    for t in range(T):  # Here.
        h = torch.cat([h.sin(), x[t]])
    return h


@refused("uses the whole of h")
def sums_a_tensor_that_grows(x, h):
    for t in range(T):
        h = torch.cat([h, x[t] + h.sum(0)])  # Here.
    return h


@refused("draws other random numbers on each side")
def draws_on_one_side(x, h):
    for t in range(T):
        h = h.sin() + x[t]
        if t % 2:
            h = h + torch.rand(H)  # Here.
    return h


@refused("whose items other code can reach")
def drops_outputs_by_a_variable(x, h):
    ys, skipped = [], 3
    for t in range(T):  # Here.
        h = h.sin() + x[t]
        ys.append(h.sqrt())
    return torch.stack(ys[skipped:]).isnan()


@refused("advances")
def advances_an_iterator(x, h):
    gains = iter(range(T))
    for t in range(T):
        h = h + x[t] * next(gains)  # Here.
    return h


@refused("whose items other code can reach")
def asks_for_gradients_at_its_states(x, h):
    states = []
    for t in range(T):  # Here.
        h = h.sin() + x[t]
        states.append(h)
    return torch.autograd.grad(h.sum(), states[T // 2], create_graph=True)


@refused("runs over a generator")
def runs_over_a_generator(x, h):
    for x_t in (each * 2 for each in x):  # Here.
        h = h.sin() + x_t
    return h


@refused("the loop yields")
def yields_its_states(x, h):
    def states(h):
        for t in range(T):  # Here.
            h = h.sin() + x[t]
            yield h

    return list(states(h))


@refused("runs over a takewhile")
def counts_lazily(x, h):
    for t in itertools.takewhile(lambda t: t < T, range(T)):  # Here.
        h = h.sin() + x[t]
    return h


@refused("its state `is` another object")
def knows_its_start_by_identity(x, h):
    state = start = (h, h)
    for x_t in x:
        state = (x_t, x_t) if state is start else (state[1].sin() + x_t, state[0])  # Here.
    return state


@refused("keeps one tensor in two places")
def shares_outputs_that_are_then_changed(x, h):
    before, after = [], []
    for x_t in x:  # Here.
        before.append(h)
        h = h / 2 + x_t
        after.append(h)
    after[T // 2].mul_(2)
    return torch.stack(before)


@refused("writes to a tensor that it also reads")
def indexes_by_its_output(x, h):
    picks = torch.zeros(T, dtype=torch.int64)
    for t in range(T):  # Here.
        h = h.sin() + x[picks[1]]
        picks[t] = 2
    return h


@refused("writes to a tensor that it also reads")
def reads_its_output_as_an_array(x, h):
    out = torch.zeros(T + 1, dtype=x.dtype)
    array = out.numpy()
    for t in range(T):  # Here.
        h = h.sin() + x[t] * array[t]
        out[t + 1] = h.detach().sum()
    return h


@refused("such as `data`")
def keeps_a_mean_behind_autograd(x, h):
    mean = torch.zeros(H, dtype=x.dtype)
    for x_t in x:
        h = h.sin() + x_t - mean
        mean.data.add_(h.detach().mean(0))  # Here.
    return h, mean


@refused("advances the iterator that the loop runs over")
def first_step_skips_an_item(x, h):
    rows, skipped = iter(x), None
    for x_t in rows:  # Here.
        skipped = next(rows) if skipped is None else skipped
        h = h.sin() + x_t
    return h, skipped


@refused("a state that the step before also kept elsewhere")
def changes_a_state_of_which_it_kept_a_row(x, h):
    h, ys = h.clone(), []
    for t in range(T):  # Here.
        h += x[t]
        h = h / 2
        ys.append(h[t % B])
    return ys


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


@refused("keeps a view of a tensor that it changes in place")
def keeps_views_made_by_a_function(x, h):
    x, h, ys = x.detach(), h.detach().clone(), []
    for t in range(T):  # Here.
        h += x[t]
        ys.append(Reversal.apply(h))
    return ys


@refused("keeps one tensor in two places")
def adds_views_that_are_then_changed(x, h):
    x, seen = x.clone(), []
    for t in range(T):  # Here.
        h = h + x[t]
        seen += [x[t]]
    seen[T // 2].mul_(2)
    return x, h


@refused("runs over a zip")
def takes_its_steps_in_pairs(x, h):
    for even, odd in zip(*[iter(x)] * 2, strict=True):  # Here.
        h = h * odd + even
    return h


@refused("runs over a deque")
def runs_over_a_deque(x, h):
    for x_t in deque(x):  # Here.
        h = h.sin() + x_t
    return h


@refused("a comprehension too long")
def holds_a_long_comprehension(x, h):
    for x_t in x:
        h = torch.stack([h.sin() + x_t / n for n in range(1, 40)]).mean(0)  # Here.
    return h


@refused("calls retain_grad (to fuse it, add zeros[t]")
def retains_each_gradient(x, h):
    for x_t in x:
        h = h.sin() + x_t
        h.retain_grad()  # Here.
    return h


@refused("calls random.gauss")
def draws_with_gauss(x, h):
    random.seed(0)
    for x_t in x:
        h = h.sin() + x_t + random.gauss(0, 1)  # Here.
    return h


@refused("fill it before the loop")
def fills_a_deque(x, h):
    recent = deque(maxlen=9)
    for x_t in x:  # Here.
        recent.append(h + x_t)
        h = sum(recent).sin()
    return h


@pytest.mark.parametrize("name", REFUSED)
def test_it_warns_once_with_the_line_and_a_remedy(name):
    function, reason = REFUSED[name]
    account, (message,) = compare(function, *inputs())
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, text in enumerate(lines) if "# Here." in text)
    assert reason in message
    assert re.search(rf"\(to fuse it, .*\) at {re.escape(__file__)}:{line}\b", message)
    assert not re.search(r"\b(xs|ys|carry)\b", message)
    assert reason.removeprefix("the loop ") in account.loops[0].reason


def test_other_sizes_give_no_second_warning():
    fused, (x, h) = anyorder.fuse(widens_its_state), inputs()
    forget_warnings()
    with pytest.warns(anyorder.FallbackWarning) as caught:
        fused(x, h), fused(x[:, :2], h[:2])
    assert len(caught) == 1


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(H, H) for _ in range(4))
        self.gains = torch.nn.ParameterList(torch.randn(H) for _ in range(4))
        self.head0, self.head1, self.head2 = (torch.nn.Linear(H, H) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for i, layer in enumerate(self.layers):
            x = layer(x) * i
        for i in range(len(self.layers)):
            layer = self.layers[i]
            x = layer(x)
        for i in range(len(self.gains)):
            x = x * self.gains[i]
        for i in range(3):
            x = getattr(self, f"head{i}")(x)
        for name in ("head0", "head1"):
            x = getattr(self, name)(x)
        for size in (3, 2):
            x = x.repeat(size, 1)
        for _ in range(3):
            x = x.repeat(2, 1)
        for _ in range(3):
            x = self.head0(x)
        for _ in range(T):
            torch.ones((), requires_grad=True).backward()
        for weight in [torch.eye(H, size, dtype=x.dtype) for size in (H, H, H + 1)]:
            x = x @ weight
        x, i, biases = x[:, :H], 0, x[:4, :H]
        while i < 4:
            x, i = self.layers[i](x) + biases[i], i + 1
        rows = []
        for row in x:
            rows.append(row.detach())
        total = len(rows)
        for i in range(10):
            total += len(str(i))
        return x * total


def test_loops_that_are_not_over_time_run_in_silence():
    account, messages = compare(Layers().double(), inputs()[1])
    assert not messages
    assert not account.launches
    assert len(account.loops) == 14
    assert {loop.reason for loop in account.loops[:2]} == {"it is not over time"}
    assert "its index picks the layer to call" in {loop.reason for loop in account.loops}


@pytest.mark.parametrize("steps", range(5))
def test_short_loops_run_in_silence(steps):
    def run(x):
        h, ys = None, []
        for t in range(len(x)):
            h = x[t] if h is None else h.sin() + x[t]
            ys.append(h)
        return h, torch.stack(ys) if ys else None

    with anyorder.backend("eager"):
        account, _ = compare(run, inputs()[0].detach()[:steps].requires_grad_())
    assert bool(account.launches) == (steps > 2)


def test_an_error_comes_from_its_own_line_after_the_same_steps():
    def run(x, h, ys):
        for t in range(T):
            ys.append(h)
            h = h + x[t + 2]

    ys = []
    with pytest.raises(IndexError) as caught:
        anyorder.fuse(run)(*[x.detach() for x in inputs()], ys)
    assert len(ys) == T - 1
    assert str(caught.traceback[-1].statement).strip() == "h = h + x[t + 2]"
    assert set(caught.traceback[-1].locals) == {"x", "h", "ys", "t"}


def test_a_check_that_fails_in_the_kernel_raises_as_written():
    def run(table, tokens, ys):
        for token in tokens:
            ys.append(table[token] + torch.rand(H))

    tokens, states = torch.tensor([[0], [1], [B], [0]]), []
    for function in (run, anyorder.fuse(run)):
        ys = []
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            function(torch.ones(B, H), tokens, ys)
        states.append((ys, torch.rand(1)))
    torch.testing.assert_close(*states)
