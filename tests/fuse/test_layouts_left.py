"""What leaves a loop lies in memory as it would have, since `view` and a later dropout can tell."""

import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_same_program


def symmetrised(x):
    p = torch.eye(4)
    for x_t in x:
        p = 0.9 * p + x_t @ x_t.T
        p = (p.T + p) / 2
    return [p]


def cascade(x):
    a = b = c = d = torch.zeros(4, 4)
    for x_t in x.mT:
        a, b, c, d = x_t + a / 2, a + b / 2, b + c / 2, c + d / 2
    return [a, b, c, d]


def reset_by_the_index(x):
    h = torch.zeros(4, 4).T
    for t, x_t in enumerate(x):
        if t % 16 == 15:
            h = torch.zeros(4, 4)
        h = h.tanh() + x_t
    return [h]


def turned_by_the_data(x):
    h, kept = torch.zeros(4, 4), []
    for x_t in x:
        if x_t[0, 0] > 0.3:
            h = h.T
        h = h.tanh() + x_t
        kept.append(h * 2)
    return kept


def turned_at_each_step(x):
    h, kept = torch.zeros(4, 4), []
    for t in reversed(range(len(x))):
        h = (h.tanh() + x[t]).T
        kept.append(h * 2)
    return kept


def stacked_after_dropout(x):
    h, kept = torch.zeros(4, 4), []
    for x_t in x:
        h = (h.tanh() + x_t).T
        kept.append(h * 2)
    return [torch.stack([F.dropout(y) for y in kept])]


def summed(x):
    h, kept = torch.zeros(4, 4), []
    for x_t in x:
        h = h.tanh() + x_t
        kept.append(h.T * 2)
    return [sum(kept)]


def grown_from_a_transposed_start(x):
    h, past = torch.zeros(4, 4), torch.zeros(4, 4).T[None]
    kept = []
    for x_t in x:
        h = past[-1] / 2 + x_t
        past = torch.cat([past, h.sin()[None]])
        kept.append(h * 2)
    return kept


def through_a_table(x):
    table, kept = torch.zeros_like(x), []
    for t in range(len(x)):
        kept.append(h := table[t - 1] / 2 + x[t])
        table[t] = h.T.sin()
    return kept


def solved(x):
    h = torch.eye(4)
    for x_t in x:
        h = torch.linalg.solve(x_t + 9 * torch.eye(4), h) + 1
    return [h]


@pytest.mark.parametrize("steps", [40, 41])
@pytest.mark.parametrize(
    "loop",
    [
        *(symmetrised, cascade, reset_by_the_index, turned_by_the_data),
        *(turned_at_each_step, stacked_after_dropout, summed, grown_from_a_transposed_start),
        *(through_a_table, solved),
    ],
)
def test_strides_and_later_draws(loop, steps):
    def program(fuse):
        return [(y.stride(), F.dropout(y)) for y in fuse(loop)(torch.randn(steps, 4, 4))]

    assert_same_program(program)


def test_transposed_outputs_are_no_views():
    def program(fuse):
        return [y.detach_() for y in fuse(turned_at_each_step)(torch.randn(40, 4, 4))]

    assert_same_program(program)


def test_images_that_are_joined_keep_their_channels_last():
    def grow(x):
        h = frames = x[0]
        for x_t in x:
            h = (h + x_t).tanh()
            frames = torch.cat([frames, h], 1)
        return frames

    def program(fuse):
        frames = fuse(grow)(torch.randn(40, 2, 3, 3, 4).permute(0, 1, 4, 2, 3))
        return frames.stride(), F.dropout(frames)

    assert_same_program(program)


def test_listed_inputs_of_which_only_some_are_transposed():
    def states(xs):
        h, kept = torch.zeros(4, 4), []
        for x_t in xs:
            h = x_t + h.tanh()
            kept.append(h * 2)
        return kept

    def program(is_transposed, fuse):
        xs = [x_t.T if is_transposed(t) else x_t for t, x_t in enumerate(torch.randn(60, 4, 4))]
        return [(y.stride(), F.dropout(y)) for y in fuse(states)(xs)]

    assert_same_program(lambda fuse: program(lambda t: t >= 30, fuse))
    assert_same_program(lambda fuse: program(lambda t: t % 3 == 0, fuse), refused="only some are transposed")


def over_a_list(xs, w):
    h = 0
    for x_t in xs:
        h = torch.tanh(h + x_t @ w)
    return h


def test_each_listed_input_has_a_gradient_of_its_own():
    def program(fuse):
        *xs, w = [torch.randn(4, 4, requires_grad=True) for _ in range(41)]
        decayed = torch.autograd.grad(fuse(over_a_list)(xs, w).sum(), xs)[20].add_(0.01 * xs[20])
        fuse(over_a_list)(xs, w).sum().backward()
        loss = (xs[20].grad @ w).sum()
        xs[30].grad.zero_()
        return decayed, torch.autograd.grad(loss, w)

    assert_same_program(program)
