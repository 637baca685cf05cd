"""A warm call of `scan` replays what its step read, and records nothing."""

import dataclasses
import gc
import threading
import types
import warnings
import weakref

import pytest
import torch
from support.steps import loop
from torch import nn

import anyorder
from anyorder._bridge.faults import Fault
from anyorder._loops import running
from anyorder._tracing.cache import checking_hits
from anyorder._tracing.host import Host
from anyorder._tracing.replaying.registers import Registers

T, B, H = 3, 2, 4


@pytest.fixture
def recordings(monkeypatch):
    made, recording = [], Host.recording
    monkeypatch.setattr(Host, "recording", lambda host: made.append(None) or recording(host))
    return made


def arguments():
    return torch.randn(B, H, requires_grad=True), torch.randn(T, B, H)


def assert_as_loop(step, weights=()):
    init, xs = arguments()
    found = []
    for run in (anyorder.scan, loop):
        final, ys = run(step, init, xs)
        found.append([final, ys, *torch.autograd.grad(final.sum() + ys.sum(), [init, *weights])])
    torch.testing.assert_close(*found)


def stepping(module):
    def step(h, x):
        h = torch.tanh(module(h) + x)
        return h, h

    return step


class Spike(torch.autograd.Function):
    slope, scale = 2.0, torch.ones(H)

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * Spike.scale.exp() / (1 + Spike.slope * ctx.saved_tensors[0].abs())


class Spiking(nn.Linear):
    def forward(self, h):
        return Spike.apply(super().forward(h))


class Descending(nn.Linear):
    def forward(self, h):
        return torch.func.grad(lambda h: nn.Linear.forward(self, h).tanh().sum())(h)


class Sampling(nn.Linear):
    def forward(self, h):
        return torch.distributions.Normal(super().forward(h), 1.0).log_prob(h) / 10


class Calling(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, h):
        state = self.cell(h.sin())
        return state[0] if isinstance(state, tuple) else state


MODULES = {
    "GRUCell": lambda: Calling(nn.GRUCell(H, H)),
    "our LSTMCell": lambda: Calling(anyorder.nn.LSTMCell(H, H)),
    "Sequential": lambda: nn.Sequential(nn.Linear(H, H), nn.LayerNorm(H), nn.GELU()),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(H, H)),
    "Function": lambda: Spiking(H, H),
    "inner gradient": lambda: Descending(H, H),
    "distribution": lambda: Sampling(H, H),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_new_closure_is_not_recorded_again_after_an_update(name, recordings):
    module = MODULES[name]()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    with anyorder.backend("eager"):
        for call in range(3):
            recordings.clear()
            assert_as_loop(stepping(module), list(module.parameters()))
            assert bool(recordings) == (call == 0)
            for weight in module.parameters():
                weight.grad = torch.randn_like(weight)
            optimizer.step()


def test_another_model_length_and_rate_share_a_recording(recordings):
    for steps, rate in [(3, 0.1), (5, 0.2), (9, 0.3)]:
        linear, xs = nn.Linear(H, H), torch.randn(steps, B, H)

        def step(h, x, linear=linear, rate=rate):
            return (1 - rate) * h + rate * linear(x), h

        with anyorder.backend("cpu"):
            torch.testing.assert_close(anyorder.scan(step, xs[0], xs), loop(step, xs[0], xs))
    assert len(recordings) == 1


def test_a_new_reset_state_is_used(recordings):
    step, (init, xs), reset = stepping(nn.Identity()), arguments(), torch.ones(T, B)
    for _ in range(2):
        state = torch.randn(B, H)
        with anyorder.backend("eager"):
            ys = anyorder.scan(step, init, xs, reset=reset, reset_state=state)[1]
        torch.testing.assert_close(ys, torch.tanh(state + xs))
    assert len(recordings) == 1


