import contextlib
from unittest import mock

import pytest
import torch
from support.bodies import assert_matches_loop, attending, gated, normalised
from support.machine import using_threads
from torch import func
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder._backends.kernel import Extent
from anyorder._bridge import recompute
from anyorder._bridge.execute import Call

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
    assert whole - constant == 6 * x.nbytes - 2 * layer.bias_ih_l0.nbytes  # Its backward reads no bias.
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


TRANSFORMS = {
    "grad": lambda f: func.grad(f, (0, 1)),
    "hessian": lambda f: func.hessian(f, 1),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(f, 1), 0),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(f, 1), 1),
    "per sample": lambda f: lambda w, x: func.vmap(func.grad(f), (None, 0))(w, torch.stack([x, -x])),
    "ensemble": lambda f: func.grad(lambda w, x: func.vmap(f, (0, None))(torch.stack([w, -w]), x).sum()),
    "functionalized": lambda f: func.functionalize(func.grad(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_chunks_save_memory_under_torch_func(name):
    body = gated(3, 2)
    w, *rest, x = body.operands(5, 2)

    def derivative(run):
        return TRANSFORMS[name](lambda w, x: run([w, *rest, x], 5, 2)[2].sin().sum())(w, x)

    with anyorder.backend("eager"), anyorder.recompute(2):
        report = anyorder.explain(derivative, body.fused)
    torch.testing.assert_close(report.result, derivative(body.loop))
    assert {launch.description.split()[0] for launch in report.launches} == {"1", "2"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matrix_states_are_recomputed_unasked_in_pieces_of_time_and_of_the_batch(dtype):
    live = torch.rand(5, 3) > 0.3
    with (
        mock.patch.multiple(recompute, _CHUNK_BYTES_PER_THREAD=1, _MOST_SAVED_BYTES=1, _FEWEST_STEPS=2),
        using_threads(1),
    ):
        body = attending(1, 48, 40)
        assert_matches_loop(body, "cpu", dtype, 5, 3, order=1 + (dtype is torch.float64), live=live)
        operands = [x.requires_grad_() for x in body.operands(5, 3, dtype)]
        report = anyorder.explain(body.fused, operands, 5, 3, live=live)
    assert len(report.launches) == 9 and not any(launch.saved for launch in report.launches)


@pytest.mark.parametrize(
    ("body", "steps", "batch", "is_chunked"),
    [
        (attending(12, 128, 128), 1024, 1, True),
        (attending(12, 128, 128), 20, 1, False),
        (gated(512), 999, 64, False),
    ],
    ids=["a long run of matrices", "a short one", "products that are dear to repeat"],
)
def test_what_is_recomputed_unasked(body, steps, batch, is_chunked):
    scan = body.scan(dtype=torch.float32)
    call = Call(scan, len(scan.results), Extent(steps, batch), 0, None, ())
    chunk = recompute.chunk_for(call, [torch.ones(1, requires_grad=True)], None)
    assert (chunk is not None) == is_chunked
    assert recompute.chunk_for(call, [torch.ones(1)], None) is None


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
