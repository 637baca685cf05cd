"""Sorts, gathers, scatters and recurrences along features: short ones in a kernel, long ones outside."""

import pytest
import torch
from support.bodies import CARRY, SEQUENCE, Body, addressed, assert_matches_loop, counted, looked_up
from support.machine import FULL_LENGTH

import anyorder
from anyorder._ir.ops import DType, Op

LIVE = torch.tensor([[1, 0], [0, 1], [1, 1]], dtype=torch.bool)
WIDTHS = [1, 11, 35]


def ranked(width):
    """Two lines, which arrive in pieces and of which only parts are read."""

    def build(h, x):
        order = h.graph.join([h.slice(1, 0, 3), x.slice(1, 3, width)], 1).argsort()
        best = x.gather(order.slice(1, 1, width, 2))
        h = (h.recur(x, True).scatter(order, width) + h.recur(h)).apply(Op.SIN)
        return h, best, h.gather(order).slice(1, 2, 4)

    def step(h, x):
        order = torch.cat([h[:, :3], x[:, 3:]], 1).argsort(dim=1)
        ahead, behind = [h[:, 0]], [x[:, -1]]
        for i in range(1, width):
            ahead.append(h[:, i] * ahead[-1] + h[:, i])
            behind.insert(0, h[:, -1 - i] * behind[0] + x[:, -1 - i])
        h = (torch.stack(behind, 1).gather(1, order.argsort(dim=1)) + torch.stack(ahead, 1)).sin()
        return h, x.gather(1, order[:, 1::2]), h.gather(1, order)[:, 2:4]

    return Body([(CARRY, (2, width)), (SEQUENCE, (2, width))], [CARRY, SEQUENCE, SEQUENCE], build, step)


@pytest.mark.parametrize(
    "body",
    [ranked(6), ranked(35), addressed(), counted(9), counted(35), looked_up()],
    ids=["short", "long", "a memory", "short integers", "long integers", "tokens"],
)
def test_derivatives_match_the_loop(body):
    assert_matches_loop(body, "triton", torch.float64, *LIVE.shape, order=2 if FULL_LENGTH else 1, live=LIVE)


def test_short_lines_leave_a_sequence_in_one_launch(launches):
    assert_matches_loop(ranked(6), "triton", torch.float32, steps=3, batch=9, order=0)
    assert launches == [3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_ties_specials_and_indices_out_of_range(width, dtype):
    def build(x, finite, index):
        return x.argsort(), x.gather(index), finite.scatter(index, 3), x.recur(finite)

    specials = torch.tensor([torch.nan, -0.0, 1, torch.inf, 0, 1, torch.nan, -torch.inf], dtype=dtype)
    x, finite = specials.repeat(5)[None, None, :width], torch.randn(1, 1, width, dtype=dtype)
    index = torch.cat([torch.tensor([2**40, -(2**40), 1]), torch.randint(-2, width + 2, (width,))])
    index = index[None, None, :width]
    ports = [(SEQUENCE, (width,)), (SEQUENCE, (width,)), (SEQUENCE, (width,), DType.INT64)]
    with anyorder.backend("triton"):
        order, taken, added, running = Body(ports, [SEQUENCE] * 4, build, None).fused(
            [x, finite, index], 1, 1
        )
    assert torch.equal(order, x.argsort(dim=-1, stable=True))
    assert taken.numpy().tobytes() == x.gather(-1, index.clamp(0, width - 1)).numpy().tobytes()
    torch.testing.assert_close(added, x.new_zeros(1, 1, 3).scatter_add(-1, index.clamp(0, 2), finite))
    states = [finite[..., 0]]  # The first factor, a NaN, is never read.
    for i in range(1, width):
        states.append(x[..., i] * states[-1] + finite[..., i])
    torch.testing.assert_close(running, torch.stack(states, -1), rtol=0, atol=0, equal_nan=True)
