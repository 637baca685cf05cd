"""The printed account answers the user's questions first, and lists the kernel calls last."""

import inspect

import pytest
import torch

import anyorder


def three_loops(x):
    h = x[0]
    for x_t in x:  # Fused.
        h = torch.tanh(h + x_t)
    for t in range(len(x)):  # Refused.
        h = h + x[: t + 1].mean(0)  # Obstacle.
    for layer in torch.nn.Sequential(torch.nn.Tanh()):  # Layers.
        h = layer(h)
    return h


def over_a_generator(x):
    h = x[0]
    for x_t in (each * 2 for each in x):
        h = h.sin() + x_t
    return h


def place(mark):
    lines, first = inspect.getsourcelines(three_loops)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if f'# {mark}.' in line)}"


@pytest.mark.cpu_only
def test_loops_come_first_then_what_was_compiled_then_the_calls():
    x = torch.randn(60, 2, 3, requires_grad=True)
    with pytest.warns(anyorder.FallbackWarning):
        account = anyorder.explain(lambda: anyorder.fuse(three_loops)(x).sum().backward())
    lines = str(account).splitlines()
    assert lines[:5] == [
        "1 of 3 loops fused.",
        "Fused:",
        f"  {place('Fused')} in three_loops",
        "Not fused:",
        f"  {place('Refused')} in three_loops",
    ]
    assert lines[5].startswith("    Why: the step ")
    assert place("Obstacle") in lines[5]
    assert lines[6].startswith("    To fuse it: ")
    assert lines[7:11] == [
        "Left as written, with no warning:",
        f"  {place('Layers')} in three_loops: it is not over time",
        "Compiled for the CPU: the forward pass and derivatives of order 1.",
        "2 kernel calls:",
    ]
    assert len(lines) == 13


def test_a_remedy_that_only_the_warning_has_is_shown():
    with pytest.warns(anyorder.FallbackWarning):
        account = anyorder.explain(anyorder.fuse(over_a_generator), torch.randn(20, 3))
    assert str(account).count("To fuse it: run over a range, a tensor or a list") == 1


def test_a_scan_that_is_not_fused_is_told_of_once():
    def step(h, x):
        return h + x * h.sum().item(), None

    with pytest.warns(anyorder.FallbackWarning):
        account = anyorder.explain(anyorder.scan, step, torch.ones(2, 3), torch.ones(5, 2, 3))
    heading, _, why, remedy = str(account).splitlines()
    assert heading == "Not fused:"
    assert __file__ in why
    assert "torch.where" in remedy


def test_the_eager_backend_is_not_called_compiled():
    with anyorder.backend("eager"):
        account = anyorder.explain(anyorder.nn.RNN(2, 3), torch.randn(4, 2, 2))
    assert str(account).startswith("Not compiled, but run on the eager backend: the forward pass.\n")


def test_an_account_of_nothing():
    text = str(anyorder.explain(torch.ones, 1))
    assert text.startswith("No loop was found, and no kernel was called.")
    assert "anyorder.fuse" in text
