"""A launch like an earlier one is neither vetted nor planned again. Any other is."""

import itertools
from unittest import mock

import pytest
import torch
from support.steps import assert_same_derivatives, loop, randn

import anyorder
from anyorder._backends.cpu.launcher import CpuKernel
from anyorder._loops.equations import program_of, shared, with_rows
from anyorder._lowering.program import Looping
from anyorder._lowering.tape import Kind

LAYOUTS = {
    "dense": lambda x: x,
    "rows first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "time last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "time last, repeated": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0)[:, :1].expand(x.shape),
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


def step(h, x):
    h = torch.tanh(h * x + 1)
    return h, h


def test_each_layout_is_planned_once_at_every_order():
    def check(layout):
        init, xs = randn(3, 5), randn(4, 3, 5)
        results = [run(step, init, layout(xs)) for run in (anyorder.scan, loop)]
        assert_same_derivatives(*results, [init, xs], order=2)

    with anyorder.backend("cpu"):
        for layout in LAYOUTS.values():
            check(layout)
            with mock.patch.object(CpuKernel, "_plan", side_effect=AssertionError):
                seen = anyorder.explain(check, layout)
            assert {launch.order for launch in seen.launches} == {0, 1, 2}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), torch.float32), ((3,), torch.float32), ((2, 19), torch.float64)]
)
def test_outputs_that_will_be_stacked_along_axis_1_are_written_so(shape, dtype, reverse):
    def on_leaves(h, x, w):
        h, _ = step(h * w, x)
        return [h], [h]

    leaves = [
        with_rows(shape, dtype, Kind.CARRY),
        with_rows(shape, dtype, Kind.SEQUENCE),
        shared(shape, dtype),
    ]
    program = program_of(on_leaves, leaves, Looping(reverse, rows_first=True))
    init, xs, w = [randn(*axes, *shape, dtype=dtype) for axes in ((21,), (70, 21), ())]
    with anyorder.backend("cpu"):
        final, ys = program.run(dict(enumerate([init, xs, w])), 70, 21, torch.device("cpu"))
    assert ys.transpose(0, 1).is_contiguous()
    expected = loop(lambda h, x: step(h * w, x), init, xs, reverse=reverse)
    assert_same_derivatives((final, ys), expected, [init, xs, w], order=1)


def test_a_warm_launch_sees_what_has_changed_since():
    def run(scan, init, xs, seeded):
        outputs = scan(step, init, xs)
        return outputs, torch.autograd.grad([outputs[at].sum() for at in seeded], xs)

    init, xs = randn(3, 5), randn(4, 3, 5)
    for start, layout, seeded in itertools.product(
        [init, init.detach()], LAYOUTS.values(), [[0], [1], [0, 1]]
    ):
        for _ in range(3):
            found = [run(scan, start, layout(xs), seeded) for scan in (anyorder.scan, loop)]
            torch.testing.assert_close(*found)
    for name in ("eager", "cpu"):
        total = anyorder.scan(step, init, xs)[1].sum()
        with anyorder.backend(name):
            assert {launch.backend for launch in anyorder.explain(total.backward).launches} == {name}
    with torch.no_grad():
        assert not anyorder.scan(step, init, xs)[1].requires_grad
