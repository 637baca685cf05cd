"""A call that looks like an earlier one skips its checks. Whatever has changed since must still be seen."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map

import anyorder
from anyorder.nn import _cells, _layers

LAYERS = {
    "RNN": {},
    "GRU": {"num_layers": 2, "batch_first": True, "bias": False},
    "LSTM": {"num_layers": 2, "bidirectional": True, "proj_size": 3},
}


def pair(name, dtype=torch.float64, **options):
    stock = getattr(torch.nn, name)(4, 5, dtype=dtype, **options)
    return anyorder.convert(copy.deepcopy(stock)), stock


def leaves(results):
    return [results] if isinstance(results, torch.Tensor) else [x for part in results for x in leaves(part)]


def assert_same(ours, stock, *args):
    found = []
    for module in (ours, stock):
        results = leaves(module(*args))
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        found.append((results, torch.autograd.grad(sum(y.square().sum() for y in results), weights)))
    torch.testing.assert_close(*found)


def warm(name, dtype=torch.float64, **options):
    ours, stock = pair(name, dtype, **options)
    x = torch.randn((2, 4) if "Cell" in name else (3, 2, 4), dtype=dtype)
    with torch.no_grad():
        state = stock(x) if "Cell" in name else stock(x)[1]
    ours(x, state)
    return ours, stock, x, state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*LAYERS, "RNNCell", "GRUCell", "LSTMCell"])
def test_a_repeat_skips_the_checks_and_gives_the_same(name, dtype):
    ours, stock, x, state = warm(name, dtype, **LAYERS.get(name, {}))
    with (
        mock.patch.object(_layers, "check_dtype", side_effect=AssertionError),
        mock.patch.object(_cells, "check_dtype", side_effect=AssertionError),
        anyorder.backend("cpu"),
    ):
        assert_same(ours, stock, torch.randn_like(x), state)


@pytest.mark.parametrize("name", ["RNNCell", "LSTMCell"])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_a_cell_repeats_with_no_state_and_with_no_batch(name, rows):
    ours, stock = pair(name, bias=False)
    x = torch.randn(*rows, 4, dtype=torch.float64)
    state = tree_map(torch.Tensor.detach, ours(x))
    ours(x, state)
    with mock.patch.object(_cells, "check_dtype", side_effect=AssertionError):
        assert_same(ours, stock, x + 1)
        assert_same(ours, stock, x + 1, state)


def test_a_repeat_starts_from_zero_and_drops_out_as_the_first_call_does():
    layer, x = anyorder.nn.LSTM(4, 5, 2, dropout=0.5), torch.randn(3, 2, 4)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(layer(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    stock = torch.nn.LSTM(4, 5, 2)
    stock.load_state_dict(layer.state_dict())
    assert_same(layer.eval(), stock, x)


CHANGES = {
    "values": lambda module, name: getattr(module, name).data.mul_(2),
    "parameter": lambda module, name: setattr(module, name, torch.nn.Parameter(getattr(module, name) + 1)),
    "frozen": lambda module, name: getattr(module, name).requires_grad_(False),
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "normed": lambda module, name: parametrizations.weight_norm(module, name),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("name", "weight"), [("GRU", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_a_changed_weight_is_seen(name, weight, change):
    ours, stock, x, state = warm(name)
    for module in (ours, stock):
        CHANGES[change](module, weight)
    for _ in range(2):
        assert_same(ours, stock, x, state)


def halved_in_training(module):
    weight = module._parameters["weight_hh"]
    return weight / 2 if module.training else weight


class ByGetattr(torch.nn.GRUCell):
    def __getattr__(self, name):
        found = super().__getattr__(name)
        return halved_in_training(self) if name == "weight_hh" else found


def by_property():
    cell = torch.nn.GRUCell(4, 5)
    cell.__class__ = type("ByProperty", (torch.nn.GRUCell,), {"weight_hh": property(halved_in_training)})
    return cell


def by_patch():
    def patch(module, _):
        vars(module).update({"weight_hh": halved_in_training(module)} if module.training else {})

    cell = torch.nn.GRUCell(4, 5)
    cell.register_forward_pre_hook(patch)
    return cell


@pytest.mark.parametrize("make", [lambda: ByGetattr(4, 5), by_property, by_patch])
def test_a_weight_that_is_the_parameter_only_in_eval_mode(make):
    stock, x, state = make(), torch.randn(2, 4), torch.randn(2, 5)
    ours = anyorder.convert(copy.deepcopy(stock))
    assert isinstance(ours, anyorder.nn.GRUCell)
    for training in (False, True):
        assert_same(ours.train(training), stock.train(training), x, state)


def test_changed_settings_are_seen():
    ours, stock, x, state = warm("RNNCell")
    ours.nonlinearity = stock.nonlinearity = "relu"
    assert_same(ours, stock, x, state)
    ours.bias_ih = stock.bias_ih = None
    assert_same(ours, stock, x, state)
    ours, stock, x, _ = warm("RNN")
    ours(x)
    ours.batch_first = stock.batch_first = True
    assert_same(ours, stock, x)


@pytest.mark.parametrize("name", ["RNN", "RNNCell"])
def test_bad_input_and_autocast_are_seen(name):
    ours, stock, x, state = warm(name, torch.float32)
    with pytest.raises(RuntimeError, match="hx: expected shape"):
        ours(x, state[..., :1, :])
    with torch.autocast("cpu"):
        assert leaves(ours(x, state))[0].dtype is leaves(stock(x, state))[0].dtype is torch.bfloat16
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        ours(x, state)


@pytest.mark.parametrize("name", ["GRU", "GRUCell"])
def test_a_module_that_was_called_alone_is_still_fused_in_a_step(name):
    ours, stock = pair(name)
    xs, h = torch.randn(3, 2, 4, dtype=torch.float64), torch.randn(2, 5, dtype=torch.float64)

    def step(module, h, x):
        return (module(x[None], h[None])[1][0] if name == "GRU" else module(x, h)), None

    step(ours, h, xs[0])
    with anyorder.backend("cpu"):
        final, _ = anyorder.scan(lambda h, x: step(ours, h, x), h, xs)
    for x in xs:
        h, _ = step(stock, h, x)
    torch.testing.assert_close(final, h)
