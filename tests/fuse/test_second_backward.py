"""A second backward comes only to the tensors that it comes to in the loop as written."""

import contextlib
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyorder

WAYS = {
    "plain": (contextlib.nullcontext, lambda loop, *args: loop(*args)),
    "recompute": (lambda: anyorder.recompute(8), lambda loop, *args: loop(*args)),
    "checkpoint": (contextlib.nullcontext, lambda loop, *args: checkpoint(loop, *args, use_reentrant=False)),
}


def leaves(*shapes):
    return [(torch.randn(shape, dtype=torch.float64) / 2).requires_grad_() for shape in shapes]


def penalty(loss, x):
    return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def same(program, loop):
    def outcome(each):
        torch.manual_seed(0)
        return program(each)

    with anyorder.backend("eager"):
        account = anyorder.explain(outcome, anyorder.fuse(loop))
    torch.testing.assert_close(account.result, outcome(loop))
    assert account.launches


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.sin().sum()], ids=["linear", "curved"])
@pytest.mark.parametrize(("activation", "order"), [(torch.tanh, 2), (torch.relu, 2), (torch.tanh, 3)])
def test_hooks_that_clip_every_parameter(way, loss, activation, order):
    def critic(x, cell, head):
        h, ys = x[0], []
        for x_t in x:
            h = activation(cell(h) + x_t)
            ys.append(head(h))
        return torch.stack(ys)

    def program(loop):
        (x,), cell, head = leaves((24, 3, 4)), nn.Linear(4, 4).double(), nn.Linear(4, 1).double()
        parameters = [*cell.parameters(), *head.parameters()]
        for parameter in parameters:
            parameter.register_hook(lambda g: g.clamp(-1, 1))
        with way[0]():
            total = loss(way[1](loop, x, cell, head))
        for _ in range(order - 1):
            total = penalty(total, x)
        total.backward()
        return [parameter.grad for parameter in parameters]

    same(program, critic)


def test_the_start_of_a_total_keeps_its_graph_and_its_hook_is_not_called():
    def loop(x, w, total):
        h = x[0]
        for x_t in x:
            h = torch.tanh(h @ w + x_t)
            total = total + h.square().sum()
        return total

    def program(each):
        x, w, b = leaves((24, 3, 4), (4, 4), (4,))
        start, seen = b.square().sum(), []
        start.register_hook(seen.append)
        penalty(each(x, w, start), x).backward()
        found = [len(seen), b.grad, w.grad]
        start.backward()
        return [*found, b.grad]

    same(program, loop)


@pytest.mark.parametrize("length", [2, 5])
def test_starts_of_a_delay_line_that_are_off_the_path(length):
    def loop(x, w, starts):
        line = deque(starts, maxlen=length)
        for x_t in x:
            h = torch.tanh(line[0] @ w + x_t)
            line.append(h)
        return h

    def program(each):
        x, w, *starts = leaves((24, 3, 4), (4, 4), *[(3, 4)] * length)
        penalty(each(x, w, starts).sum(), x).backward()
        return [start.grad for start in starts]

    same(program, loop)
