"""Kernels whose vectors lie across rows."""

import pytest
import torch
from support import bodies
from support.bodies import CARRY, ROW, SEQUENCE, WEIGHT, Body, assert_matches_loop, derivatives
from support.guarded import SIDES, guard_pages
from support.machine import cpu_settings, other_variants, using_threads

import anyorder
from anyorder._backends.cpu import row_work
from anyorder._backends.cpu.target import host
from anyorder._ir.ops import DType, Op


def indexed(width=5):
    """Every lookup that has an elementwise form, with indices on both sides of the range."""

    def build(table, h, x, token):
        index = token * 2 - 2
        h = (h.gather(index) + x.scatter(index, width) + table.take(index).sum([1]).reshape((width,))).apply(
            Op.TANH
        )
        return h, h.recur(x) + h.recur(x, True), index < 3

    def step(table, h, x, token):
        index = (token * 2 - 2).clamp(0, width - 1)
        h = (h[index] + torch.zeros_like(x).index_add(0, index, x) + table[index].sum(1)).tanh()
        ahead, behind = [x[0]], [x[-1]]
        for i in range(1, width):
            ahead.append(h[i] * ahead[-1] + x[i])
            behind.insert(0, h[-1 - i] * behind[0] + x[-1 - i])
        return h, torch.stack(ahead) + torch.stack(behind), index < 3

    ports = [(WEIGHT, (width, 2)), (CARRY, (width,)), (SEQUENCE, (width,)), (SEQUENCE, (width,), DType.INT64)]
    return Body(ports, [CARRY, SEQUENCE, SEQUENCE], build, step)


NARROW = {
    "gated": lambda: bodies.gated(3, 2),
    "normalised": lambda: bodies.normalised(3),
    "shuffled": bodies.shuffled,
    "scalar": bodies.scalar,
    "stateless": lambda: bodies.stateless(2),
    "two precisions": lambda: bodies.two_precisions(2),
    "attending": lambda: bodies.attending(2, 2, 5),
    "solving": lambda: bodies.solving(3),
    "indexed": indexed,
}


@pytest.mark.parametrize("name", NARROW)
def test_bundles_match_the_loop(name, programs):
    dtype = torch.float64 if name in ("normalised", "solving", "two precisions") else torch.float32
    with cpu_settings(512, threads=2, split_axis="rows"), other_variants(), guard_pages("end"):
        assert_matches_loop(
            NARROW[name](), "cpu", dtype, 7, 19, order=1, live=torch.rand(7, 19) < 0.8, reverse=True
        )
    assert programs and all(program.bundle > 1 for program in programs)


@pytest.mark.parametrize("bits", sorted({128, host().vector_bits}))
@pytest.mark.parametrize("batch", [2, 5, 8, 37])
def test_values_of_any_size_and_layout_are_staged(batch, bits, programs):
    """Each sequence is passed on and added up, and the total must count each row once."""
    ports = [(SEQUENCE, (size,)) for size in (1, 2, 3, 5, 17)] + [
        (SEQUENCE, (size,), DType.BOOL) for size in (1, 6)
    ]

    def build(*xs):
        return *xs, xs[2], xs[1]

    body = Body(ports, [SEQUENCE] * len(ports) + [ROW, WEIGHT], build, build)
    layouts = [
        lambda x: x,
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x[:, :1].expand(x.shape),
    ]
    with cpu_settings(bits, threads=2, split_axis="rows"), other_variants(), anyorder.backend("cpu"):
        for side in SIDES:
            for laid_out in layouts:
                xs = [laid_out(x) for x in body.operands(3, batch, torch.float32)]
                with guard_pages(side):
                    torch.testing.assert_close(
                        body.fused(xs, 3, batch), [*xs, xs[2].sum(0), xs[1].sum((0, 1))]
                    )
    assert all(program.bundle > 1 for program in programs)


def test_bundles_in_groups_and_in_a_program_that_is_cut_up(programs, monkeypatch):
    monkeypatch.setattr(row_work, "_MOST_LOOPS_IN_PLACE", 1)
    body = bodies.gated(2, 1)
    weight, *rest = body.operands(3, 9)

    def gradient(run):
        return torch.func.grad(lambda w: run([w, *rest], 3, 9)[2].sin().sum())

    with cpu_settings(512, threads=2, split_axis="groups"), other_variants(), anyorder.backend("cpu"):
        got = torch.func.vmap(gradient(body.fused))(torch.stack([weight, -weight]))
    torch.testing.assert_close(got, torch.stack([gradient(body.loop)(w) for w in (weight, -weight)]))
    assert all(program.bundle > 1 for program in programs)


@pytest.mark.parametrize(
    ("body", "batch", "is_bundled"),
    [
        (bodies.scalar(), 64, True),
        (bodies.scalar(), 1, False),
        (bodies.gated(2, 1), 64, True),
        (bodies.gated(32, 32), 64, False),
    ],
)
def test_only_many_narrow_rows_are_bundled(body, batch, is_bundled, programs):
    with using_threads(2):
        derivatives(lambda xs: body.fused(xs, 50, batch), body.operands(50, batch, torch.float32), 1)
    assert {program.bundle > 1 for program in programs} == {is_bundled}
