"""`convert` changes how a model computes, and nothing else about it."""

import copy
import pickle

import pytest
import torch
from support.layer_loops import BATCH, HIDDEN, INPUT, STEPS, perturbed
from support.machine import needs_torchscript
from support.nesting import assert_close, assert_same_derivatives, fused, randn, score
from torch.nn import utils

import anyorder
from anyorder import nn

pytestmark = pytest.mark.filterwarnings("error:anyorder.convert")


class Initialised(torch.nn.GRU):
    def reset_parameters(self):
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.1)


class Doubled(torch.nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


class Explicit(torch.nn.GRU):
    def forward(self, x):
        return torch.nn.GRU.forward(self, 2 * x)


class WeightDropped(torch.nn.LSTM):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.raw = self._parameters.pop("weight_hh_l0")

    def forward(self, x):
        self.weight_hh_l0 = self.raw * (self.raw > -0.2)
        return super().forward(x)


class Residual(Doubled):
    def forward(self, x):
        output, h = super().forward(x)
        return output + x[..., :1], h


class Squashed(torch.nn.RNNCell):
    def forward(self, x):
        return super().forward(input=x[0].type(torch.float64)).sin()


def assert_converts(module, x):
    original = copy.deepcopy(module)
    assert anyorder.convert(module) is module
    assert_same_derivatives(
        lambda: module(x), [x, *module.parameters()], lambda: original(x), [x, *original.parameters()]
    )
    original.load_state_dict(module.state_dict())


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_stock_modules(kind):
    module = getattr(torch.nn, kind)(INPUT, HIDDEN).double()
    assert_converts(module, randn(BATCH, INPUT) if "Cell" in kind else randn(STEPS, BATCH, INPUT))
    assert type(module) is getattr(nn, kind)


@pytest.mark.filterwarnings("ignore:::sru")
def test_the_sru_package(sru):
    x = randn(STEPS, BATCH, 6)
    stack = perturbed(sru.SRU(6, 3, layer_norm=True, proj_input_to_hidden_first=True).double())
    cell = sru.SRUCell(6, 3, custom_m=torch.nn.Linear(6, 12)).double()
    for module in (stack, cell):
        assert_converts(module, x)
    assert [type(module) for module in (stack, *stack.rnn_lst, cell)] == [nn.SRU, *[nn.SRUCell] * 3]
    assert type(stack.rnn_lst[0].layer_norm) is type(nn.SRUCell(2, 2, layer_norm=True).layer_norm)

    class Mine(sru.SRUCell):
        pass

    with pytest.warns(UserWarning, match=r"Mine.*subclass of sru\.SRUCell"):
        assert type(anyorder.convert(Mine(6, 3))) is Mine


def test_optimizers_ties_modes_and_hooks_survive():
    first, second = [torch.nn.GRU(INPUT, HIDDEN).double() for _ in range(2)]
    second.weight_hh_l0 = first.weight_hh_l0
    second.bias_hh_l0.requires_grad_(False)
    model = torch.nn.ModuleDict({"a": first, "deep": torch.nn.ModuleList([second.eval(), first])})
    optimizer, calls = torch.optim.SGD(model.parameters(), 0.1), []
    handle = first.register_forward_hook(lambda module, *_: calls.append(module))
    parameters, before = list(model.parameters()), first.weight_hh_l0.detach().clone()
    random_state = torch.get_rng_state()

    anyorder.convert(anyorder.convert(model))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [(type(m), m.training) for m in model["deep"]] == [(nn.GRU, False), (nn.GRU, True)]
    assert not second.bias_hh_l0.requires_grad
    x = randn(STEPS, BATCH, INPUT)
    score(fused(model["a"], x)).backward()
    optimizer.step()
    assert not torch.equal(second.weight_hh_l0, before)
    handle.remove()
    first(x)
    assert calls == [first]


def test_a_parametrization_is_kept_and_can_be_removed():
    module = utils.parametrizations.weight_norm(torch.nn.GRU(INPUT, HIDDEN).double(), "weight_hh_l0")
    x = randn(STEPS, BATCH, INPUT)
    expected = module(x)
    anyorder.convert(module)
    assert_close(fused(copy.deepcopy(module), x), expected)
    utils.parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert type(module) is nn.GRU
    assert_close(fused(module, x), expected)


def test_a_subclass_with_the_stock_forward_keeps_its_methods():
    module, x = Initialised(INPUT, HIDDEN).double(), randn(STEPS, BATCH, INPUT)
    assert_converts(module, x)
    for other in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(other, nn.GRU)
        assert type(other).reset_parameters is Initialised.reset_parameters
        assert_close(fused(other, x), module(x))


@pytest.mark.parametrize("cls", [Doubled, WeightDropped, Residual, Squashed])
def test_a_subclass_that_calls_the_stock_forward(cls):
    module, x = cls(INPUT, HIDDEN).double(), randn(STEPS, BATCH, INPUT)
    assert_converts(module, x)
    with torch.no_grad():
        expected = module(x)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(fused(other, x), expected)
        assert type(anyorder.revert(other)) is cls
        assert_close(other(x), expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_what_cannot_be_swapped_is_left_and_named():
    patched = torch.nn.GRUCell(2, 2)
    patched.forward = lambda x: x
    model = torch.nn.ModuleDict(
        {
            "own": Explicit(2, 2),
            "patched": patched,
            "scripted": torch.jit.script(torch.nn.GRUCell(2, 2)),
            "plain": torch.nn.RNN(2, 2),
        }
    )
    classes = [type(module) for module in model.values()]
    with pytest.warns(
        UserWarning, match=r"own \(Explicit\).*own forward.*patched.*replaced.*scripted.*TorchScript"
    ):
        anyorder.convert(model)
    assert [type(module) for module in model.values()] == [*classes[:3], nn.RNN]


def test_needs_a_module():
    with pytest.raises(TypeError, match=r"model.*Module.*dict"):
        anyorder.convert({})


def test_a_subclass_that_changes_states_on_their_way_through_forward_is_left():
    class Halving(torch.nn.GRU):
        def permute_hidden(self, hx, permutation):
            return super().permute_hidden(hx, permutation) / 2

    with pytest.warns(UserWarning, match="its own permute_hidden"):
        assert type(anyorder.convert(Halving(2, 3))) is Halving


def binarise(layer, *_):
    layer._flat_weights = [weight.sign() for weight in layer._flat_weights]


def subclass(**members):
    return type("Mine", (torch.nn.LSTM,), members)(INPUT, HIDDEN)


def changed(change):
    layer = torch.nn.LSTM(INPUT, HIDDEN)
    change(layer)
    return layer


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LSTM(INPUT, HIDDEN)

    def forward(self, x):
        self.layer._flat_weights[1] = self.layer.weight_hh_l0.sign()
        return self.layer(x)


class Final(torch.nn.LSTM):
    def __init_subclass__(cls):
        raise TypeError("final")


class ByExactClass(torch.nn.LSTM):
    def forward(self, x):
        return super(type(self), self).forward(2 * x)


class ByHelper(torch.nn.LSTM):
    def forward(self, x):
        binarise(self)
        return super().forward(x)


def use_one_bias_twice(layer):
    layer._flat_weights_names[2:] = ["bias_ih_l0", "bias_ih_l0"]
    layer.double().float()


LEFT = {
    "own _update_flat_weights": lambda: subclass(_update_flat_weights=binarise),
    "own check_input": lambda: subclass(check_input=lambda self, x, _: x.clamp_(0, 1)),
    "own flatten_parameters": lambda: subclass(flatten_parameters=lambda self: self.bias_hh_l0.data.zero_()),
    "permute_hidden has been replaced": lambda: changed(
        lambda layer: setattr(layer, "permute_hidden", lambda hx, _: (hx[0] + 1, hx[1]))
    ),
    "binarise may change": lambda: changed(lambda layer: layer.register_forward_pre_hook(binarise)),
    "may change its _flat_weights": lambda: subclass(compress=binarise),
    "the module's exact class": lambda: ByExactClass(INPUT, HIDDEN),
    "since binarise may change": lambda: ByHelper(INPUT, HIDDEN),
    "Holder.forward may change": Holder,
    "are not its parameters": lambda: changed(binarise),
    "not the usual ones": lambda: changed(use_one_bias_twice),
    "_opacus clashes": lambda: changed(lambda layer: setattr(layer, "_opacus", torch.nn.Identity())),
    "cannot be derived": lambda: Final(INPUT, HIDDEN),
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_layer_that_might_compute_something_else_is_left(reason):
    with torch.random.fork_rng(devices=[]):
        twin = LEFT[reason]()
    model, x = LEFT[reason](), torch.randn(STEPS, BATCH, INPUT)
    expected = twin(x)
    with pytest.warns(UserWarning, match=reason):
        anyorder.convert(model)
    assert not any(isinstance(module, nn.LSTM) for module in model.modules())
    torch.testing.assert_close(model(x), expected)


def test_a_patch_of_the_original_class_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.nn.GRUCell, "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="forward has been replaced"):
        assert type(anyorder.convert(torch.nn.GRUCell(2, 3))) is torch.nn.GRUCell


def test_harmless_attributes_and_patches_do_not_stop_conversion():
    layer = subclass(_run=None).double()
    layer._weights, layer.mode, layer.flatten_parameters = ["weight_hh_l0"], "GRU", lambda: None
    assert_converts(layer, randn(STEPS, BATCH, INPUT))
    assert isinstance(layer, nn.LSTM)


def test_a_cell_whose_inputs_were_pruned():
    cell = torch.nn.GRUCell(INPUT + 1, HIDDEN).double()
    cell.weight_ih = torch.nn.Parameter(cell.weight_ih[:, 1:])
    assert_converts(cell, randn(BATCH, INPUT))


@pytest.mark.filterwarnings("ignore:::sru")
@pytest.mark.parametrize("name", ["batch_first", "compute_UV"])
def test_an_sru_with_a_clashing_attribute_or_a_patched_cell_is_left(sru, name):
    stack = sru.SRU(6, 6)
    setattr(stack if name == "batch_first" else stack.rnn_lst[1], name, True)
    with pytest.warns(UserWarning, match=name):
        assert type(anyorder.convert(stack)) is sru.SRU
