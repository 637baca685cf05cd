"""A warm call copies nothing from the host, and a loop with guards waits once for a block of steps."""

import gc
import weakref

import pytest
import torch
from support.mock_device.comparing import assert_as_written, assert_equal, collect, with_gradients
from support.mock_device.traffic import capturing, counted

import anyorder
from anyorder._loops.operands import Call
from anyorder._tracing.cache import forget_all

RATE = torch.tensor(0.5)


def discounts(x):
    return collect(lambda h, t: h * 0.99**t, x)


def reads_and_writes_unevenly(x):
    h, out = x[0], torch.zeros_like(x)
    for t in range(len(x)):
        h = h.sin() + x[t * t % len(x)]
        out[t * 2 % 7] = h
    return out


def branches_on_the_index(x):
    return collect(lambda h, t: h.sin() if t % 3 else h * RATE, x)


def starts_from_a_number(x):
    return anyorder.scan(lambda h, x: (0.5 * h + x, h + x), 0.0, x)


def counts_in_its_carry(x):
    return anyorder.scan(lambda c, x: ((c[0] * c[1] + x, c[1] + 1), None), (x[0], 0), x)[0][0]


def reads_a_scalar_on_the_host(x):
    return anyorder.scan(lambda h, x: (RATE * h + x, h), x[0], x)


@pytest.mark.parametrize(
    "function",
    [
        discounts,
        reads_and_writes_unevenly,
        branches_on_the_index,
        starts_from_a_number,
        counts_in_its_carry,
        reads_a_scalar_on_the_host,
    ],
)
def test_a_warm_call_can_be_captured(function, device):
    x, fused = torch.randn(12, 3, 4, device=device, requires_grad=True), anyorder.fuse(function)
    with anyorder.backend("eager"):
        fused(x)
        with capturing():
            account = anyorder.explain(fused, x)
    assert account.launches
    assert_equal(account.result, function(x), 1e-5)


def test_a_step_that_samples_and_may_raise_can_be_captured(cuda):
    def run(x):
        torch.manual_seed(0)
        return anyorder.scan(lambda h, x: (h + x, h.softmax(-1).multinomial(1)), x[0], x)[1]

    x = torch.randn(12, 3, 4, device=cuda)
    expected = run(x)
    with capturing():
        found = run(x)
    assert_equal(found, expected, 0)


def test_a_scalar_on_the_host_has_its_gradient(device):
    def run(x, rate):
        return collect(lambda h, t: h * rate, x)

    assert_as_written(run, torch.randn(9, 3, 4, device=device), torch.tensor(0.5, requires_grad=True))


def test_numbers_that_were_uploaded_for_inference_serve_for_training(device):
    x = torch.randn(12, 3, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        assert_as_written(reads_and_writes_unevenly, x.detach())
    assert_as_written(reads_and_writes_unevenly, x)


def test_what_a_graph_reads_outlives_the_caches(cuda, monkeypatch):
    x, fused, read = torch.randn(12, 3, 4, device=cuda), anyorder.fuse(discounts), []

    def constant(*args, constant=Call.constant):
        read.append(weakref.ref(tensor := constant(*args)))
        return tensor

    with anyorder.backend("eager"):
        fused(x)
        monkeypatch.setattr(Call, "constant", constant)
        with capturing():
            fused(x)
    forget_all()
    gc.collect()
    assert read
    assert all(reference() is not None for reference in read)


def converges(x):
    h = x[0]
    while h.norm() > 0.05:
        h = 0.98 * h + 1e-4 * h.sin() * x[1]
    return h


def stops_early(x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = h + x[t].abs()
        ys.append(h.sin())
        if h.mean() > 150:
            break
    return torch.stack(ys)


def branches_on_its_input(x):
    h = x[0]
    for x_t in x[:, 0, 0]:
        h = h.sin() + (x_t.sqrt() if x_t > 0 else (-x_t).log())
    return h


GUARDED = [converges, stops_early, branches_on_its_input]


@pytest.mark.parametrize("function", GUARDED)
def test_the_host_waits_once_for_a_block_of_steps(function, device):
    x, fused = torch.randn(256, 3, 4, device=device), anyorder.fuse(function)
    with counted() as plain:
        expected = function(x)
    with anyorder.backend("eager"):
        fused(x)
        with counted() as warm:
            found = fused(x)
    assert_equal(found, expected, 1e-4)
    assert plain.reads > 150
    assert warm.reads <= 8  # Blocks double from 32 steps, and the first and last steps run as written.
    assert warm.blocking_uploads == 0


@pytest.mark.parametrize("function", GUARDED)
def test_guards_run_in_triton_kernels(function, cuda, triton):
    scale = {converges: 0.025, stops_early: 10, branches_on_its_input: 1}[function]
    x, fused = (scale * torch.randn(40, 3, 4, device=cuda)).requires_grad_(), anyorder.fuse(function)
    with counted() as plain:
        expected = function(x)
    with anyorder.backend("triton"):
        fused(x)
        with counted() as warm:
            account = anyorder.explain(fused, x)
        backward = anyorder.explain(with_gradients, account.result, [x])
    assert_equal(backward.result, with_gradients(expected, [x]), 1e-4)
    assert {launch.backend for launch in account.launches} == {"triton"}
    assert {(launch.backend, launch.order) for launch in backward.launches} == {("triton", 1)}
    assert warm.reads <= 6 < plain.reads / 2
