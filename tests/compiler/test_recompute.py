import contextlib

import pytest
import torch
from support.bodies import assert_matches_loop, gated, normalised
from torch.utils.checkpoint import checkpoint

import anyorder

LIVE = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0], [1, 1, 0]], dtype=torch.bool)


def test_chunks_match_the_loop_at_every_order():
    with anyorder.recompute(2):
        assert_matches_loop(gated(3, 2), "cpu", torch.float64, steps=5, batch=2, order=3)
        assert_matches_loop(normalised(), "cpu", torch.float64, steps=5, reverse=True, live=LIVE)
        assert_matches_loop(gated(), "cpu", torch.float32, steps=5)


def test_a_penalty_keeps_only_the_states_between_chunks():
    layer, x = anyorder.nn.LSTM(19, 19), torch.randn(64, 3, 19, requires_grad=True)
    kept = []

    def note(tensor):
        kept.append(tensor.untyped_storage())
        return tensor.detach()

    def bytes_kept(context):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            with context:
                y = layer(x)[0]
            forward = list(kept)
        return y, sum({storage.data_ptr(): storage.nbytes() for storage in forward}.values())

    constant = x.nbytes + sum(p.nbytes for p in layer.parameters())
    _, whole = bytes_kept(anyorder.backend("cpu"))
    y, chunked = bytes_kept(anyorder.recompute(16))
    assert whole - constant == 6 * x.nbytes
    assert chunked - constant == 3 * 2 * x[0].nbytes  # Three boundaries, two states.

    report = anyorder.explain(lambda: torch.autograd.grad(y.square().sum(), x, create_graph=True))
    assert {shape[0] for launch in report.launches for shape in launch.saved} == {16}


def test_vectorised_hessian_through_chunks():
    body = gated(3, 2)
    *rest, x = body.operands(5, 2)

    def hessian(run):
        return torch.autograd.functional.hessian(
            lambda x: run([*rest, x], 5, 2)[2].sin().sum(), x, vectorize=True
        )

    with anyorder.recompute(2):
        torch.testing.assert_close(hessian(body.fused), hessian(body.loop))


def test_under_torch_func_it_warns_and_is_right():
    body = gated(3, 2)
    *rest, x = body.operands(5, 2)

    def gradient(run):
        return torch.func.grad(lambda x: run([*rest, x], 5, 2)[2].sin().sum())(x)

    with anyorder.recompute(2), pytest.warns(anyorder.FallbackWarning, match="saves no memory"):
        torch.testing.assert_close(gradient(body.fused), gradient(body.loop))


def test_a_layer_inside_checkpoint_with_backward_after_the_block():
    layer, x = anyorder.nn.GRU(4, 8), torch.randn(12, 2, 4)
    with anyorder.recompute(4):
        loss = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False).sum()
    gradients = [torch.autograd.grad(y, list(layer.parameters())) for y in (loss, layer(x)[0].sum())]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("around", ["forward", "backward", "both"])
@pytest.mark.parametrize("depth", [1, 2])
def test_checkpoint_repeats_each_launch_as_it_first_ran(around, depth):
    body = gated(3, 2)
    operands = [x.requires_grad_() for x in body.operands(5, 2)]

    def twice(run, *xs):
        with anyorder.recompute(3):
            h, c, _ = run(xs, 5, 2)
        return run([*xs[:3], h, c, xs[5]], 5, 2)[2]

    def checkpointed(depth, *xs):
        if depth == 0:
            return twice(body.fused, *xs)
        return checkpoint(checkpointed, depth - 1, *xs, use_reentrant=False).sin()

    def blocks(part):
        stack = contextlib.ExitStack()
        if around in (part, "both"):
            stack.enter_context(anyorder.recompute(2))
            stack.enter_context(anyorder.backend("eager"))
        return stack

    with blocks("forward"):
        loss = checkpointed(depth, *operands).sum()
    expected = twice(body.loop, *operands).sin()
    expected = torch.autograd.grad((expected.sin() if depth == 2 else expected).sum(), operands)
    for _ in range(2):
        with blocks("backward"):
            report = anyorder.explain(torch.autograd.grad, loss, operands, retain_graph=True)
        torch.testing.assert_close(report.result, expected)
        if around != "backward" and depth == 1:  # An outer repeat starts the inner checkpoint afresh.
            assert {launch.backend for launch in report.launches} == {"eager"}


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_bad_chunk_steps(value, error):
    with pytest.raises(error, match="chunk_steps"):
        anyorder.recompute(value)
