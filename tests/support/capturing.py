"""Models for the tests of compilers and exporters, and a comparison with the eager result."""

import torch
import torch.nn.functional as F
from support.layer_kinds import KINDS, WIDTH
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import anyorder


class Calls(nn.Module):
    """A function of a sequence and some weights, as a module. `w` is square, so only values show a swap."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.cell = anyorder.nn.GRUCell(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(self, x)


class Masked(nn.Module):
    """Gives a layer lengths and resets that depend on its input."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, lengths=(x[..., 0] > -0.5).sum(0), reset=x[..., 1] > 0.5)


def reflected(m, x):
    def step(h, x):
        h = torch.tanh(h @ m.w + (m.w @ x.T).T) / (2 + m.w[0].abs()) - (m.w[1] - h) * 0.25
        return h, 1 - h

    return anyorder.scan(step, x[0].cos(), x)


def modules_and_trees(m, x):
    def step(state, x):
        h = m.cell(m.norm(m.linear(x["a"])), state["h"])
        product = anyorder.cumprod(h.sigmoid(), -1, exclusive=True)
        return {"h": h, "sum": state["sum"] + x["b"].sum(-1)}, (h * product, None)

    init = {"h": x.new_zeros(x.shape[1], WIDTH), "sum": x.new_zeros(x.shape[1])}
    return anyorder.scan(step, init, {"a": x, "b": x.sin()}, reverse=True)


def sizes_and_rows(m, x):
    steps, batch = x.shape[:2]
    context = x.mean(0) @ m.w

    def step(h, _):
        heads = (h + context).view(batch, 2, -1).softmax(-1)
        h = heads.reshape(h.shape[0], -1) + torch.ones(batch, WIDTH) / steps + h / h.size(0)
        return h, F.gelu(h)

    return anyorder.scan(step, x[0], steps=steps)


def nested(m, x):
    def step(h, x):
        h, _ = anyorder.scan(lambda h, _: (torch.tanh(h @ m.w + x), None), h, steps=2)
        return h, h

    return anyorder.scan(step, x[0], x)


def unbatched(m, x):
    return anyorder.scan(lambda h, x: (torch.tanh(m.w @ h + x), h), x[0, 0], x[:, 1], batched=False)


def exact_scans(m, x):
    x = x @ m.w
    last_axis = anyorder.cumprod(x, -1, exclusive=True).view(-1)
    return last_axis, anyorder.linear_scan(0.9, x, 0, init=x[0]), anyorder.allocation_weights(x.sigmoid())


STEPS = (reflected, modules_and_trees, sizes_and_rows, nested, unbatched, exact_scans)
MODELS = {
    **{kind: make for kind, make in KINDS.items() if not kind.endswith(("NCell", "UCell", "MCell"))},
    "RNNCell": lambda: OneStep(KINDS["RNNCell"]()),
    "GRUCell": lambda: OneStep(KINDS["GRUCell"]()),
    "LSTMCell": lambda: OneStep(KINDS["LSTMCell"]()),
    "masked LSTM": lambda: Masked(anyorder.nn.LSTM(WIDTH, 5, bidirectional=True, proj_size=2)),
    "masked SRU": lambda: Masked(anyorder.nn.SRU(WIDTH, 5, 1, bidirectional=True)),
    "masked MinGRU": lambda: Masked(anyorder.nn.MinGRU(WIDTH, WIDTH)),
    "DNC": lambda: anyorder.nn.DNC(WIDTH, 4, memory_slots=4, slot_size=2, read_heads=1),
    **{function.__name__: lambda function=function: Calls(function) for function in STEPS},
}


class OneStep(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x[1], self.cell(x[0]))


def model(name):
    torch.manual_seed(0)
    return MODELS[name]()


def sequence(steps, batch):
    return torch.randn(steps, batch, WIDTH, generator=torch.Generator().manual_seed(steps)).requires_grad_()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def values_and_gradients(function, x, weights):
    values = tensors_in(function(x))
    loss = sum(value.sin().sum() for value in values)
    return values, torch.autograd.grad(loss, [x, *weights], allow_unused=True, materialize_grads=True)


def assert_same_as_eager(captured, module, x, weights=None):
    """Values and gradients agree, and kernels gave both."""
    actual = anyorder.explain(values_and_gradients, captured, x, weights or list(module.parameters()))
    assert_close(actual.result, values_and_gradients(module, x, module.parameters()), rtol=1e-4, atol=1e-5)
    assert {launch.order for launch in actual.launches} == {0, 1}
    assert {launch.backend for launch in actual.launches} == {"cpu"}
