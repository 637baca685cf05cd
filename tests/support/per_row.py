"""Runs one use of an op inside a step, and proves that the batch's rows were kept apart."""

import contextlib
from unittest import mock

import torch
from support.steps import assert_matches_loop, randn

from anyorder._lowering.program import Program

ROWS = 3


@contextlib.contextmanager
def rows_kept_apart():
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        yield
    assert run.called and not any(call.args[0].is_one_row for call in run.call_args_list)


def assert_use_matches_loop(use, shape, *weight_shapes, backend="eager", dtype=torch.float64, order=2):
    """`use` takes a (ROWS, *shape) tensor that depends on the carry and on x, and then the weights."""
    weights = [randn(*each, dtype=dtype, scale=0.5) for each in weight_shapes]

    def step(h, x):
        h = torch.tanh(0.5 * h + x)
        return h, use(h, *weights)

    init, xs = randn(ROWS, *shape, dtype=dtype), randn(2, ROWS, *shape, dtype=dtype)
    with rows_kept_apart():
        assert_matches_loop(step, init, xs, weights, backend=backend, order=order)
