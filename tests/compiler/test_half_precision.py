"""Half precision is a way to store float32: a launch gives what it gives for the widened operands."""

import contextlib

import pytest
import torch
from support.bodies import gated
from torch.fx.experimental.proxy_tensor import make_fx

import anyorder

BODY = gated(3, 2)
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.bfloat16, torch.float32, torch.float16]


def stored():
    return [x.to(dtype) for x, dtype in zip(BODY.operands(5, 2), DTYPES, strict=True)]


def narrow(*xs):
    return BODY.fused(xs, 5, 2)[2]


def widened(*xs):
    return BODY.loop([x.float() for x in xs], 5, 2)[2]


def penalty(f, xs, context=contextlib.nullcontext):
    xs = [x.requires_grad_() for x in xs]
    with context():
        slopes = torch.autograd.grad(f(*xs).sin().sum(), xs, create_graph=True)
    return slopes + torch.autograd.grad(sum(slope.float().square().sum() for slope in slopes), xs)


def mapped(f, xs):
    slope = torch.func.grad(lambda *xs: f(*xs).sin().sum(), argnums=(0, 5))
    return torch.vmap(slope, (0, *[None] * 5))(torch.stack([xs[0], -xs[0]]), *xs[1:])


USES = {
    "results": lambda f, xs: (f(*xs),),
    "penalty": penalty,
    "chunks": lambda f, xs: penalty(f, xs, lambda: anyorder.recompute(2)),
    "forward mode": lambda f, xs: torch.func.jvp(f, tuple(xs), tuple(xs)),
    "groups": mapped,
    "operator": lambda f, xs: penalty(make_fx(f, tracing_mode="fake", pre_dispatch=True)(*xs), xs),
}


@pytest.mark.parametrize("use", USES)
def test_it_matches_the_widened_loop(use):
    with anyorder.backend("cpu" if use == "results" else "eager"):
        got = USES[use](narrow, stored())
    for y, expected in zip(got, USES[use](widened, stored()), strict=True):
        # A gradient is rounded once for each chunk or order, and the next order reads what was rounded.
        is_exact = use in ("results", "forward mode")
        slack = 1e-5 if is_exact else 2 * torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
        torch.testing.assert_close(y, expected, rtol=0, atol=slack)


def test_operands_are_saved_as_they_came():
    xs, saved = [x.requires_grad_() for x in stored()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        narrow(*xs)
    made = [kept for kept in saved if not any(kept is x for x in xs)]
    assert len(made) < len(saved) and {kept.shape for kept in made} == {(5, 2, 3)}


def test_it_does_not_stand_for_float64():
    xs = BODY.operands(5, 2)
    with pytest.raises(RuntimeError, match=r"expected a torch\.float64 tensor"):
        narrow(*xs[:5], xs[5].half())


def test_a_cell_in_a_loop_saves_no_copy_of_its_weights():
    cell, state, storages = anyorder.nn.LSTMCell(128, 128, dtype=torch.bfloat16), None, {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        for x in torch.ones(50, 1, 128, dtype=torch.bfloat16):
            state = cell(x, state)
    weights = sum(weight.nbytes for weight in cell.parameters())
    assert sum(storage.nbytes() for storage in storages.values()) < 2 * weights
