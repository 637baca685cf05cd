"""`revert` leaves nothing of anyorder in a model, and changes nothing else about it."""

import copy
import io
import pickle

import pytest
import torch
from support.layer_loops import BATCH, HIDDEN, INPUT, STEPS
from support.nesting import assert_close, randn, score
from torch.nn.utils import parametrizations, parametrize

import anyorder
from anyorder import nn

pytestmark = pytest.mark.filterwarnings("error:anyorder.revert")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = torch.nn.LSTM(INPUT, HIDDEN, 2), torch.nn.GRUCell(HIDDEN, HIDDEN)

    def forward(self, x):
        h = None
        for step in self.layer(x)[0]:
            h = self.cell(step, h)
        return h


def classes(model):
    return [type(module) for module in model.modules()]


def test_convert_and_fuse_are_undone():
    model, x = Model().double(), randn(STEPS, BATCH, INPUT)
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert anyorder.revert(anyorder.fuse(anyorder.convert(model))) is model
    assert classes(model) == classes(original)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert vars(model.layer).keys() == vars(original.layer).keys()
    assert b"anyorder" not in pickle.dumps(model)
    assert torch.equal(model(x), original(x))
    score(model(x)).backward()
    assert all(parameter.grad is not None for parameter in parameters)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_tools_that_match_classes_take_a_model_that_has_run():
    model, x, file = Model(), torch.randn(STEPS, BATCH, INPUT), io.BytesIO()
    original = copy.deepcopy(model)
    with torch.no_grad():
        anyorder.fuse(anyorder.convert(model))(x)
        model.cell(torch.ones(BATCH, HIDDEN))
    torch.save(anyorder.revert(model), file)
    file.seek(0)
    with torch.serialization.safe_globals(classes(original)):
        assert torch.equal(torch.load(file)(x), original(x))
    ours, theirs = map(torch.ao.quantization.quantize_dynamic, (model, original))
    assert classes(ours) == classes(theirs) != classes(original)
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_a_module_that_was_built_as_ours(kind):
    module = getattr(nn, kind)(INPUT, HIDDEN).double()
    x = randn(BATCH, INPUT)
    with anyorder.backend("eager"):
        expected = module(x)
    assert type(anyorder.revert(module)) is getattr(torch.nn, kind)
    assert_close(module(x), expected)


@pytest.mark.parametrize("order", ["pf", "fp", "pfq"])
def test_parametrizations_are_kept(order):
    layer, x = nn.GRU(INPUT, HIDDEN).double(), randn(STEPS, BATCH, INPUT)
    changes = {
        "p": lambda: parametrizations.weight_norm(layer, "weight_hh_l0"),
        "q": lambda: parametrizations.weight_norm(layer, "weight_ih_l0"),
        "f": lambda: anyorder.fuse(layer),
    }
    with anyorder.backend("eager"):
        expected = layer(x)
    for change in order:
        changes[change]()
    anyorder.revert(layer)
    assert parametrize.type_before_parametrizations(layer) is torch.nn.GRU
    assert_close(copy.deepcopy(layer)(x), expected)
    score(layer(x)).backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


@pytest.mark.filterwarnings("ignore:::sru")
def test_the_sru_package(sru):
    stack, x = sru.SRU(6, 3, layer_norm=True), torch.randn(STEPS, BATCH, 6)
    before, expected = classes(stack), stack(x)
    assert classes(anyorder.revert(anyorder.convert(stack))) == before
    assert_close(stack(x), expected)


def test_what_has_no_stock_class_is_left_and_named():
    class Mine(nn.GRU):
        pass

    model = torch.nn.ModuleDict({"sru": nn.SRU(2, 2), "mine": Mine(2, 2), "plain": nn.RNN(2, 2)})
    with pytest.warns(UserWarning, match=r": sru \(SRU\), since [a-z ]+; mine \(Mine\), since.*derived"):
        anyorder.revert(model)
    assert [type(module) for module in model.values()] == [nn.SRU, Mine, torch.nn.RNN]
    with pytest.raises(TypeError, match=r"model.*Module.*dict"):
        anyorder.revert({})
