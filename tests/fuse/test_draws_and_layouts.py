"""`dropout` and `randn_like` fill memory in order, so a seed's numbers depend on how their argument lies."""

import pytest
import torch
import torch.nn.functional as F

import anyorder

pytestmark = pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")

generator = torch.Generator().manual_seed(0)
X = torch.randn(40, 3, 4, 5, 5, dtype=torch.float64, generator=generator)
M = X[0, 0, 0] + 3 * torch.eye(5)
NOISES = {"dropout": lambda h: F.dropout(h, 0.3), "randn_like": lambda h: h + torch.randn_like(h)}
each_noise = pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)


def attend(h):
    q = h.transpose(1, 2).contiguous().transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q)


REORDERING = {
    "contiguous": lambda h: h.contiguous(memory_format=torch.channels_last),
    "clone": lambda h: h.clone(memory_format=torch.channels_last),
    "zeros_like": lambda h: torch.zeros_like(h, memory_format=torch.channels_last) + h,
    "solve": lambda h: torch.linalg.solve(M, h),
    "cholesky": lambda h: torch.linalg.cholesky(h @ h.mT + torch.eye(5)),
    "rot90": lambda h: h.rot90(1, (2, 3)),
    "einsum": lambda h: torch.einsum("bcij,jk->bcki", h, M),
    "attention": attend,
}
ORDERLY = {
    "product": lambda h: M.mT @ h.mT,
    "softmax": lambda h: h.mT.softmax(-1),
    "there and back": lambda h: h.mT.tanh().mT,
    "sum with a solution": lambda h: h + torch.linalg.solve(M, h),
    "attention": lambda h: F.scaled_dot_product_attention(h, h, h),
}


def loop(x, op, noise):
    h = x[0]
    for u in x:
        h = torch.tanh(noise(op(h)) + u).contiguous()
    return h


def same(program, *args):
    results = []
    for each in (program, anyorder.fuse(program)):
        torch.manual_seed(1)
        results.append([each(*args), torch.rand(3)])
    torch.testing.assert_close(results[1], results[0])


@each_noise
@pytest.mark.parametrize("op", REORDERING.values(), ids=REORDERING)
def test_an_op_that_gives_another_order(op, noise):
    same(loop, X, op, noise)


@each_noise
@pytest.mark.parametrize("op", ORDERLY.values(), ids=ORDERLY)
def test_a_result_in_the_usual_order_is_fused(op, noise):
    with anyorder.backend("eager"):
        same(loop, X, op, noise)


@each_noise
def test_a_batch_first_layer_in_the_step(noise):
    gru = torch.nn.GRU(5, 5, batch_first=True).double()
    same(loop, X[:, 0], lambda h: gru(h)[0], noise)


@each_noise
@pytest.mark.parametrize("transposed", [range(40), [20]], ids=["all", "one"])
def test_transposed_items_of_a_list(noise, transposed):
    def program(items):
        h = items[0].contiguous()
        for u in items:
            h = torch.tanh(h + noise(u))
        return h

    same(program, [u.mT.clone() if t in transposed else u.clone() for t, u in enumerate(X)])


@each_noise
def test_transposed_slices_at_uneven_places(noise):
    def program(x):
        h = x[0].contiguous()
        for t in range(40):
            h = torch.tanh(h + noise(x[t * t % 7]))
        return h

    same(program, X.mT)


@each_noise
def test_one_side_of_a_branch_transposes(noise):
    def program(x):
        h = x[0]
        for u in x:
            h = torch.tanh(noise(h) + u)
            h = h.contiguous() if u[0, 0, 0, 0] > 0 else h.contiguous().mT
        return h

    same(program, X)


def test_a_choice_by_transposed_probabilities():
    def program(x):
        h = x[0]
        for u in x:
            chosen = torch.multinomial((M @ h.t()).softmax(0).t(), 1)
            h = torch.tanh(h + u + M[chosen[:, 0]])
        return h

    same(program, X[:, 0, 0])


@each_noise
def test_a_slice_that_was_put_in_a_transposed_tensor(noise):
    def program(x):
        h, out = x[0], torch.zeros_like(x).mT
        for t, u in enumerate(x):
            out[t] = h + u
            h = noise(out[t]).tanh().contiguous()
        return h

    same(program, X)


VIEWS_WITH_GAPS = {
    "of the step's own": lambda h, t, table, view: torch.zeros_like(h)[:, ::2],
    "of a constant's": lambda h, t, table, view: torch.zeros(3, 4, 5, 5, dtype=X.dtype)[:, ::2],
    "of a table": lambda h, t, table, view: table[:, t],
    "from before the loop": lambda h, t, table, view: view,
}


@pytest.mark.parametrize("target", VIEWS_WITH_GAPS.values(), ids=VIEWS_WITH_GAPS)
def test_a_fill_of_a_view_with_gaps(target):
    def program(x):
        h, table, view = x[0], x.new_zeros(3, 40, 2, 5, 5), torch.zeros_like(x[0])[:, ::2]
        for t, u in enumerate(x):
            h = torch.tanh(h + u + target(h, t, table, view).normal_().sum(1, keepdim=True))
        return h

    same(program, X)


def test_draws_beside_a_batch_first_output_are_fused():
    def program(x):
        h, out, noise = x[0], x.new_zeros(3, 40, 4, 5, 5), torch.empty_like(x[0])
        for t, u in enumerate(x):
            out[:, t] = h = torch.tanh(F.dropout(h + u, 0.3) + torch.empty_like(h).normal_())
        for u in x:
            h = torch.tanh(h + u + noise.normal_())
        return out, h

    with anyorder.backend("eager"):
        same(program, X)
