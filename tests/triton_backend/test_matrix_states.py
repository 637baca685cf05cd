"""A state with many heads, channels or columns is split over programs, and the sequence stays one launch."""

import pytest
import torch
from support.bodies import derivatives
from support.machine import FULL_LENGTH

import anyorder
from anyorder._backends.triton.kernel import TritonKernel


def delta_rule(heads=2, keys=9, values=10):
    def step(S, inputs):
        q, k, v, alpha, beta = inputs
        S = alpha.sigmoid()[..., None, None] * S
        error = beta[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, S))
        S = S + k[..., :, None] * error[..., None, :]
        return S, torch.einsum("bhk,bhkv->bhv", q, S)

    inputs = [(heads, keys), (heads, keys), (heads, values), (heads,), (heads,)]
    return lambda: step, (heads, keys, values), inputs, []


def selective(channels=10, states=9):
    def make_step(A):
        def step(h, inputs):
            u, dt, B, C = inputs
            h = torch.exp(dt[..., None] * A) * h + torch.einsum("bd,bn->bdn", u, B)
            return h, torch.einsum("bdn,bn->bd", h, C)

        return step

    return make_step, (channels, states), [(channels,)] * 2 + [(states,)] * 2, [(channels, states)]


def plain(step, state, xs):
    ys = []
    for x in zip(*xs, strict=True):
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


@pytest.mark.parametrize("make", [delta_rule, selective])
def test_it_stays_on_chip_at_every_order(make, device, monkeypatch):
    make_step, state, inputs, weights = make()
    shapes = [(2, *state), *[(2, 2, *shape) for shape in inputs], *weights]
    operands = [torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes]

    def run(scan):
        return lambda xs: scan(make_step(*xs[1 + len(inputs) :]), xs[0], tuple(xs[1 : 1 + len(inputs)]))

    loops, call, order = [], TritonKernel.__call__, 2 if FULL_LENGTH else 1
    monkeypatch.setattr(
        TritonKernel, "__call__", lambda self, *x: loops.append(self.plan().loop) or call(self, *x)
    )
    with anyorder.backend("triton"):
        found = derivatives(run(anyorder.scan), [x.to(device) for x in operands], order)
    torch.testing.assert_close(found, derivatives(run(plain), operands, order), check_device=False)
    assert {type(loop).__name__ for loop in loops} == {"Parted"}
