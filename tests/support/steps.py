"""The plain loop that `anyorder.scan` is held to, and a comparison of two functions to any order."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map

import anyorder


def randn(*shape, dtype=torch.float64, scale=1.0):
    return (torch.randn(shape, dtype=torch.float64) * scale).to(dtype).requires_grad_()


def loop(step, init, xs=None, *, steps=None, reverse=False, batched=True):
    """Takes `scan`'s arguments, so that a test can call either."""
    count = len(tree_leaves(xs)[0]) if steps is None else steps
    carry, ys = init, [None] * count
    for t in reversed(range(count)) if reverse else range(count):
        carry, ys[t] = step(carry, None if xs is None else tree_map(lambda x, t=t: x[t], xs))
    return carry, tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *ys)


def derivatives(outputs, inputs, order):
    """The outputs, then each order's gradient of a fixed random mix of the order before."""
    generator = torch.Generator().manual_seed(1)
    levels = [[leaf for leaf in tree_leaves(outputs) if leaf is not None]]
    for _ in range(order):
        mixes = [torch.randn(x.shape, generator=generator, dtype=torch.float64) for x in levels[-1]]
        terms = [
            (x * mix.to(x.dtype)).sum() for x, mix in zip(levels[-1], mixes, strict=True) if x.requires_grad
        ]
        if not terms:
            levels.append([torch.zeros_like(x) for x in inputs])
            continue
        levels.append(
            list(torch.autograd.grad(sum(terms), inputs, create_graph=True, materialize_grads=True))
        )
    return levels


def assert_same_derivatives(actual, expected, inputs, order=2):
    tolerance = 2e-4 if any(x.dtype is torch.float32 for x in inputs) else 1e-9
    ours, theirs = derivatives(actual, inputs, order), derivatives(expected, inputs, order)
    for level, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        torch.testing.assert_close(
            got,
            want,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, n=level: f"order {n}: {text}",
        )


def assert_matches_loop(step, init, xs, weights=(), *, backend="cpu", order=2, **options):
    """Under a forced backend a fallback is an error, so this also proves that the step was fused."""
    with anyorder.backend(backend) if backend else contextlib.nullcontext():
        actual = anyorder.scan(step, init, xs, **options)
    inputs = [x for x in tree_leaves([init, xs, list(weights)]) if x is not None and x.requires_grad]
    assert_same_derivatives(actual, loop(step, init, xs, **options), inputs, order)
    return actual
