"""Second-order MAML, through `higher` and through clones made as learn2learn makes them."""

import copy

import higher
import pytest
import torch
from support.layer_kinds import KINDS, WIDTH, loss, make, sequences
from support.machine import only_in_full
from torch.testing import assert_close

import anyorder

# `_apply` on a clone warns, with stock layers too.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")

RATE, INNER_STEPS = 0.05, 2
SUPPORT, QUERY = sequences(1), sequences(2)
STOCK = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"]


def through_higher(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE)
    with higher.innerloop_ctx(module, optimizer, copy_initial_weights=False) as (learner, inner):
        for _ in range(INNER_STEPS):
            inner.step(loss(learner, SUPPORT))
        return loss(learner, QUERY)


def shallow_clone(module):
    """A new object with the same `__dict__`, whose parameters are clones and so no leaves."""
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _buffers=dict(module._buffers))
    clone._parameters = {name: p if p is None else p.clone() for name, p in module._parameters.items()}
    clone._modules = {name: m if m is None else shallow_clone(m) for name, m in module._modules.items()}
    return clone._apply(lambda tensor: tensor) if isinstance(clone, torch.nn.RNNBase) else clone


def through_clones(module):
    learner = shallow_clone(module)
    for _ in range(INNER_STEPS):
        weights = list(learner.parameters())
        slopes = torch.autograd.grad(loss(learner, SUPPORT), weights, create_graph=True)
        updated = {weight: weight - RATE * slope for weight, slope in zip(weights, slopes, strict=True)}
        for part in learner.modules():
            part._parameters.update({name: updated.get(p) for name, p in part._parameters.items()})
    return loss(learner, QUERY)


def through_functional_call(module):
    class Loss(torch.nn.Module):
        def forward(self, x):
            return loss(self.module, x)

    wrapper = Loss()
    wrapper.module = module
    weights = dict(wrapper.named_parameters())
    for _ in range(INNER_STEPS):
        value = torch.func.functional_call(wrapper, weights, SUPPORT)
        slopes = torch.autograd.grad(value, list(weights.values()), create_graph=True)
        weights = {name: w - RATE * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
    return torch.func.functional_call(wrapper, weights, QUERY)


def meta_gradients(adapt, module):
    return torch.autograd.grad(adapt(module), list(module.parameters()))


def assert_near(actual, expected):
    """In float32, where the inner steps magnify rounding: to 1e-4 of the largest gradient."""
    assert_close(actual, expected, rtol=0, atol=1e-4 * max(tensor.abs().max() for tensor in expected))


@pytest.mark.parametrize("adapt", [through_higher, through_clones])
@pytest.mark.parametrize("kind", STOCK)
def test_meta_gradients_equal_the_stock_layer_s(kind, adapt):
    ours = make(kind)
    depth = {} if kind.endswith("Cell") else {"num_layers": ours.num_layers}
    stock = getattr(torch.nn, kind)(WIDTH, WIDTH, **depth)
    stock.load_state_dict(ours.state_dict())
    loss(ours, SUPPORT)  # Whatever a first call might leave on the module is then copied too.
    report = anyorder.explain(meta_gradients, adapt, ours)
    assert {launch.backend for launch in report.launches} == {"cpu"}
    assert max(launch.order for launch in report.launches) == 2
    assert_near(report.result, meta_gradients(adapt, stock))


ONE_OF_EACH_FAMILY = ["SRU", "SRUpp", "Recurrent", "MinGRU", "DNC"]
REST = [kind for kind in KINDS if kind not in (*STOCK, *ONE_OF_EACH_FAMILY)]


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_FAMILY, *only_in_full(*REST)])
def test_meta_gradients_of_the_other_layers_equal_an_explicit_inner_loop(kind):
    module = make(kind)
    expected = meta_gradients(through_functional_call, copy.deepcopy(module))
    loss(module, SUPPORT)
    with anyorder.backend("cpu"):
        for adapt in (through_higher, through_clones):
            assert_near(meta_gradients(adapt, module), expected)
