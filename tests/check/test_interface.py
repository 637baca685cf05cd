"""What is checked, what is left untouched, and what bad arguments get."""

import copy
import functools
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn

import anyorder


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.history, self.hidden = 0, [], torch.zeros(4)

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        noise = torch.rand(1, generator=self.generator) + random.random() + np.random.rand()
        self.hidden = torch.tanh(self.layers(x.mul_(2)) + self.hidden + noise).mean(0)
        return self.hidden * self.calls


def random_states(model):
    tensors = [torch.get_rng_state(), model.generator.get_state()]
    return [x.tolist() for x in tensors], random.getstate(), repr(np.random.get_state())


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), functools.partial], ids=range(4)
)
def test_everything_is_left_as_it_was(wrap):
    model, x = Stateful(), randn(5, 3)
    model.layers[0].weight.grad = grad = torch.ones(4, 3)
    state, parameters, before = copy.deepcopy(model.state_dict()), list(model.parameters()), x.clone()
    states = random_states(model)
    report = anyorder.check_gradients(wrap(model), x, reference=torch.float64)
    assert report.ok, report
    assert "layers.0.weight" in str(report)
    assert random_states(model) == states
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert parameters[0].grad is grad and (grad == 1).all() and all(p.grad is None for p in parameters[1:])
    assert (model.calls, model.history, model.hidden.any(), model.training) == (0, [], False, True)
    assert torch.equal(x, before) and not x.requires_grad


def test_an_error_in_the_function_is_raised_and_the_module_is_restored():
    model = nn.Linear(3, 4)
    weight = model.weight
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        anyorder.check_gradients(model, randn(2, 5))
    assert model.weight is weight


def test_names_come_from_the_signature_and_the_module():
    report = anyorder.check_gradients(
        nn.LSTMCell(2, 2, bias=False), (randn(2), (randn(2), randn(2))), order=1
    )
    assert report.names == ["input", "hx[0]", "hx[1]", "weight_ih", "weight_hh"]


def test_a_global_module_is_found_inside_a_comprehension_or_a_method():
    scope = {"model": nn.Linear(2, 2, bias=False)}
    exec("class Loss:\n def run(self, x): return [model(row) for row in x]", scope)
    assert anyorder.check_gradients(scope["Loss"]().run, randn(3, 2), order=1).names == ["x", "model.weight"]


def test_inputs_that_require_grad_are_the_only_ones_checked():
    report = anyorder.check_gradients(lambda x, y: x * y.detach(), (randn(3, requires_grad=True), randn(3)))
    assert report.ok
    assert report.notes == ["Not checked, as they do not require grad: y."]


def test_every_trainable_tensor_that_cannot_be_checked_is_named():
    weight, cut, unused, base = (randn(3, requires_grad=True) for _ in range(4))
    table, derived = {"deep": [[[[torch.nn.Linear(3, 3, bias=False)]]]]}, base * 2

    def function(x):
        own = torch.ones(3, requires_grad=True)
        return table["deep"][0][0][0][0](x * weight * cut.detach() * derived * own) if x.ndim else unused

    names = {"weight", "cut", "table['deep'][0][0][0][0].weight", "a Tensor of shape (3,)"}
    assert set(anyorder.check_gradients(function, randn(3)).outside) == names
    with pytest.warns(UserWarning, match="though they require grad: .*weight"):
        anyorder.assert_gradients(function, randn(3))
    assert weight.grad is None


def test_a_modules_trainable_buffers_and_attributes_are_checked():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * self.gain.detach() + self.shifts[0]

    module = Scaled()
    module.register_buffer("gain", randn(3, requires_grad=True))
    module.shifts = [randn(3, requires_grad=True)]
    report = anyorder.check_gradients(module, randn(3), order=1)
    assert report.names == ["x", "gain", "shifts[0]"]
    assert [finding.name for finding in report.findings] == ["gain"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mode):
    with mode():
        assert anyorder.check_gradients(torch.sin, randn(3)).ok


def test_assert_gradients_raises_the_report():
    anyorder.assert_gradients(torch.sin, randn(3))
    with pytest.raises(AssertionError, match="x: along a random direction") as raised:
        anyorder.assert_gradients(lambda x: x * x.detach(), randn(3))
    assert raised.value.args[0].findings[0].name == "x"


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "error", "words"),
    [
        (3, randn(2), {}, TypeError, "fn must be a function or module, not int"),
        (torch.sin, 2.0, {}, TypeError, "inputs must be a tensor.*not float"),
        (torch.sin, torch.arange(3), {}, ValueError, "inputs must hold a floating-point tensor"),
        (torch.argmax, randn(2), {}, ValueError, "fn must return a floating-point tensor"),
        (torch.sin, randn(2), {"order": 0}, ValueError, "order must be at least 1, not 0"),
        (torch.sin, randn(2), {"order": 1.5}, TypeError, "order must be an int, not float"),
        (torch.sin, randn(2), {"reference": 3}, TypeError, "reference must be a callable"),
        (
            torch.sin,
            randn(2),
            {"reference": torch.int32},
            ValueError,
            "floating-point dtype, not torch.int32",
        ),
        (
            torch.sin,
            randn(2),
            {"reference": "nowhere"},
            ValueError,
            "device that is available, not 'nowhere'",
        ),
        (nn.LazyLinear(2), randn(2), {}, ValueError, "'weight' has no shape yet"),
    ],
)
def test_bad_arguments(fn, inputs, options, error, words):
    with pytest.raises(error, match=words):
        anyorder.check_gradients(fn, inputs, **options)


def test_the_example_names_each_planted_fault():
    reports = runpy.run_path(Path(__file__).parents[2] / "examples" / "planted_faults.py")["main"]()
    assert [{(each.fault, each.name, each.order) for each in report.findings} for report in reports] == [
        {("backward cannot be differentiated", name, 2) for name in ("x", "weight")},
        {("wrong value", "x", 1)},
        {("second backward differs", name, 1) for name in ("gate", "new", "hidden")},
        {("gradient cut from the graph", "usage", 1)},
    ]
