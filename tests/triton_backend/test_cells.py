"""Every built-in cell, and a user's own, against a float64 loop on the CPU."""

import copy

import pytest
import torch
from support.bodies import derivatives
from support.layer_loops import KINDS, loop, make_layer, perturbed, srupp_loop, weights_of
from support.machine import FULL_LENGTH, only_in_full
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_leaves

import anyorder
from anyorder import nn

STEPS, INPUT, HIDDEN, LENGTHS = 3, 5, 6, [2, 3, 1]
VARIANTS = {
    "LayerNormLSTM": {},
    "LayerNormGRU": {},
    "IndRNN": {},
    "MinGRU": {},
    "sLSTM": {"num_heads": 2},
}


def on_triton(function, *args):
    with anyorder.backend("triton"):
        report = anyorder.explain(function, *args)
    assert {launch.backend for launch in report.launches} == {"triton"}
    return report.result


def assert_near(found, expected, dtype):
    tolerance = {torch.float64: 1e-10, torch.float32: 1e-4}.get(dtype, 5 * torch.finfo(dtype).eps)
    for got, want in zip(found, expected, strict=True):
        assert got.dtype is dtype
        bound = tolerance * (1 + want.abs().max().item())
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=bound)


def cell_loop(layer, weights, x):
    """A one-layer `Recurrent`, by calling its cells."""
    outputs, finals = [], []
    for direction, cell in enumerate(layer.cells):
        own = {name: weights[f"cells.{direction}.{name}"] for name in weights_of(cell)}
        state, ys = cell.initial_state(x.shape[1]), []
        for x_t in x.flip(0) if direction else x:
            state = functional_call(cell, own, (x_t, state))
            ys.append(tree_leaves(state)[0])
        outputs.append(torch.stack(ys[::-1] if direction else ys))
        finals.append(tree_leaves(state))
    return torch.cat(outputs, -1), [torch.stack(member) for member in zip(*finals, strict=True)]


