"""The layers that are built on `Recurrent`, against their published equations."""

import pytest
import torch
from support.layer_loops import BATCH, INPUT, STEPS, layer_norm, perturbed, weights_of
from support.nesting import (
    as_double,
    assert_close,
    assert_same_derivatives,
    derivatives,
    fused,
    leaves,
    randn,
)

from anyorder import nn

HIDDEN, HEADS = 15, 3


def normalised_products(w, x, h):
    return (
        layer_norm(x @ w["from_input.weight"].T, w, "input_norm."),
        layer_norm(h @ w["from_state.weight"].T, w, "state_norm."),
    )


def affine(w, x):
    return x @ w["from_input.weight"].T + w["from_input.bias"]


def layer_norm_lstm(w, x, h, c):
    i, f, g, o = sum(normalised_products(w, x, h)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * layer_norm(c, w, "cell_norm.").tanh(), c


def layer_norm_gru(w, x, h):
    a, b = normalised_products(w, x, h)
    r, z, _ = (a + b).sigmoid().chunk(3, -1)
    return ((1 - z) * (a[:, -HIDDEN:] + r * b[:, -HIDDEN:]).tanh() + z * h,)


def ind_rnn(w, x, h):
    return ((affine(w, x) + w["recurrent_weight"] * h).relu(),)


def s_lstm(w, x, h, c, n):
    """The form with no stabiliser, and with one block-diagonal matrix."""
    gates = affine(w, x) + h @ torch.block_diag(*w["recurrent_weight"])
    i, f, z, o = [gate.flatten(1) for gate in gates.view(len(x), HEADS, 4, -1).unbind(2)]
    c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
    return o.sigmoid() * c / n, c, n


def min_gru(w, x, h):
    z, candidate = affine(w, x).chunk(2, -1)
    return ((1 - z.sigmoid()) * h + z.sigmoid() * candidate,)


# The equations, and how many members of the state they take.
VARIANTS = {
    "LayerNormLSTM": (layer_norm_lstm, 2),
    "LayerNormGRU": (layer_norm_gru, 1),
    "IndRNN": (ind_rnn, 1),
    "sLSTM": (s_lstm, 3),
    "MinGRU": (min_gru, 1),
}


def make(name, **options):
    return getattr(nn, name)(INPUT, HIDDEN, **({"num_heads": HEADS} if name == "sLSTM" else {}), **options)


@pytest.mark.parametrize(("dtype", "order"), [(torch.float64, 2), (torch.float32, 1)])
@pytest.mark.parametrize("name", VARIANTS)
def test_equations(name, dtype, order):
    layer, x = perturbed(make(name, dtype=dtype)), randn(STEPS, BATCH, INPUT, dtype=dtype)
    weights, (step, members) = weights_of(layer.cells[0]), VARIANTS[name]
    x64, *weights64 = as_double([x, weights])

    def loop():
        state, outputs = [x64.new_zeros(BATCH, HIDDEN)] * members, []
        for x_t in x64:
            state = step(dict(zip(weights, weights64, strict=True)), x_t, *state)
            outputs.append(state[0])
        return torch.stack(outputs)

    assert_same_derivatives(lambda: layer(x)[0], [x, weights], loop, [x64, weights64], order)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_returned_state_continues_the_sequence(name):
    layer, x = make(name), torch.randn(STEPS, BATCH, INPUT)
    with torch.no_grad():
        first, state = layer(x[:2])
        rest, state = layer(x[2:], state)
        assert_close((torch.cat((first, rest)), state), layer(x))


def test_slstm_stays_finite_when_its_gates_are_huge():
    layer, x = make("sLSTM"), (1000 * torch.randn(STEPS, BATCH, INPUT)).requires_grad_()
    levels = derivatives(layer(x)[0], [x, weights_of(layer)], 1)
    assert all(tensor.isfinite().all() for tensor in leaves(levels))
    assert levels[0][0].abs().max() <= 1


@pytest.mark.parametrize("name", ["LayerNormLSTM", "LayerNormGRU", "sLSTM", "MinGRU"])
def test_regularisers_keep_the_output_bounded(name):
    layer, x = make(name, zoneout=0.1, recurrent_dropout=0.8), torch.randn(200, BATCH, INPUT)
    with torch.no_grad():
        assert fused(layer, x)[0].abs().max() < 20
        layer.zoneout = 0.0
        assert not torch.equal(layer(x)[0], layer(x)[0])


def test_bad_construction():
    with pytest.raises(ValueError, match=r"hidden_size.*num_heads, 4, got 15"):
        nn.sLSTM(INPUT, HIDDEN, num_heads=4)
    with pytest.raises(ValueError, match=r"nonlinearity.*'gelu'"):
        nn.IndRNN(INPUT, HIDDEN, nonlinearity="gelu")
