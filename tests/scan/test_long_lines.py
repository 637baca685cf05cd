"""Picking and placing along a long axis, against the plain loop."""

import pytest
import torch
from support.nesting import assert_close, derivatives, fused, randn
from support.steps import loop

import anyorder

STEPS, BATCH, WIDTH = 3, 2, 75


@pytest.mark.parametrize(
    ("backend", "dtype"), [("cpu", torch.float32), ("cpu", torch.float64), ("eager", torch.float64)]
)
def test_the_last_of_several_writes_stays(backend, dtype):
    h, xs = randn(BATCH, WIDTH, dtype=dtype), randn(STEPS, BATCH, WIDTH, dtype=dtype)
    places = torch.randint(WIDTH, (BATCH, WIDTH - 5))

    def step(h, x):
        h = h.scatter(1, places, (h * x)[:, 5:].sin()).flip(1)
        return h, h.scatter(1, places[:, :3], 0.5) + (x > 0).scatter(1, places, h > 0)

    def results(scan):
        tangents = torch.func.jvp(lambda h, xs: scan(step, h, xs), (h, xs), (h.cos(), xs.cos()))[1]
        return derivatives(scan(step, h, xs), [h, xs], 2), tangents

    with anyorder.backend(backend):
        report = anyorder.explain(results, anyorder.scan)
    assert {launch.backend for launch in report.launches} == {backend}
    assert_close(report.result, results(loop))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("width", "count"), [(35, 2), (1030, 64)])
def test_the_first_few_of_a_long_order(width, count, largest):
    xs = torch.randint(-width // 4, width // 4, (STEPS, BATCH, width)).float()
    xs[0, 0, 7], xs[1, 0], xs[1, 1], xs[2, 0] = torch.nan, torch.arange(width), -torch.arange(width), 1
    _, order = fused(anyorder.scan, lambda _, x: ((), x.topk(count, largest=largest).indices), (), xs)
    assert torch.equal(order, xs.argsort(dim=-1, descending=largest, stable=True)[..., :count])
