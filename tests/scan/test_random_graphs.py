"""Random steps whose results go backward in turn, between changes in place, as those of the loop do."""

import contextlib
import random

import pytest
import torch
from support.machine import FULL_LENGTH
from support.steps import loop, randn

import anyorder

T, B, H = 5, 2, 2


OPS = {
    "+": lambda w, a, b: a + b,
    "*": lambda w, a, b: a * b,
    "m": lambda w, a: a @ w,
    "s": lambda w, a: a.sin(),
    "t": lambda w, a: a.tanh(),
    "d": lambda w, a: a.detach(),
}


def random_step(seed, weights):
    draw = random.Random(seed)

    def tree(depth, count):
        kind = draw.choice("v++**mstd" if depth else "v")
        if kind == "v":
            return draw.randrange(count)
        return kind, *[tree(depth - 1, count) for _ in range(1 + (kind in "+*"))]

    def value(node, values):
        if isinstance(node, int):
            return values[node]
        return OPS[node[0]](weights[0], *[value(arg, values) for arg in node[1:]])

    shared, trees = tree(2, 5), [tree(draw.randint(1, 2), 6) for _ in range(4)]

    def step(carry, xs):
        values = [*carry, *xs, weights[1].expand(B, H)]
        values.append(value(shared, values))
        results = [value(each, values) for each in trees]
        return tuple(results[:2]), tuple(results[2:])

    return step


def events(seed, run):
    """What a caller sees, up to the first error. Each operand may have a history that a backward frees."""
    torch.manual_seed(seed)
    draw, seen = random.Random(-seed), []
    shapes = [(H, H), (H,), (B, H), (B, H), (T, B, H), (T, B, H)]
    leaves = [randn(*shape, scale=0.7).requires_grad_(draw.random() < 0.8) for shape in shapes]
    given = [x.sin() if draw.random() < 0.5 else x for x in leaves]
    carry, ys = run(random_step(seed, given[:2]), tuple(given[2:4]), tuple(given[4:]))
    # A final state may be an input itself in the loop, and would then see its changes.
    tensors, leaves = [x * 1 for x in (*carry, *ys, *given)], [x for x in leaves if x.requires_grad]
    with contextlib.suppress(RuntimeError):
        for _ in range(4):
            if draw.random() < 0.4:
                with torch.no_grad():
                    draw.choice(given).mul_(1.5)
            chosen = (
                draw.sample(tensors[:4], draw.randint(1, 3))
                if draw.random() < 0.8
                else [draw.choice(tensors)]
            )
            loss, is_twice = sum(x.square().sum() for x in chosen), draw.random() < 0.4
            seen.append(loss.requires_grad)
            if loss.requires_grad:
                found = torch.autograd.grad(loss, leaves, create_graph=is_twice, allow_unused=True)
                seen.append(found)
                if is_twice and (
                    terms := [g.square().sum() for g in found if g is not None and g.requires_grad]
                ):
                    seen.append(
                        torch.autograd.grad(sum(terms), leaves, retain_graph=True, materialize_grads=True)
                    )
    return seen


@pytest.mark.parametrize("chunk_steps", [2, 100])
def test_a_scan_agrees_with_the_loop_and_nearly_always_goes_as_far(chunk_steps):
    """It stops sooner if two results share an op, but at different steps, and one has freed the graph."""

    def fused(*args):
        with anyorder.backend("eager"), anyorder.recompute(chunk_steps):
            return anyorder.scan(*args)

    count, stopped_sooner = 1000 if FULL_LENGTH else 50, 0
    for seed in range(count):
        expected, found = events(seed, loop), events(seed, fused)
        stopped_sooner += len(found) < len(expected)
        found, expected = found[: len(expected)], expected[: len(found)]
        torch.testing.assert_close(found, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
    assert stopped_sooner <= count // 25
