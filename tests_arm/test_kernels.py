"""Layers, scans and every kind of op as Arm kernels, against plain loops. `make test-arm` runs this."""

import platform

import pytest
import torch
from support import dnc_loop, layer_loops
from support.bodies import BODIES, assert_matches_loop
from support.layer_loops import BATCH, INPUT, STEPS
from support.machine import forgetting_kernels, other_variants
from support.nesting import assert_same_derivatives, randn
from support.steps import assert_matches_loop as assert_step_matches_loop

import anyorder
from anyorder._backends.cpu.target import host


@pytest.fixture(autouse=True)
def on_arm():
    assert platform.machine() in ("aarch64", "arm64") and host().is_arm
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("GRU", {}), ("RNN", {}), ("SRU", {"layer_norm": True})]
)
def test_layers_to_second_order(kind, options):
    layer, x = layer_loops.make_layer(kind, num_layers=1, **options), randn(STEPS, BATCH, INPUT)
    weights = dict(layer.named_parameters()) | dict(layer.named_buffers())
    assert_same_derivatives(
        lambda: layer(x), [x, *layer.parameters()], lambda: layer_loops.loop(layer, weights, x)
    )


def test_a_layer_in_float32_with_lengths_on_threads():
    ours, theirs = layer_loops.twins("LSTM", 48, torch.float32)
    x, lengths = randn(12, 16, 48, dtype=torch.float32), torch.arange(16) % 12 + 1

    def stock():
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = theirs(packed)
        return torch.nn.utils.rnn.pad_packed_sequence(output)[0], state

    assert_same_derivatives(
        lambda: ours(x, lengths=lengths), [x, *ours.parameters()], stock, [x, *theirs.parameters()], order=1
    )


def test_the_dnc():
    model = dnc_loop.make()
    x = randn(3, 2, model.input_size)
    assert_same_derivatives(
        lambda: model(x)[0], [x, *model.parameters()], lambda: dnc_loop.loop(model, x)[0], order=1
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_users_step_with_products_lookups_solves_integers_and_sorts(dtype):
    table = randn(7, 4, dtype=dtype)

    def step(state, x):
        memory, count = state
        count = (3 * count + x.argmax(-1)) % 7
        read = (memory @ (x + table[count]).unsqueeze(-1)).tanh()
        solved = torch.linalg.solve(memory @ memory.mT + torch.eye(4, dtype=dtype), read)
        return (0.5 * memory + solved @ x.unsqueeze(-2), count), (solved.squeeze(-1).sort(-1).values, count)

    init = (randn(3, 4, 4, dtype=dtype), torch.arange(3))
    assert_step_matches_loop(step, init, randn(3, 3, 4, dtype=dtype), [table], order=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_and_the_c_library_with_rows_side_by_side(dtype):
    def step(h, x):
        smooth = (x.exp(), x.abs().log(), x.tanh(), x.sigmoid(), x.erf(), x.abs().rsqrt(), x.atan2(h))
        return h, (*smooth, x.sin(), x.cos(), x.fmod(h), x.abs().pow(h), x.round())

    x = torch.tensor([0.5, -2.5, 0.0, 1e-20, 30.0, -3e9, 7e20, torch.inf, torch.nan], dtype=dtype)[:, None]
    h = torch.full_like(x, 0.7)
    with anyorder.backend("cpu"), forgetting_kernels(), other_variants():
        _, results = anyorder.scan(step, h, x[None])
    torch.testing.assert_close([y[0] for y in results], step(h, x)[1], equal_nan=True)


def test_a_linear_scan():
    a, b = randn(9, 5), randn(9, 5)

    def plain():
        states = [b[0]]
        for factor, term in zip(a[1:], b[1:], strict=True):
            states.append(factor * states[-1] + term)
        return torch.stack(states)

    assert_same_derivatives(lambda: anyorder.linear_scan(a, b, dim=0), [a, b], plain)


@pytest.mark.parametrize("make", BODIES)
def test_bodies_that_use_every_op(make):
    assert_matches_loop(make(), "cpu", torch.float32, order=1)
