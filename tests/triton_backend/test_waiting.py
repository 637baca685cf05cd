"""A warm call never waits for the device."""

import contextlib

import pytest
import torch
from support.small_examples import small

import anyorder
from anyorder import nn
from anyorder._backends.triton import toolchain
from anyorder._bridge import choice, execute


@pytest.fixture
def remote(device, monkeypatch, fresh_kernels):
    """Without a GPU, tensors that have no values stand in: every read raises. No kernel runs on them."""
    if device.type == "cuda":
        return device
    monkeypatch.setattr(execute, "_META", None)
    monkeypatch.setitem(choice._USUAL, "meta", "triton")
    monkeypatch.setattr(toolchain, "toolchain_for", lambda device: toolchain.Interpreter())
    monkeypatch.setattr(toolchain.Interpreter, "build", lambda *args, **kwargs: lambda *args: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *args: False)  # It refuses such a device.
    return torch.device("meta")


@contextlib.contextmanager
def never_waiting(device):
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_warm_calls_do_not_wait(function, x):
    def train():
        function(x).sum().backward()
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    x.requires_grad_()
    train()
    with never_waiting(x.device):
        train()
        report = anyorder.explain(train)  # This takes a longer way.
    assert {launch.backend for launch in report.launches} - {"native"} == {"triton"}


@pytest.mark.parametrize(("kind", "width"), [("LSTM", 8), ("GRU", 300), ("SRU", 8)])
@pytest.mark.parametrize("where", ["host", "device"])
def test_layers_with_lengths(kind, width, where, remote):
    layer = getattr(nn, kind)(4, width, num_layers=1).to(remote)
    lengths = [5, 2] if where == "host" else torch.tensor([5, 2], device=remote)
    assert_warm_calls_do_not_wait(lambda x: layer(x, lengths=lengths)[0], torch.randn(5, 2, 4, device=remote))


def test_a_step_that_computes_a_weight_and_reads_numbers_from_the_host(remote):
    weight, rate = torch.randn(4, 4, device=remote, requires_grad=True), torch.tensor(0.5)

    def step(h, x):
        return torch.tanh(h @ (weight / weight.norm()) * rate + x * h.new_tensor([1, 2, 3, 4])), None

    assert_warm_calls_do_not_wait(
        lambda x: anyorder.scan(step, x[0], x)[0], torch.randn(3, 2, 4, device=remote)
    )


def test_a_scan_that_is_parallel_over_time(remote):
    assert_warm_calls_do_not_wait(lambda x: anyorder.cumprod(x, 0), torch.rand(600, 2, device=remote))


@pytest.mark.parametrize("name", ["delta-rule", "spiking", "crf"])
def test_examples(name, remote):
    model, x = small(name).build()
    assert_warm_calls_do_not_wait(model.to(remote), x.to(remote))


def test_a_wait_is_noticed(remote):
    with pytest.raises(RuntimeError, match=r"meta tensors|synchroniz"):
        assert_warm_calls_do_not_wait(lambda x: x * x.sum().item(), torch.ones(2, device=remote))