def assert_layer_matches(layer, reference, device, dtype, order=2):
    """On rows of different lengths with NaN in the padding, each of which the loop takes alone."""
    names, twin = list(weights_of(layer)), copy.deepcopy(layer).to(device, dtype)
    x = torch.randn(STEPS, len(LENGTHS), layer.input_size, dtype=torch.float64)
    for row, length in enumerate(LENGTHS):
        x[length:, row] = torch.nan

    def fused(operands):
        weights = dict(zip(names, operands[1:], strict=True))
        return tree_leaves(functional_call(twin, weights, operands[0], {"lengths": LENGTHS}))

    def row_by_row(operands):
        weights, rows = dict(zip(names, operands[1:], strict=True)), []
        for row, length in enumerate(LENGTHS):
            y, *state = tree_leaves(reference(layer, weights, operands[0][:length, row : row + 1]))
            rows.append([torch.nn.functional.pad(y, (0, 0, 0, 0, 0, STEPS - length)), *state])
        return [torch.cat(parts, 1) for parts in zip(*rows, strict=True)]

    operands = [x, *weights_of(layer).values()]
    found = on_triton(derivatives, fused, [t.to(device, dtype) for t in operands], order)
    assert_near(found, derivatives(row_by_row, operands, order), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *only_in_full(torch.float64)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_layers_to_second_order(kind, dtype, device):
    layer = perturbed(make_layer(kind, input_size=INPUT, hidden_size=19, bidirectional=True))
    assert_layer_matches(layer, loop, device, dtype)


@pytest.mark.parametrize("kind", VARIANTS)
def test_variants_to_second_order(kind, device):
    both_ways = FULL_LENGTH or kind not in ("LayerNormLSTM", "sLSTM")  # The slowest to interpret.
    layer = getattr(nn, kind)(INPUT, HIDDEN, bidirectional=both_ways, dtype=torch.float64, **VARIANTS[kind])
    assert_layer_matches(perturbed(layer), cell_loop, device, torch.float32)


@pytest.mark.parametrize("kind", ["GRU", "SRU", *only_in_full("LSTM")])
def test_third_order(kind, device):
    layer = perturbed(make_layer(kind, input_size=HIDDEN, hidden_size=HIDDEN))
    assert_layer_matches(layer, loop, device, torch.float64, order=3)


@pytest.mark.parametrize("kind", ["LSTM", "LayerNormGRU", "sLSTM", *only_in_full("GRU", "LayerNormLSTM")])
def test_cells_too_wide_for_the_chip(kind, device, small_chip):
    if kind in VARIANTS:
        layer, reference = getattr(nn, kind)(INPUT, HIDDEN, dtype=torch.float64, **VARIANTS[kind]), cell_loop
    else:
        layer = make_layer(kind, input_size=INPUT, hidden_size=HIDDEN, bidirectional=FULL_LENGTH)
        reference = loop
    assert_layer_matches(perturbed(layer), reference, device, torch.float32)


@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
def test_single_cell_calls(kind, device):
    stock = getattr(torch.nn, kind)(INPUT, HIDDEN, dtype=torch.float64)
    ours, names = getattr(nn, kind)(INPUT, HIDDEN), list(weights_of(stock))
    operands = [torch.randn(3, INPUT, dtype=torch.float64), *stock.parameters()]

    def twice(cell):
        def run(operands):
            weights, x = dict(zip(names, operands[1:], strict=True)), operands[0]
            return tree_leaves(functional_call(cell, weights, (x, functional_call(cell, weights, x))))

        return run

    found = on_triton(derivatives, twice(ours), [x.to(device, torch.float32) for x in operands], 2)
    assert_near(found, derivatives(twice(stock), operands, 2), torch.float32)


def test_sru_with_attention(device):
    layer = perturbed(nn.SRUpp(INPUT, HIDDEN, 4, num_layers=1, num_heads=2).double())
    twin, x = copy.deepcopy(layer).to(device), torch.randn(STEPS, 2, INPUT, dtype=torch.float64)
    found = on_triton(derivatives, lambda xs: twin(*xs)[:2], [x.to(device)], 2)
    assert_near(
        found, derivatives(lambda xs: srupp_loop(layer, weights_of(layer), *xs), [x], 2), torch.float64
    )


def test_a_users_attention_decoder(device):
    """Its sums over slots and features are too many to write out, so PyTorch does them between kernels."""

    def decode(run):
        def function(operands):
            memory, weight, h = operands

            def step(h, _):
                attention = (memory * h[:, None]).sum(-1).softmax(-1)
                h = torch.tanh((attention[..., None] * memory).sum(1) @ weight + h)
                return h, attention

            return run(step, h)

        return function

    def plain(step, h):
        ys = []
        for _ in range(STEPS):
            h, y = step(h, None)
            ys.append(y)
        return h, torch.stack(ys)

    operands = [torch.randn(shape, dtype=torch.float64) / 2 for shape in [(2, 9, 11), (11, 11), (2, 11)]]
    fused = decode(lambda step, h: anyorder.scan(step, h, steps=STEPS))
    found = on_triton(derivatives, fused, [x.to(device) for x in operands], 2)
    assert_near(found, derivatives(decode(plain), operands, 2), torch.float64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_keep_a_float32_state(dtype, device):
    """A state in the half type would stop growing at once, since each term is below its last digit."""
    terms = torch.full((64, 1), torch.finfo(dtype).eps / 4, dtype=dtype, device=device)
    sums = on_triton(lambda: anyorder.linear_scan(1.0, terms, 0, init=1.0))
    assert sums.dtype is dtype and sums[-1].item() == 1 + 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_layers(dtype, device):
    layer = make_layer("RNN", dtype, INPUT, HIDDEN).double()
    assert_layer_matches(layer, loop, device, dtype, order=1)


def test_under_torch_compile(device, small_chip):
    """On a GPU this asks for Inductor's CUDA graphs, which take three calls to come into use."""
    layer, x = make_layer("RNN", input_size=INPUT, hidden_size=HIDDEN), torch.randn(5, 2, INPUT).double()
    twin = copy.deepcopy(layer).to(device)
    options, calls = (
        ({"mode": "reduce-overhead"}, 3) if device.type == "cuda" else ({"backend": "aot_eager"}, 1)
    )
    expected = torch.autograd.grad(loop(layer, weights_of(layer), x)[0].sin().sum(), list(layer.parameters()))
    with torch._dynamo.config.patch(allow_rnn=True):
        loss = torch.compile(lambda x: twin(x)[0].sin().sum(), fullgraph=True, **options)
        for _ in range(calls):
            found = on_triton(lambda: torch.autograd.grad(loss(x.to(device)), list(twin.parameters())))
            assert_near(found, expected, torch.float64)


@pytest.mark.parametrize("wide", [False, True], ids=["persistent", "stepwise"])
def test_per_sample_gradients_of_an_ensemble(wide, device, request):
    if wide:
        request.getfixturevalue("small_chip")
    layer = make_layer("GRU", input_size=INPUT, hidden_size=HIDDEN)
    stacked = {name: torch.stack([w, w.flip(0)]).detach() for name, w in weights_of(layer).items()}
    xs = torch.randn(3, 5, 1, INPUT, dtype=torch.float64)

    def gradients(run, device):
        loss = grad(lambda weights, x: run(layer, weights, x)[0].sin().sum())
        weights = {name: w.to(device) for name, w in stacked.items()}
        return vmap(vmap(loss, (None, 0)), (0, None))(weights, xs.to(device)).values()

    assert_near(on_triton(gradients, functional_call, device), gradients(loop, "cpu"), torch.float64)
