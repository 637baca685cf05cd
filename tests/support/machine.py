"""Changes how CPU kernels are compiled and launched, for the length of a `with` block."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch

from anyorder._backends import cpu
from anyorder._backends.cpu import product_calls, split, variants
from anyorder._bridge import chained, derivatives, warm
from anyorder._bridge.choice import choose
from anyorder._tracing.cache import forget_all

# `make test-full` sets this, for the tests that take minutes or gigabytes.
FULL_LENGTH = bool(os.environ.get("ANYORDER_FULL_LENGTH_TESTS"))
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")


def only_in_full(*cases):
    """Parameters of a test that `make test` skips."""
    return [pytest.param(case, marks=pytest.mark.full_length) for case in cases]


def forget_kernels():
    derived = (derivatives.with_saved, derivatives.vjp, derivatives._checked_jvp, chained._chain_of)
    for cache in (choose, cpu._compile, *derived):
        cache.cache_clear()
    warm.known.clear()
    forget_all()


@contextlib.contextmanager
def forgetting_kernels():
    """Nothing derived or compiled before the block is used in it, and nothing from it is used later."""
    try:
        forget_kernels()
        yield
    finally:
        forget_kernels()


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def splitting(axis):
    """Threads divide even small launches along this axis, in chunks of rows and blocks of time."""

    def cost(program, tile, steps, rows, feature_tasks):
        return 10**7 * {"rows": rows, "features": 1 / feature_tasks, "groups": 1}[axis]

    with (
        mock.patch.multiple(split, _cost_of_rows=cost, _MOST_BLOCK_ROWS=5, _WEIGHT_BYTES_WORTH_SHARING=0),
        mock.patch.object(product_calls, "WORTH_A_THREAD", 1),
    ):
        yield


@contextlib.contextmanager
def other_variants(always=True):
    """Rows go side by side, or few rows are cut in parts, wherever that can be done, or else never."""
    with mock.patch.multiple(variants, _LEAST_GAIN=0, _LEAST_COST=0 if always else math.inf):
        yield


@contextlib.contextmanager
def cpu_settings(vector_bits, threads, split_axis):
    with (
        forgetting_kernels(),
        mock.patch.dict(os.environ, ANYORDER_VECTOR_BITS=str(vector_bits)),
        using_threads(threads),
        splitting(split_axis) if split_axis else contextlib.nullcontext(),
    ):
        yield