def test_a_warm_call_makes_the_checks_before_its_launch(recordings):
    def step(h, x):
        (slope,) = torch.autograd.grad((h.requires_grad_() * x).sin().sum(), h, create_graph=True)
        return h - slope, None

    for _ in range(2):
        init = torch.randn(B, H)
        with anyorder.backend("eager"):
            anyorder.scan(step, init, torch.randn(T, B, H))
        assert init.requires_grad
    assert len(recordings) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(Spike, "slope", 3.0),
        lambda patch: patch.setattr(Spike, "scale", torch.zeros(H)),
        lambda patch: Spike.scale.add_(1),
    ],
    ids=["a number", "a tensor", "a tensor's values"],
)
def test_a_warm_call_notices_a_backward_that_has_changed(change, recordings, monkeypatch):
    monkeypatch.setattr(Spike, "scale", torch.ones(H))
    step = stepping(Spiking(H, H))
    with anyorder.backend("eager"):
        final = [anyorder.scan(step, *arguments())[0] for _ in range(2)][1]
        assert len(recordings) == 1
        change(monkeypatch)
        with pytest.raises(RuntimeError, match=r"Spike\.backward reads something that has changed"):
            final.sum().backward()
        assert_as_loop(step)


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
def test_a_refusal_is_remembered_until_its_cause_is_gone(recordings):
    options = types.SimpleNamespace(branches=True)

    def step(h, x):
        return (h + x if not options.branches or h.sum() > 0 else h - x), None

    reports = [anyorder.explain(anyorder.scan, step, *arguments()) for _ in range(3)]
    assert len(recordings) == 1 and all("branches on" in each.launches[0].reason for each in reports)
    with anyorder.backend("eager"):
        with pytest.raises(RuntimeError, match="branches on"):
            anyorder.scan(step, *arguments())
        options.branches = False
        anyorder.scan(step, *arguments())


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
def test_a_step_that_counts_is_seldom_recorded_and_is_fused_once_it_stops(recordings):
    counter = types.SimpleNamespace(calls=0)

    def step(h, x):
        if counter.calls < 40 * T:
            counter.calls += 1
        return h + x, None

    routes = [anyorder.explain(anyorder.scan, step, *arguments()).launches[0].backend for _ in range(80)]
    assert counter.calls == 40 * T and len(recordings) < 6
    assert routes[:40] == ["loop"] * 40 and routes[-1] != "loop"


@dataclasses.dataclass
class Options:
    table: list


@pytest.mark.parametrize("is_refused", [False, True])
def test_an_entry_keeps_no_model_or_tensor_alive(is_refused):
    def run():
        model, scale = MODULES["parametrized"](), torch.rand(H, requires_grad=True)
        options, (init, xs) = Options([scale]), arguments()

        class Holder:
            held = model

            def step(self, h, x):
                h = Spike.apply(self.held(h) * options.table[0].exp()) + scale.mul(x)
                return (-h if is_refused and h.sum() > 0 else h), None

        for _ in range(2):
            anyorder.scan(Holder().step, init, xs)
        return list(map(weakref.ref, [model, scale, init, xs, options, *model.parameters()]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if is_refused else "error", anyorder.FallbackWarning)
        references = run()
    gc.collect()
    assert len(running._proofs) == 1 and not any(each() is not None for each in references)


def test_tensors_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        for _ in range(2):
            linear = nn.Linear(H, H)
            with anyorder.backend("eager"):
                anyorder.scan(stepping(lambda h, linear=linear: sum(map(linear, [h]))), *arguments())
            reference = weakref.ref(linear.weight)
            del linear
            assert reference() is None
    finally:
        gc.enable()


def test_threads_share_entries_and_get_their_own_weights():
    def work():
        for _ in range(10):
            step = stepping(nn.Linear(H, H))
            init, xs = arguments()
            agreed.append(
                torch.allclose(anyorder.scan(step, init, xs)[1], loop(step, init, xs)[1], atol=1e-5)
            )

    agreed, threads = [], [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 40


def test_a_stale_hit_is_caught_when_hits_are_checked(monkeypatch):
    monkeypatch.setattr(Registers, "_compare", lambda *args: None)
    with anyorder.backend("eager"), checking_hits(), pytest.raises(Fault, match="a recording gives"):
        for shift in (1, 2):
            anyorder.scan(lambda h, x, shift=shift: (h.roll(shift, 1), None), *arguments())


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
def test_a_refused_store_is_forgotten_once_it_changes_nothing():
    options = types.SimpleNamespace(gain=0.5)
    table = vars(options)

    def step(h, x):
        options.gain = 2
        return h * table["gain"] + x, h

    with checking_hits():
        account = anyorder.explain(anyorder.scan, step, *arguments())
    assert account.launches[-1].backend != "loop"
