"""Random steps whose results go backward in turn, between changes in place, as those of the loop do."""

import contextlib
import random

import pytest
import torch
from support.machine import FULL_LENGTH
from support.steps import loop, randn

import anyorder

T, B, H = 5, 2, 2


def random_step(seed, weights):
    def step(carry, xs):
        draw, values = random.Random(seed), [*carry, *xs, weights[1].expand(B, H)]

        def expression(depth):
            kind = draw.choice("v++**mstd" if depth else "v")
            if kind == "v":
                return draw.choice(values)
            a = expression(depth - 1)
            if kind in "+*":
                return a + expression(depth - 1) if kind == "+" else a * expression(depth - 1)
            return {"m": lambda: a @ weights[0], "s": a.sin, "t": a.tanh, "d": a.detach}[kind]()

        values.append(expression(2))
        results = [expression(draw.randint(1, 2)) for _ in range(4)]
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
def test_a_scan_goes_as_far_as_the_loop_and_agrees_with_it(chunk_steps):
    def fused(*args):
        with anyorder.backend("eager"), anyorder.recompute(chunk_steps):
            return anyorder.scan(*args)

    for seed in range(1000 if FULL_LENGTH else 40):
        expected = events(seed, loop)
        found = events(seed, fused)[: len(expected)]
        torch.testing.assert_close(found, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
