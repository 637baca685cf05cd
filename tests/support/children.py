"""Runs a check in another process."""

import multiprocessing
import warnings

import torch
from support.layer_loops import twins

import anyorder

PATIENCE_SECONDS = 300  # Only a hang takes this long.


def exit_code_of(function, method="fork"):
    child = multiprocessing.get_context(method).Process(target=function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        child.start()
    child.join(PATIENCE_SECONDS)
    child.kill()
    return child.exitcode


def check_lstm(width=19, steps=6, batch=5, backend="cpu"):
    """Values and gradients against torch.nn. Its tensors are too small for PyTorch to use threads."""
    generator = torch.Generator().manual_seed(width)
    ours, theirs = twins("LSTM", width)
    x = torch.randn(steps, batch, width, generator=generator, dtype=torch.float64, requires_grad=True)

    def results(layer):
        y, _ = layer(x)
        return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    report = anyorder.explain(results, ours)
    assert [launch.backend for launch in report.launches] == [backend] * 2
    torch.testing.assert_close(report.result, results(theirs))
