"""PyTorch runs an accelerator's backward on a thread of that device's."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyorder


def loss_of(device):
    return anyorder.nn.IndRNN(4, 4, device=device)(torch.randn(5, 2, 4, device=device))[0].sum()


def test_the_mock_has_such_a_thread(device):
    loss, threads = loss_of(device), []
    loss.register_hook(lambda grad: threads.append(threading.get_ident()))
    loss.backward()
    assert threads not in ([], [threading.get_ident()])


def test_explain_sees_the_backward_of_an_earlier_forward(device):
    assert [launch.order for launch in anyorder.explain(loss_of(device).backward).launches] == [1]


def test_explain_sees_a_checkpoint_run_again(device):
    layer = anyorder.nn.IndRNN(4, 4, device=device)
    x = torch.randn(5, 2, 4, device=device, requires_grad=True)
    loss = checkpoint(lambda x: layer(x)[0].sum(), x, use_reentrant=True)
    assert [launch.order for launch in anyorder.explain(loss.backward).launches] == [0, 1]


def test_backend_reaches_the_backward_of_an_earlier_forward(device):
    loss = loss_of(device)
    with anyorder.backend("cpu"), pytest.raises(RuntimeError, match="is forced, but"):
        loss.backward()
    assert torch.autograd.is_multithreading_enabled()
