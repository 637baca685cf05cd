"""A step with an external memory, which uses sorting, per-row products and running products together."""

import pytest
import torch
from support.steps import assert_matches_loop, derivatives, randn

import anyorder

SLOTS, WIDTH = 5, 3


def memory_step(weight, strength):
    def step(state, x):
        memory, usage, links = state
        key, value, free, gate = (x @ weight).split([WIDTH, WIDTH, SLOTS, 1], -1)
        usage = usage * free.sigmoid()
        write = gate.sigmoid() * anyorder.allocation_weights(usage)
        memory = memory * (1 - write[..., None]) + torch.einsum("bn,bw->bnw", write, value)
        links = (links + write[:, :, None] * usage[:, None]) * (1 - torch.eye(SLOTS, dtype=x.dtype))
        lengths = (memory.square().sum(-1) + 1e-6).sqrt() * (key.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        read = (strength * (memory @ key[..., None]).squeeze(-1) / lengths).softmax(-1)
        return (memory, usage + write - usage * write, links), read[:, None] @ links @ memory

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_one_kernel_and_matches_the_loop(dtype):
    weight = randn(4, 2 * WIDTH + SLOTS + 1, dtype=dtype, scale=0.5)
    usage = torch.rand(3, SLOTS, dtype=dtype, requires_grad=True)
    init = (randn(3, SLOTS, WIDTH, dtype=dtype), usage, randn(3, SLOTS, SLOTS, dtype=dtype))
    assert_matches_loop(memory_step(weight, 2.0), init, randn(4, 3, 4, dtype=dtype), [weight])


def test_it_stays_finite_from_an_empty_memory_with_zero_keys():
    weight = randn(4, 2 * WIDTH + SLOTS + 1)
    init = [
        torch.zeros(3, *shape, dtype=torch.float64) for shape in [(SLOTS, WIDTH), (SLOTS,), (SLOTS, SLOTS)]
    ]
    xs = torch.zeros(50, 3, 4, dtype=torch.float64, requires_grad=True)
    with anyorder.backend("cpu"):
        result = anyorder.scan(memory_step(weight, 1e4), init, xs)
    assert all(x.isfinite().all() for level in derivatives(result, [xs, weight], 2) for x in level)
