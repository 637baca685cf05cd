"""What autograd does with torch.nn's layers, it does with ours."""

import itertools

import pytest
import torch
from support.layer_loops import (
    BATCH,
    INPUT,
    KINDS,
    STEPS,
    loop,
    make_layer,
    random_state,
    stock_step,
    weights_of,
)
from support.nesting import assert_close, assert_same_derivatives, derivatives, fused, leaves, randn, score
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn import utils
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder import nn


@pytest.fixture(params=KINDS)
def layer(request):
    return make_layer(request.param)


@pytest.fixture
def x():
    return randn(STEPS, BATCH, INPUT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_unit_by_hand(dtype):
    rnn = nn.RNN(1, 1, nonlinearity="relu", bias=False, dtype=dtype)
    rnn.weight_ih_l0.data.fill_(2)
    rnn.weight_hh_l0.data.fill_(3)
    x, h = [torch.tensor(values, dtype=dtype, requires_grad=True) for values in ([[1], [4]], [[1]])]
    last = fused(rnn, x, h)[0][-1]
    gradients = torch.autograd.grad(last, [*rnn.parameters(), h, x])
    assert torch.cat([last, *[g.flatten() for g in gradients]]).tolist() == [23, 7, 8, 9, 6, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_backward_for_each_steps_loss(dtype):
    cell, head = nn.GRUCell(2, 2, dtype=dtype), torch.nn.Linear(2, 1, dtype=dtype)
    x, h0, weights = randn(2, 1, 2, dtype=dtype), randn(1, 2, dtype=dtype), weights_of(cell)
    first = fused(cell, x[0], h0)
    for h in (first, cell(x[1], first)):
        head(h).square().sum().backward(retain_graph=True)
    first, _ = stock_step("GRU", weights, x[0], h0)
    total = head(first).square().sum() + head(stock_step("GRU", weights, x[1], first)[0]).square().sum()
    arguments = [x, h0, *cell.parameters()]
    assert_close([argument.grad for argument in arguments], torch.autograd.grad(total, arguments))


@pytest.mark.parametrize("as_cell", [False, True])
def test_weights_gradient_of_the_input_gradient_at_every_length(as_cell):
    ours = (nn.RNNCell if as_cell else nn.RNN)(2, 2, dtype=torch.float64)
    stock = torch.nn.RNN(2, 2, dtype=torch.float64)
    utils.vector_to_parameters(utils.parameters_to_vector(ours.parameters()), stock.parameters())

    def second_order(module, x):
        (slope,) = torch.autograd.grad(outputs(module, x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), list(module.parameters()), materialize_grads=True)

    def outputs(module, x):
        if isinstance(module, torch.nn.RNN):
            return module(x)[0]
        states = [None]
        for x_t in x:
            states.append(module(x_t, states[-1]))
        return torch.stack(states[1:])

    for steps in range(1, 33):
        x = randn(steps, 2, 2)
        assert_close(fused(second_order, ours, x), second_order(stock, x))


def test_repeated_backward_overwrites_and_clones_nothing(layer, x):
    saved = []

    def remember(tensor):
        saved.append((tensor, tensor.detach().clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        y, _ = fused(layer, x)
    u, v = torch.randn_like(y), torch.randn_like(y)
    saved += [(tensor, tensor.detach().clone()) for tensor in (y, u, v)]
    with torch.profiler.profile() as profile:
        first, second, third = [
            torch.autograd.grad(y, [x, *layer.parameters()], cotangent, retain_graph=True)
            for cotangent in (u, v, u)
        ]
    assert all(map(torch.equal, first, third))
    assert not any(map(torch.equal, first, second))
    assert all(torch.equal(now, before) for now, before in saved)
    assert "aten::clone" not in {event.name for event in profile.events()}


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def step_two(tensor):
    return torch.stack((tensor, tensor), -1)[..., 1]


def stride_zero(tensor):
    return tensor[..., :1].expand_as(tensor)


@pytest.mark.parametrize("view", [transposed, step_two, stride_zero])
def test_strided_arguments_and_cotangents(layer, x, view):
    state = random_state(layer)

    def run(apply, strided):
        weights = {name: strided(weight) for name, weight in weights_of(layer).items()}
        y, _ = apply(
            weights, strided(x), tuple(map(strided, state)) if isinstance(state, tuple) else strided(state)
        )
        cotangent = strided(torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view_as(y))
        return y, torch.autograd.grad(
            y, [x, *leaves(state), *layer.parameters()], cotangent, create_graph=True
        )

    assert_same_derivatives(
        lambda: run(lambda weights, *arguments: functional_call(layer, weights, arguments), view),
        [x, state, weights_of(layer)],
        lambda: run(lambda *arguments: loop(layer, *arguments), lambda tensor: view(tensor).contiguous()),
        order=1,
    )


@pytest.mark.parametrize("kind", ["LSTM", "SRU"])
def test_any_subset_of_arguments_and_of_outputs(kind, x):
    layer = make_layer(kind)
    state, weights = random_state(layer), weights_of(layer)
    groups = [[x], leaves(state), list(layer.parameters())]
    subsets = [wanted for wanted in itertools.product([False, True], repeat=3) if any(wanted)]
    for wanted, output in zip(subsets, itertools.cycle([0, -1, 1])):
        for group, flag in zip(groups, wanted, strict=True):
            for tensor in group:
                tensor.requires_grad_(flag)
        arguments = [tensor for tensor in leaves(groups) if tensor.requires_grad]
        actual = fused(derivatives, leaves(layer(x, state))[output], arguments, 1)
        assert_close(actual, derivatives(leaves(loop(layer, weights, x, state))[output], arguments, 1))


def test_functional_call_with_zero_weights(layer, x):
    weights = {name: torch.zeros_like(weight) for name, weight in weights_of(layer).items()}
    assert not fused(functional_call, layer, weights, x)[0].any()
    assert layer(x)[0].all()


@pytest.mark.filterwarnings("error")
def test_meta_gradients_through_two_inner_steps(layer, x):
    def adapted_output(apply):
        fast = {name: weight.clone() for name, weight in weights_of(layer).items()}
        for _ in range(2):
            gradients = torch.autograd.grad(score(apply(fast)), list(fast.values()), create_graph=True)
            fast = {name: w - 0.01 * g for (name, w), g in zip(fast.items(), gradients, strict=True)}
        return apply(fast)

    assert_same_derivatives(
        lambda: adapted_output(lambda weights: functional_call(layer, weights, x)),
        weights_of(layer),
        lambda: adapted_output(lambda weights: loop(layer, weights, x)),
        order=1,
    )


def test_higher(layer, x):
    higher = pytest.importorskip("higher")
    weights = {name: 2 * weight for name, weight in weights_of(layer).items()}
    assert_close(higher.monkeypatch(layer)(x, params=list(weights.values())), loop(layer, weights, x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [
        utils.weight_norm,
        utils.spectral_norm,
        utils.parametrizations.weight_norm,
        utils.parametrizations.spectral_norm,
        utils.parametrizations.orthogonal,
    ],
)
@pytest.mark.parametrize("kind", ["GRU", "SRU"])
def test_training_a_reparametrized_matrix(kind, reparametrize, x):
    layer = make_layer(kind)
    names = list(weights_of(layer))
    owner, name = (layer.rnn_lst[0], "weight") if kind == "SRU" else (layer, "weight_hh_l0")
    reparametrize(owner, name)
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for _ in range(3):
        with (
            utils.parametrize.cached()
        ):  # Each reading of a spectral norm would take another power iteration.
            result = fused(layer, x)
            expected = loop(layer, {key: getattr(owner, key.split(".")[-1]) for key in names}, x)
        gradients = torch.autograd.grad(score(expected), list(layer.parameters()), retain_graph=True)
        optimizer.zero_grad()
        score(result).backward()
        assert_close([result, [weight.grad for weight in layer.parameters()]], [expected, gradients])
        optimizer.step()


@pytest.mark.parametrize("kind", ["LSTM", "SRU"])
def test_input_derivatives_in_eval_mode_with_frozen_weights(kind, x):
    layer = make_layer(kind, hidden_size=INPUT, num_layers=2, dropout=0.5).eval().requires_grad_(False)
    assert_same_derivatives(lambda: layer(x), [x], lambda: loop(layer, dict(layer.named_parameters()), x))


def test_outputs_may_be_changed_in_place(layer, x):
    def edited():
        return [output.mul_(2).relu_() for output in leaves(layer(x))]

    def expected():
        return [(2 * output).relu() for output in leaves(loop(layer, weights_of(layer), x))]

    assert_same_derivatives(edited, [x, weights_of(layer)], expected, order=1)
    assert not any(output.detach_().requires_grad for output in leaves(layer(x)))


def test_a_cells_state_may_be_changed_in_place(x):
    cell = nn.GRUCell(INPUT, INPUT, dtype=torch.float64)
    weights = weights_of(cell)
    assert_same_derivatives(
        lambda: cell(x[0], x[1]).relu_(),
        [x, weights],
        lambda: stock_step("GRU", weights, x[0], x[1])[0].relu(),
    )


def test_changing_a_weight_before_the_backward_is_an_error(layer, x):
    y, _ = layer(x)
    with torch.no_grad():
        next(layer.parameters()).mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


def test_activation_checkpointing(layer, x):
    weights = weights_of(layer)
    assert_same_derivatives(
        lambda: checkpoint(layer, x, use_reentrant=False), [x, weights], lambda: loop(layer, weights, x)
    )
    with anyorder.backend("cpu"):
        score(checkpoint(lambda x: layer(x)[0], x, use_reentrant=True)).backward()
    expected = derivatives(loop(layer, weights, x)[0], [x, weights], 1)[1]
    assert_close([tensor.grad for tensor in leaves([x, weights])], expected)


def test_forward_mode(layer, x):
    with forward_ad.dual_level():
        x, *values = [forward_ad.make_dual(t.detach(), torch.randn_like(t)) for t in [x, *layer.parameters()]]
        weights = dict(zip(weights_of(layer), values, strict=True))
        results = fused(functional_call, layer, weights, x), loop(layer, weights, x)
        assert_close(*[[tuple(forward_ad.unpack_dual(t)) for t in leaves(result)] for result in results])
