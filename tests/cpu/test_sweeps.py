"""Passes over large matrices, in which products, updates and sums are fused."""

import pytest
import torch
from support.guarded import guard_pages
from support.machine import cpu_settings, other_variants

import anyorder
from anyorder._backends.cpu import variants
from anyorder._backends.cpu.folded_sweeps import FoldedSweep
from anyorder._backends.cpu.program import Loop, Routine, Space
from anyorder._backends.cpu.target import host


def delta_rule(S, k, v):
    S = 0.9 * S
    S = S + k[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, S))[..., None, :]
    return S, torch.einsum("bhk,bhkv->bhv", k.tanh(), S)


def read_by_rows(S, k, v):
    S = S * v.sigmoid()[..., None, :] - (S @ v[..., None]) * v[..., None, :] + k[..., None] * v[..., None, :]
    return S, torch.einsum("bhv,bhkv->bhk", v, S)


def heads_share_a_vector(S, k, v):
    S = torch.exp(-k[..., None].square()) * S + torch.einsum("bhk,bv->bhkv", k, v[:, 0])
    return S, torch.einsum("bhkv,bv->bhk", S, v[:, 1])


def every_reduction(S, k, v):
    S = S * 0.5 + k[..., None] - v[..., None, :]
    counts = (S > 0).sum(-1) + (S > 0).sum(-2)[..., :1]
    return S, S.amax(-1) + (S.amax(-2) + S.amax((-1, -2))[..., None]).sum(-1, True) + counts


def reads_its_neighbours(S, k, v):
    return S.flip(-2) * k[..., None] + S[..., :1, :] + S[..., :1] * v[..., None, :], S.sum(-1)


def reads_the_old_state_last(S, k, v):
    new = S * 0.5 + k[..., None] * v[..., None, :]
    return new, torch.cumsum(S * new.sum(-1, True), -1).sum(-2)


def derivatives(scan, step, dtype, keys, values, order):
    torch.manual_seed(0)
    shapes = (2, 2, keys, values), (3, 2, 2, keys), (3, 2, 2, values)
    S, *xs = leaves = [(torch.randn(shape) / 3).to(dtype).requires_grad_() for shape in shapes]
    found = last = list(scan(lambda S, x: step(S, *x), S, tuple(xs)))
    for _ in range(order):
        last = torch.autograd.grad(sum(y.sin().sum() for y in last), leaves, create_graph=True)
        found += last
    return found


def loop(step, S, xs):
    ys = []
    for x in zip(*xs, strict=True):
        S, y = step(S, x)
        ys.append(y)
    return S, torch.stack(ys)


@pytest.fixture
def programs(monkeypatch):
    found, entry = [], variants.Variant.entry
    monkeypatch.setattr(variants.Variant, "entry", lambda self: found.append(self.program) or entry(self))
    return found


@pytest.mark.parametrize(
    ("step", "dtype", "bits", "keys", "values", "order"),
    [
        (delta_rule, torch.float32, 512, 19, 150, 1),
        (delta_rule, torch.float64, 256, 17, 21, 2),
        (read_by_rows, torch.float32, 128, 33, 9, 1),
        (heads_share_a_vector, torch.float32, 512, 32, 16, 1),
        (every_reduction, torch.float32, 512, 21, 35, 0),
        (every_reduction, torch.float64, 512, 70, 5, 1),
        (reads_its_neighbours, torch.float32, 512, 17, 20, 1),
        (reads_the_old_state_last, torch.float64, 512, 17, 20, 1),
    ],
)
def test_sweeps_match_the_loop(step, dtype, bits, keys, values, order, programs):
    with cpu_settings(bits, 1, None), anyorder.backend("cpu"), guard_pages("end"):
        found = derivatives(anyorder.scan, step, dtype, keys, values, order)
    assert_close(found, derivatives(loop, step, torch.float64, keys, values, order))
    assert all(sweeps(program) for program in programs) and len(programs) > order


@pytest.mark.parametrize(
    ("step", "dtype", "bits", "keys", "values"),
    [
        (heads_share_a_vector, torch.float32, 512, 22, 8),
        (heads_share_a_vector, torch.float64, 512, 40, 2),
        (every_reduction, torch.float32, 512, 44, 4),
        (every_reduction, torch.float32, 128, 6, 2),
        (delta_rule, torch.float32, 256, 6, 4),
    ],
)
def test_short_lines_share_a_vector(step, dtype, bits, keys, values, monkeypatch):
    if bits > host().vector_bits:
        pytest.skip("this processor's vectors are narrower")
    folded, emit = [], FoldedSweep.emit
    monkeypatch.setattr(FoldedSweep, "emit", lambda self, *args: folded.append(emit(self, *args)))
    with cpu_settings(bits, 1, None), other_variants(False), anyorder.backend("cpu"), guard_pages("end"):
        found = derivatives(anyorder.scan, step, dtype, keys, values, 1)
    assert_close(found, derivatives(loop, step, torch.float64, keys, values, 1))
    assert len(folded) >= 2


def assert_close(found, expected):
    for got, want in zip(found, expected, strict=True):
        slack = (1e-4 if got.dtype is torch.float32 else 1e-10) * (1 + want.abs().max().item())
        torch.testing.assert_close(got.double(), want, rtol=0, atol=slack)


def sweeps(program):
    work = [each for stage in program.stages for each in stage.row_work]
    return [each for each in work if isinstance(each, Loop) and each.is_sweep]


@pytest.mark.parametrize(("step", "passes"), [(delta_rule, 2), (read_by_rows, 2), (heads_share_a_vector, 1)])
def test_a_step_and_its_derivative_make_few_passes_and_keep_no_matrix_but_the_state(step, passes, programs):
    with cpu_settings(512, 1, None):
        derivatives(anyorder.scan, step, torch.float32, 32, 32, 1)
    assert [len(sweeps(program)) for program in programs] == [passes] * 2
    for program in programs:
        assert not any(isinstance(work, Routine) for stage in program.stages for work in stage.row_work)
        assert program.sizes[Space.BLOCK] == 0 and program.sizes[Space.SCRATCH] < 2 * 32 * 32 * 4


def test_large_values_that_never_meet_share_their_room(programs):
    def step(S, k, v):
        for _ in range(6):
            S = (S.flip(-1).cumsum(-1) * k[..., None] + v[..., None, :]).tanh()
        return S, S.sum(-1)

    (_, got), (_, want) = (
        derivatives(scan, step, torch.float64, 32, 32, 0) for scan in (anyorder.scan, loop)
    )
    torch.testing.assert_close(got, want)
    (program,) = programs
    assert program.sizes[Space.SCRATCH] < 6 * (2 * 32 * 32 * 8)
