"""Launches that are cut along heads or channels."""

import pytest
import torch
from support import bodies
from support.bodies import CARRY, ROW, SEQUENCE, WEIGHT, Body, assert_matches_loop
from support.guarded import guard_pages
from support.machine import forgetting_kernels, other_variants, using_threads

from anyorder._ir.ops import Op
from anyorder._transforms.parts import independence
from anyorder._transforms.schedule import schedule


def selective(channels=6, states=5):
    """Channels share two of the inputs, whose gradients are sums over all the parts, and a clock."""

    def build(rates, h, clock, x, write, read):
        column = x.reshape((channels, 1))
        h = (column * rates).apply(Op.SIGMOID) * h + column * write
        return h, clock.detach() + 1, (h * read).sum([1]).reshape((channels,)), (h * h).sum([0]) * -2 + 1

    def step(rates, h, clock, x, write, read):
        h = (x[:, None] * rates).sigmoid() * h + x.outer(write)
        return h, clock.detach() + 1, h @ read, (h * h).sum(0, keepdim=True) * -2 + 1

    matrix = (channels, states)
    ports = [(WEIGHT, matrix), (CARRY, matrix), (CARRY, ()), (SEQUENCE, (channels,))]
    return Body([*ports, *[(SEQUENCE, (states,))] * 2], [CARRY, CARRY, SEQUENCE, ROW], build, step)


def headed():
    """A flat state that is a stack of heads, with a matrix for each head and one for all."""

    def build(own, shared, h, x):
        h = (h.reshape((6, 4)).matmul(own).matmul(shared, True).reshape((24,)) + x).apply(Op.TANH)
        return h, h

    def step(own, shared, h, x):
        h = ((torch.einsum("gk,gkn->gn", h.view(6, 4), own) @ shared.T).flatten() + x).tanh()
        return h, h

    ports = [(WEIGHT, (6, 4, 3)), (WEIGHT, (4, 3)), (CARRY, (24,)), (SEQUENCE, (24,))]
    return Body(ports, [CARRY, SEQUENCE], build, step)


def stacked():
    """Sequences whose heads are not their first axis, so that each part of them has gaps."""

    def build(h, x):
        h = (h * x.slice(0, 0, 1).reshape((6, 5))).apply(Op.TANH) + x.slice(0, 1, 2).reshape((6, 5))
        return h, h.mT

    def step(h, x):
        h = (h * x[0]).tanh() + x[1]
        return h, h.T

    return Body([(CARRY, (6, 5)), (SEQUENCE, (2, 6, 5))], [CARRY, SEQUENCE], build, step)


@pytest.mark.parametrize(
    ("body", "threads", "order"),
    [
        (selective(), 2, 2),
        (headed(), 3, 1),
        (stacked(), 2, 1),
        (bodies.attending(6, 3, 4), 4, 1),
        (bodies.solving(2), 2, 0),
    ],
    ids=["channels", "matrices of heads", "gaps", "attention", "linear algebra"],
)
def test_parts_match_the_loop(body, threads, order, splits):
    live = torch.tensor([[True], [False], [True], [True]])
    with forgetting_kernels(), using_threads(threads), other_variants(), guard_pages("end"):
        assert_matches_loop(body, "cpu", torch.float64, 4, 1, order, live=live, reverse=True)
    assert all(split.groups > 1 for split in splits[:2])


@pytest.mark.parametrize(("batch", "group_tasks", "row_tasks"), [(1, 2, 1), (8, 1, 2)])
def test_threads_take_channels_only_when_rows_are_few(batch, group_tasks, row_tasks, splits):
    body = selective(256, 16)
    with using_threads(2):
        body.fused(body.operands(100, batch), 100, batch)
    assert [(split.group_tasks, split.row_tasks) for split in splits] == [(group_tasks, row_tasks)]


def test_large_heads_take_turns_in_the_cache(splits):
    with using_threads(1):
        assert_matches_loop(bodies.attending(4, 96, 96), "cpu", torch.float64, 3, 2, order=0)
    assert splits[0].groups == 4


MIXING = {
    "a mean that feeds back": lambda h: (h - h.sum([0]), h),
    "a sum that is squared": lambda h: (h, h.sum([0]) * h.sum([0])),
    "a sum that is compared": lambda h: (h, h.sum([0]) < 0),
    "a maximum": lambda h: (h, h.max([0])),
    "a transpose": lambda h: (h + h.mT, h),
    "a transposed carry": lambda h: (h.mT, h),
    "a square": lambda h: (h @ h, h),
    "a shift": lambda h: (h.graph.join([h.slice(0, 1, 4), h.slice(0, 0, 1)], 0), h),
    "a sort": lambda h: (h, h.mT.argsort().mT),
    "a solve": lambda h: (h.solve(h), h),
    "a regrouping": lambda h: (h.reshape((2, 8)).mT.reshape((4, 4)), h),
}


@pytest.mark.parametrize("name", MIXING)
def test_an_axis_that_is_mixed_is_not_cut(name):
    def found(build):
        return independence(schedule(Body([(CARRY, (4, 4))], [CARRY, SEQUENCE], build, None).scan()).scan)

    assert found(lambda h: (h - h.sum([1]), h.sum([0]) * 2)).size == 4
    assert found(MIXING[name]) is None
