"""The meta device, inference mode, saved-tensor hooks and the profiler."""

import pytest
import torch
from support.layer_kinds import KINDS, gradients, loss, make, results, sequences
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyorder


def penalty_gradients(module, forward=loss):
    x = sequences().requires_grad_()
    (slope,) = torch.autograd.grad(forward(module, x), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(module.parameters()), allow_unused=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_built_on_the_meta_device_gives_shapes_and_then_takes_real_weights(kind):
    real, x = make(kind), sequences()
    with torch.device("meta"):
        module = KINDS[kind]()
    shapes = [*results(module, x.to("meta")), *gradients(module, x.to("meta"))]
    expected = [*results(real, x), *gradients(real, x)]
    assert [(t.shape, t.dtype, t.is_meta) for t in shapes] == [(t.shape, t.dtype, True) for t in expected]
    module.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert_close([*results(module, x), *gradients(module, x)], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_inference_mode_saves_nothing_and_leaves_the_layer_trainable(kind):
    module, x = make(kind), sequences()
    with torch.inference_mode():
        report = anyorder.explain(results, module, x.clone())
        made_inside = results(make(kind), x)
    assert {(launch.backend, launch.saved) for launch in report.launches} == {("cpu", ())}
    assert_close(report.result, results(module, x))
    assert_close(made_inside, report.result)
    assert_close(gradients(module, x), gradients(make(kind), x))


@pytest.mark.parametrize("kind", KINDS)
def test_saved_tensor_hooks_hold_all_that_the_backward_reads(kind):
    module, x, shelf = make(kind), sequences(), []

    def pack(tensor):
        shelf.append(tensor.detach().clone())
        return len(shelf) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, shelf.__getitem__):
        report = anyorder.explain(loss, module, x)
    saved = {shape for launch in report.launches for shape in launch.saved}
    assert saved <= {tuple(tensor.shape) for tensor in shelf}
    expected = gradients(module, x)
    for tensor in (x, *module.parameters()):
        tensor.data.fill_(torch.nan)
    assert_close(torch.autograd.grad(report.result, list(module.parameters())), expected)


@pytest.mark.parametrize("kind", ["LSTM", "SRUCell", "MinGRU"])
def test_a_penalty_under_checkpointing_and_save_on_cpu(kind):
    module = make(kind)
    expected = penalty_gradients(module)
    assert_close(penalty_gradients(module, lambda *a: checkpoint(loss, *a, use_reentrant=False)), expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(penalty_gradients(module), expected)


def test_the_profiler_shows_each_launch_by_backend_and_order():
    module = make("LSTM")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        report = anyorder.explain(penalty_gradients, module)
    names = [event.name for event in profile.events() if event.name.startswith("anyorder")]
    assert names == [f"anyorder: cpu scan, order {launch.order}" for launch in report.launches]
    assert "anyorder: cpu scan, order 2" in names


def test_no_range_is_opened_without_a_profiler(monkeypatch):
    opened = []
    monkeypatch.setattr(torch.profiler, "record_function", opened.append)
    assert anyorder.explain(gradients, make("LSTM"), sequences()).launches
    assert not opened
