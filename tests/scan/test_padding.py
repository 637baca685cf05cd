"""Lengths and resets act along the batch and on nothing else, in the plain loop as in the kernel."""

import pytest
import torch
from support.steps import assert_same_derivatives, loop, randn

import anyorder

LENGTHS = [3, 1, 2]


def unfusable(h):
    return h + 0 * h.sum().item()


def written_through_a_view(h):
    y = torch.zeros(3, 3, dtype=h.dtype)
    y[1].copy_(h[:, 0])
    return y


def run(function, is_fused):
    """Returns the scan's ys and the unpadded loop's. T, B and the width are all 3."""

    def step(h, x):
        return h + x if is_fused else unfusable(h + x), function(h + x)

    init, xs = torch.zeros(3, 3), torch.randn(3, 3, 3)
    with anyorder.backend("eager") if is_fused else pytest.warns(anyorder.FallbackWarning, match="plain"):
        return anyorder.scan(step, init, xs, lengths=LENGTHS)[1], loop(step, init, xs)[1]


def live(*shape):
    return (torch.arange(3)[:, None] < torch.tensor(LENGTHS)).view(3, *shape)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("function", "mask"),
    [
        (lambda h: torch.stack([h, -h, h * h]), live(1, 3, 1)),
        (lambda h: torch.ones(3, 3) @ h.T, live(1, 3)),
        (lambda h: h.reshape(-1), live(3).repeat_interleave(3, 1)),
        (lambda h: torch.cat([h.T, h.T]).reshape(-1), live(3).repeat(1, 6)),
    ],
    ids=["stacked", "transposed", "merged in front", "merged behind"],
)
def test_padding_is_masked_along_the_batch_and_not_along_an_axis_of_its_size(function, mask, is_fused):
    actual, whole = run(function, is_fused)
    torch.testing.assert_close(actual, whole * mask)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: torch.special.bessel_j0(h).T,
        lambda h: torch.fft.rfft(h, 8).abs().T[:3],
        written_through_a_view,
        lambda h: torch.stack([row * 2 for row in h]).T,
        lambda h: torch.special.bessel_j0(h + torch.rand(3, generator=torch.Generator().manual_seed(0))).T,
        lambda h: (torch.nn.LazyLinear(3, dtype=h.dtype)(h) * 0 + torch.special.bessel_j0(h)).detach().T,
        lambda h: torch.cat([h[row : row + 1].T for row in range(3)], dim=-1),
    ],
)
def test_the_plain_loop_follows_the_batch_through_what_is_not_fused(function):
    actual, whole = run(function, False)
    torch.testing.assert_close(actual, whole * live(1, 3))


def test_a_batch_that_cannot_be_followed_is_not_guessed_in_silence():
    with pytest.warns(anyorder.FallbackWarning, match="cannot tell which axis"):
        actual, whole = run(lambda h: torch.from_numpy(h.numpy()), False)
    torch.testing.assert_close(actual, whole * live(3, 1))


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_past_every_length_meet_no_singular_matrix(reverse):
    def step(p, x):
        return unfusable(torch.linalg.inv(p) + torch.linalg.inv(x)), None

    init, xs = randn(2, 3, 3), randn(4, 2, 3, 3)
    padded = torch.cat([xs[:2], torch.zeros_like(xs[2:])])
    with pytest.warns(anyorder.FallbackWarning):
        actual = anyorder.scan(step, init, padded, lengths=[2, 2], reverse=reverse)
    assert_same_derivatives(actual, loop(step, init, xs[:2], reverse=reverse), [init, xs])


@pytest.mark.parametrize("batch", [2, 3])
@pytest.mark.parametrize("option", ["lengths", "reset"])
def test_a_state_with_as_many_layers_as_rows(option, batch):
    gru = torch.nn.GRU(3, 4, num_layers=2).double()
    init, xs = randn(2, batch, 4), randn(3, batch, 3)
    reset = torch.zeros(3, batch).index_fill(1, torch.tensor(0), 1)
    options = {"lengths": [1, *[3] * (batch - 1)]} if option == "lengths" else {"reset": reset}
    with anyorder.backend("eager"):
        final, _ = anyorder.scan(lambda h, x: (gru(x[None], h)[1], None), init, xs, **options)
    first = gru(xs[:1, :1], init[:, :1]) if option == "lengths" else gru(xs[-1:, :1])
    torch.testing.assert_close(final, torch.cat([first[1], gru(xs, init)[1][:, 1:]], 1))


def test_the_batch_of_a_square_constant_is_not_guessed_in_silence():
    square = torch.ones(3, 3)
    with pytest.warns(anyorder.FallbackWarning) as caught:
        ys = anyorder.scan(lambda h, _: (h, square), torch.zeros(3, 3), steps=3, lengths=LENGTHS)[1]
    assert any("first of the batch's size" in str(warning.message) for warning in caught)
    torch.testing.assert_close(ys, square * live(3, 1))


@pytest.mark.parametrize(
    "attend",
    [
        lambda scores, hidden: (scores + torch.where(hidden, -torch.inf, 0)).softmax(-1),
        lambda scores, hidden: scores.masked_fill(hidden, -torch.inf).softmax(-1),
        lambda scores, hidden: torch.div(scores.tanh().T, other=(~hidden).sum(1)).T,
    ],
    ids=["added", "filled", "counted"],
)
def test_an_empty_rows_constants_reach_no_gradient_in_the_plain_loop(attend):
    hidden = torch.tensor([[False, True, False], [True, True, True], [False, False, False]])
    w, init, xs, rows = randn(3, 3), randn(3, 3), randn(4, 3, 3), [0, 2]

    def step_for(hidden, change):
        return lambda h, x: (change(attend(h @ w + x, hidden)) @ w, h)

    with pytest.warns(anyorder.FallbackWarning):
        ys = anyorder.scan(
            step_for(hidden, lambda h: h.clone() if h.tolist() else h), init, xs, lengths=[4, 0, 4]
        )[1]
    expected = loop(step_for(hidden[rows], lambda h: h), init[rows], xs[:, rows])[1]
    assert_same_derivatives(ys[:, rows], expected, [w, init, xs])
