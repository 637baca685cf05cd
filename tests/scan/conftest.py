"""Runs the hard tests of `scan` a second time, with its loop written out and given to `fuse`."""

import contextlib
import warnings

import pytest
import torch
from support import per_row
from support.steps import assert_matches_loop
from torch.utils._pytree import tree_leaves, tree_map

import anyorder
from anyorder._loops import driving

_MODULES = {"meaning", "functions", "inner_gradients", "distributions", "forms", "reported_steps"}
_scan = anyorder.scan
_LEAST_STEPS = 8  # A kernel is then left, whichever first and last steps run as written.


def at(xs, t):
    if isinstance(xs, dict):
        return {key: at(x, t) for key, x in xs.items()}
    if isinstance(xs, tuple | list):
        return type(xs)([at(x, t) for x in xs])
    return None if xs is None else xs[t]


def written_out(step, carry, xs, order):
    ys = []
    for t in order:
        carry, y = step(carry, at(xs, t))
        if y is not None:
            ys.append(y)
    return carry, None if y is None else torch.stack(ys)


def scan_by_fuse(step, init, xs=None, *, steps=None, reverse=False, batched=True, **options):
    if options:  # A written loop has no `lengths` or `reset`.
        return _scan(step, init, xs, steps=steps, reverse=reverse, batched=batched, **options)
    count = len(tree_leaves(xs)[0]) if steps is None else steps
    carry, ys = anyorder.fuse(written_out)(step, init, xs, range(count)[:: -1 if reverse else 1])
    return carry, ys.flip(0) if reverse and ys is not None else ys


def assert_matches_longer_loop(step, init, xs, weights=(), *, backend="cpu", steps=None, **options):
    """The kernels are those that `scan` has been tested on, so the eager backend will do."""

    def with_one_output(carry, x):
        carry, y = step(carry, x)
        is_many = isinstance(y, tuple | list)
        return carry, torch.cat([part.reshape(part.shape[0], -1) for part in y], 1) if is_many else y

    def repeated(x):
        return torch.cat([x] * -(-_LEAST_STEPS // len(x)))

    xs = xs if steps else tree_map(repeated, xs)
    options |= {"backend": backend and "eager", "steps": steps and max(steps, _LEAST_STEPS)}
    account = anyorder.explain(assert_matches_loop, with_one_output, init, xs, weights, **options)
    assert backend is None or "eager" in {launch.backend for launch in account.launches}, account
    return account.result


def pytest_generate_tests(metafunc):
    is_hard = metafunc.module.__name__.rpartition("test_")[2] in _MODULES
    if is_hard and not metafunc.definition.get_closest_marker("scan_only"):
        metafunc.parametrize("entry_point", ["scan", "fuse"], indirect=True)


@pytest.fixture(autouse=True)
def entry_point(request, monkeypatch):
    if getattr(request, "param", "scan") == "scan":
        return
    warns = pytest.warns

    def warns_unless_of_a_fallback(category, **options):
        """`fuse` has other reasons to give, and takes more than `scan` does."""
        return ignoring_fallbacks() if category is anyorder.FallbackWarning else warns(category, **options)

    # All these tests share one loop, which would rest after another test's refusals.
    monkeypatch.setattr(driving, "_rests", lambda *_: False)
    monkeypatch.setattr(pytest, "warns", warns_unless_of_a_fallback)
    monkeypatch.setattr(anyorder, "scan", scan_by_fuse)
    monkeypatch.setattr(request.module, "scan", scan_by_fuse, raising=False)
    for module in (request.module, per_row):
        monkeypatch.setattr(module, "assert_matches_loop", assert_matches_longer_loop, raising=False)


@contextlib.contextmanager
def ignoring_fallbacks():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anyorder.FallbackWarning)
        yield
