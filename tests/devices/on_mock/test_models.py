"""The layers, the recurrences, loops with control flow and random programs, with autocast and without."""

import copy
import os
from collections import Counter
from functools import partial

import pytest
import torch
from fuse.test_control_flow import LOOPS, inputs
from support import layer_kinds
from support.mock_device.comparing import assert_as_written, assert_equal, with_gradients
from support.programs.loops.comparison import Precision, check
from support.small_examples import SIZES, small

import anyorder
from anyorder.bench._examples import as_plain_loop

SEEDS = range(int(os.environ.get("ANYORDER_MOCK_PROGRAMS", 24)))
SAMPLE = {"samples", "drops_a_sample"}
READ_FLOATS = {"logs_numbers", "while_an_error_is_large", "returns_on_data"}  # Those are float64.
AS_WRITTEN = {"cuda": SAMPLE, "mps": SAMPLE | READ_FLOATS}


def tolerance(autocast):
    return 0.03 if autocast else 1e-4


def two_orders(module, x):
    parameters = list(module.parameters())
    results = layer_kinds.results(module, x)
    first = torch.autograd.grad(results[0].float().square().sum(), parameters, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), parameters, materialize_grads=True)
    floats = [y for y in results if isinstance(y, torch.Tensor)]
    assert {y.device for y in floats} == {x.device}
    return [torch.cat([y.flatten().float().cpu() for y in each]) for each in (floats, first, second)]


@pytest.mark.parametrize("kind", layer_kinds.KINDS)
def test_a_layer_gives_what_it_does_on_the_cpu(kind, device, autocast):
    module, x = layer_kinds.make(kind), layer_kinds.sequences()
    with anyorder.backend("eager"):
        expected = two_orders(module, x)
    assert_equal(two_orders(copy.deepcopy(module).to(device), x.to(device)), expected, tolerance(autocast))


@pytest.mark.parametrize("kind", ["GRU", "IndRNN"])
def test_a_layer_in_triton_kernels(kind, cuda, triton, autocast):
    module, x = layer_kinds.make(kind), layer_kinds.sequences()
    with anyorder.backend("eager"):
        expected = layer_kinds.gradients(module, x)
    with anyorder.backend("triton"):
        found = layer_kinds.gradients(module.to(cuda), x.to(cuda))
    assert_equal(tuple(each.cpu() for each in found), expected, tolerance(autocast))


def test_a_sequence_that_is_too_long_for_cudnn_runs_as_a_scan(cuda, monkeypatch):
    monkeypatch.setattr("anyorder.nn._native.route._MOST_CUDNN_STEPS", 5)
    layer = anyorder.nn.GRU(2, 2, device=cuda)
    accounts = [anyorder.explain(layer, torch.randn(steps, 1, 2, device=cuda)) for steps in (5, 6)]
    assert [account.launches[0].backend for account in accounts] == ["native", "eager"]


@pytest.mark.parametrize("name", SIZES)
def test_a_recurrence(name, device, autocast):
    model, x = small(name).build()
    model, x = model.to(device), x.to(device)
    parameters = list(model.parameters())
    if autocast and name == "kalman":  # Its solve is given two dtypes.
        for run in (model, partial(as_plain_loop, model)):
            with pytest.raises(RuntimeError, match="same dtype"):
                run(x)
        return
    expected = with_gradients(as_plain_loop(model, x), parameters)
    with anyorder.backend("eager"):
        account = anyorder.explain(model, x)
    assert account.launches
    assert_equal(with_gradients(account.result, parameters), expected, tolerance(autocast))


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_control_flow(function, device, autocast):
    is_fused = function.__name__ not in AS_WRITTEN[device.type]
    with device:
        assert_as_written(function, *inputs(torch.float32), tolerance=1e-3, is_fused=is_fused)


def test_random_programs(device, autocast):
    precision = Precision(torch.float32, 0.05, 2e-3) if autocast else Precision(torch.float32, 1e-3, 1e-6)
    with device:
        verdicts = Counter(check(seed, is_simple=seed % 2, precision=precision) for seed in SEEDS)
    assert verdicts["fused"] > len(SEEDS) / 5
