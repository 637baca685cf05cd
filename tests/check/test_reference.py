"""`reference=`: another implementation, dtype or device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import anyorder


class OwnLinear(nn.Module):
    """The same weights under other names."""

    def __init__(self, linear):
        super().__init__()
        self.b, self.w = copy.deepcopy(linear.bias), copy.deepcopy(linear.weight)

    def forward(self, x):
        return x @ self.w.T + self.b


def differences(fn, inputs, reference):
    report = anyorder.check_gradients(fn, inputs, reference=reference)
    assert all(finding.fault == "differs from the reference" for finding in report.findings), report
    return {(finding.name, finding.order) for finding in report.findings}


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.float64,
        lambda model: torch.bfloat16,
        lambda model: "cpu",
        lambda model: torch.device("cpu"),
        lambda model: copy.deepcopy(model).double(),
        lambda model: lambda x: F.linear(x, model.weight, model.bias),
        OwnLinear,
    ],
)
def test_an_equal_reference_passes(make):
    model = nn.Linear(3, 4)
    report = anyorder.check_gradients(model, randn(2, 3), reference=make(model))
    assert report.ok and not report.notes, report


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_another_device():
    assert not differences(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh()), randn(5, 3), "cuda")


def test_float64_passes_with_kinks_and_gradients_that_are_only_rounding():
    model = nn.Sequential(nn.Linear(20, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 5))
    assert not differences(model, randn(100, 20), torch.float64)


def test_another_slope_at_a_kink_is_no_difference():
    assert not differences(torch.relu, torch.tensor([0.0, 1.0]), lambda x: x.clamp(min=0))


def test_outputs_that_differ():
    assert differences(F.gelu, randn(20).double(), nn.GELU("tanh")) == {("output", 0)}
    assert differences(torch.sin, randn(3), lambda x: x.sin().sum()) == {("output", 0)}


def test_gradients_that_differ():
    inputs = (randn(3), randn(3))
    assert differences(lambda x, y: x * y, inputs, lambda x, y: x * y.detach()) == {("y", 1)}


def test_second_derivatives_that_differ():
    def flat_square(x):
        return x.detach() * (2 * x - x.detach())

    assert differences(lambda x: x * x, randn(3), flat_square) == {("x", 2)}


def test_a_path_that_only_one_dtype_takes():
    assert differences(lambda x: x.sin() * x.dtype.itemsize, randn(3), torch.float64) == {("output", 0)}


def test_weights_that_were_not_copied_are_the_stated_cause():
    report = anyorder.check_gradients(nn.Linear(3, 4), randn(2, 3), reference=nn.Linear(3, 4))
    assert "load_state_dict" in report.findings[0].cause


def test_other_dropout_masks_are_compared_in_eval_mode():
    dropout = nn.Dropout()
    report = anyorder.check_gradients(
        nn.Dropout(), randn(5, 6), reference=lambda x: dropout(x.flip(0)).flip(0)
    )
    assert report.ok and "eval mode" in report.notes[0]
    assert differences(nn.Dropout(), randn(5, 6), lambda x: 2 * dropout(x)) == {("output", 0)}
    assert dropout.training
