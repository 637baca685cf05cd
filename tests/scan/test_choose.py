"""`choose` merges the two sides of a branch, and the side that is not taken has no derivative."""

import contextlib
import math

import pytest
import torch
from support.steps import assert_same_derivatives, loop, randn

import anyorder
from anyorder._lowering.operators import choose
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, unchecked
from anyorder._tracing.recording.recorder import as_one_call

FLAGS = torch.tensor([True, False, False, True, False, True, True])


def merged(flag, first, second):
    return recorded(flag, first(), second())


def recorded(flag, a, b):
    return as_one_call(choose, flag, a, b)


def branched(flag, first, second):
    return first() if flag else second()


@pytest.fixture(autouse=True)
def steps_may_choose(monkeypatch):
    monkeypatch.setitem(PYTHON_FUNCTIONS, (__name__, "recorded"), unchecked)


def missing_values(pick, w):
    def step(h, given):
        x, seen = given
        h = pick(seen, lambda: torch.tanh((h * x) @ w), lambda: 0.9 * h * h)
        return h, h

    return step


def roots(pick, w):
    def step(h, given):
        x, seen = given
        return pick(seen, lambda: (x @ w.square()).sqrt() * h, lambda: h.sin()), h

    return step


def without_a_carry(pick, w):
    def step(h, given):
        x, seen = given
        return h, pick(seen, lambda: (x @ w.square()).log(), lambda: w[0].expand_as(x) ** 2)

    return step


def nested(pick, w):
    def step(h, given):
        x, seen = given

        def inner():
            return pick(h.sum() > 0, lambda: h.sum().sqrt() * x, lambda: (-h.sum()).log() * (x @ w))

        h = pick(seen, inner, lambda: -h)
        return h, h

    return step


def weights(pick, w):
    def step(h, given):
        return torch.tanh(h @ pick(given[1], lambda: w, lambda: w.T * 2)), h

    return step


def complex_values(pick, w):
    def step(h, given):
        x, seen = given
        z = pick(seen, lambda: torch.complex(h, x @ w).exp(), lambda: torch.complex(h, h))
        return z.imag, z.real

    return step


@pytest.mark.parametrize(
    ("backend", "dtype", "chunk_steps"),
    [("eager", torch.float64, None), ("eager", torch.float64, 2), ("cpu", torch.float32, None)],
)
@pytest.mark.parametrize("make", [missing_values, roots, without_a_carry, nested, weights, complex_values])
def test_derivatives_are_those_of_the_branch(make, backend, dtype, chunk_steps):
    h, w = randn(2, 3, dtype=dtype), randn(3, 3, dtype=dtype, scale=0.5)
    x = torch.where(FLAGS[:, None, None], torch.rand(7, 2, 3, dtype=dtype) + 0.5, math.nan).requires_grad_()
    expected = loop(make(branched, w), h, (x, FLAGS))
    with (
        anyorder.backend(backend),
        anyorder.recompute(chunk_steps) if chunk_steps else contextlib.nullcontext(),
    ):
        actual = anyorder.scan(make(merged, w), h, (x, FLAGS))
    assert all(y.isfinite().all() for y in expected)
    assert_same_derivatives(actual, expected, [h, w, x], order=3 if backend == "eager" else 1)


@pytest.mark.parametrize("make", [missing_values, roots, without_a_carry])
def test_forward_mode_over_reverse_mode(make):
    h, w = randn(2, 3).detach(), randn(3, 3).detach()
    x = torch.where(FLAGS[:, None, None], torch.rand(7, 2, 3, dtype=torch.float64) + 0.5, math.nan)

    def hessian(run, pick):
        return torch.func.hessian(lambda w: run(make(pick, w), h, (x, FLAGS))[1].square().sum())(w)

    with anyorder.backend("eager"):
        torch.testing.assert_close(hessian(anyorder.scan, merged), hessian(loop, branched))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_other_dtypes(dtype):
    def step(pick):
        return lambda h, given: (pick(given[1], lambda: given[0], lambda: h), h)

    h, x = torch.zeros(2, 3, dtype=dtype), torch.randint(3, (7, 2, 3)).to(dtype)
    with anyorder.backend("eager"):
        torch.testing.assert_close(
            anyorder.scan(step(merged), h, (x, FLAGS)), loop(step(branched), h, (x, FLAGS))
        )
