"""Autocast and half-precision modules: torch.nn's dtypes outside, and float32 inside the kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.capturing import MODELS, model, sequence, tensors_in
from support.layer_kinds import WIDTH
from support.machine import only_in_full
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import anyorder

HALF = [torch.bfloat16, torch.float16]
STOCK = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"]


def dtypes(tree):
    return [tensor.dtype for tensor in tensors_in(tree)]


def penalty_gradients(module, x):
    """Also checks that kernels ran every order, in float32 at least."""

    def gradients():
        penalty = anyorder.r1_penalty(lambda x: tensors_in(module(x))[0].float().sin(), x, batch_dim=1)
        return torch.autograd.grad(penalty, list(module.parameters()), materialize_grads=True)

    report = anyorder.explain(gradients)
    assert {(launch.backend, launch.description[-7:]) for launch in report.launches} == {("cpu", "float32")}
    assert max(launch.order for launch in report.launches) == 2
    return report.result


def assert_near(actual, expected, dtype):
    """To within a few roundings of the whole, since single elements may cancel."""
    actual, expected = [torch.cat([t.float().flatten() for t in tensors]) for tensors in (actual, expected)]
    assert (actual - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [None, torch.float32, torch.bfloat16])
def test_autocast_gives_torch_nns_dtypes_and_rounds_only_the_results(kind, input_dtype, state_dtype):
    stock, is_cell = getattr(torch.nn, kind)(WIDTH, WIDTH), kind.endswith("Cell")
    ours = anyorder.convert(copy.deepcopy(stock))
    x = (sequence(4, 3)[0] if is_cell else sequence(4, 3)).to(input_dtype)
    state = stock(x.float()) if is_cell else stock(x.float())[1]
    hx = None if state_dtype is None else tree_map(lambda member: member.to(state_dtype), state)
    exact = stock(x.float(), None if hx is None else tree_map(torch.Tensor.float, hx))
    with torch.autocast("cpu"), anyorder.backend("cpu"):
        actual = ours(x, hx)
        if kind != "LSTM":
            assert dtypes(actual) == dtypes(stock(x, hx))
        else:  # torch.nn's narrows through oneDNN, which cannot do so on every processor.
            assert dtypes(actual) == [torch.bfloat16] * 3
    for got, wanted in zip(tensors_in(actual), tensors_in(exact), strict=True):
        assert_close(got.float(), wanted, rtol=torch.finfo(got.dtype).eps / 2, atol=1e-6)


def test_autocast_leaves_float64_alone():
    layer = model("RNN").double()
    with torch.autocast("cpu"):
        assert dtypes(layer(sequence(4, 3).double())) == [torch.float64] * 2


@pytest.mark.parametrize("name", ["LSTM", "GRUCell", "SRU", "SRUpp", "masked MinGRU", "sLSTM", "reflected"])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_a_penalty_under_autocast(name, input_dtype):
    module, x = model(name), sequence(4, 3).bfloat16()
    with torch.autocast("cpu"):
        actual = penalty_gradients(module, x.to(input_dtype))
    assert set(dtypes(actual)) == {torch.float32}
    assert_near(actual, penalty_gradients(module, x.float()), torch.bfloat16)


@pytest.mark.parametrize("name", ["LSTM", "GRUCell", "SRU", "masked MinGRU", "sLSTM", "reflected"])
@pytest.mark.parametrize("dtype", HALF)
def test_a_penalty_on_a_half_precision_module(name, dtype):
    module, x = model(name).to(dtype), sequence(4, 3).to(dtype)
    actual = penalty_gradients(module, x)
    assert set(dtypes([actual, module(x)])) == {dtype}
    assert_near(actual, penalty_gradients(module.float(), x.float()), dtype)


@pytest.mark.parametrize("dtype", HALF)
def test_state_and_sums_are_float32(dtype):
    """Counting in either dtype would stop short of 4096."""
    layer = anyorder.nn.RNN(1, 1, nonlinearity="relu", bias=False, dtype=dtype)
    for weight in layer.parameters():
        torch.nn.init.ones_(weight)
    _, count = layer(torch.ones(4096, 1, 1, dtype=dtype))
    assert count == 4096
    assert torch.autograd.grad(count, layer.weight_ih_l0)[0] == 4096


def test_python_numbers_are_not_rounded():
    b = torch.ones(1000, dtype=torch.bfloat16)
    expected = torch.tensor((1 - 0.999**1000) / 0.001, dtype=torch.bfloat16)
    assert_close(anyorder.linear_scan(0.999, b, 0)[-1], expected)
    assert_close(anyorder.scan(lambda h, x: (0.999 * h + x, None), b[0] * 0, b, batched=False)[0], expected)


def test_scans_outputs_have_the_plain_loops_dtypes():
    linear, cell = torch.nn.Linear(WIDTH, WIDTH), anyorder.nn.RNNCell(WIDTH, WIDTH)

    def step(h, x):
        new = cell(x, h)
        with torch.autocast("cpu", enabled=False):
            wide = linear(h)
        return new, (new, linear(x), F.relu(linear(x)) + h, wide, torch.addmm(h, x, linear.weight))

    x = sequence(4, 3)
    with torch.autocast("cpu"), anyorder.backend("cpu"):
        final, ys = anyorder.scan(step, x[0], x)
        assert dtypes(ys) == dtypes(step(x[0], x[0])[1])
    assert final.dtype is torch.float32


@pytest.mark.parametrize("name", MODELS)
def test_every_model_takes_a_narrow_input_under_autocast(name):
    module, x = model(name), sequence(4, 3).bfloat16()
    with torch.no_grad():
        expected = tensors_in(module(x.float()))[:1]
        with torch.autocast("cpu"), anyorder.backend("cpu"):
            assert_near(tensors_in(module(x))[:1], expected, torch.bfloat16)


@pytest.mark.parametrize("name", ["LSTM", "reflected", *only_in_full("MinGRU", "LayerNormGRU")])
def test_autocast_under_compile(name):
    module, x = model(name), sequence(4, 3)
    with torch.autocast("cpu"):
        assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x), module(x))
