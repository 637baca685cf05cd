"""The generated kernels on every target, and under every way of splitting a launch."""

from unittest import mock

import pytest
import torch
from support.bodies import (
    BODIES,
    CARRY,
    ROW,
    SEQUENCE,
    WEIGHT,
    Body,
    addressed,
    assert_matches_loop,
    derivatives,
    gated,
    normalised,
    shuffled,
)
from support.guarded import guard_pages

import anyorder
from anyorder._backends.cpu import layouts, loops, memory
from anyorder._backends.cpu.driver import kernel_module
from anyorder._backends.cpu.frame import Reading
from anyorder._backends.cpu.lowering import lower
from anyorder._backends.cpu.runtime import Runtime, runtime_module
from anyorder._backends.cpu.target import Target, host
from anyorder._bridge.choice import choose
from anyorder._bridge.launch import launch
from anyorder._ir.ops import DType
from anyorder._transforms.bundles import bundle
from anyorder._transforms.schedule import schedule


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("bits", [128, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_narrower_vectors(bits, dtype, monkeypatch, fresh_kernels):
    if bits >= host().vector_bits:
        pytest.skip("this processor's own vectors are no wider")
    monkeypatch.setenv("ANYORDER_VECTOR_BITS", str(bits))
    for make in (gated, normalised, shuffled, addressed):
        assert_matches_loop(make(), "cpu", dtype, order=2 if make is gated else 1)
    assert choose(gated().scan(), torch.device("cpu"), "cpu").kernel._variants.target.vector_bits == bits


@pytest.mark.parametrize(
    ("target", "magic"),
    [
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon", 128, 32), b"\x7fELF"),
        (Target("arm64-apple-macosx11.0", "apple-m1", "", 128, 32), b"\xcf\xfa\xed\xfe"),
        (Target("x86_64-pc-windows-msvc", "x86-64-v3", "", 256, 16), b"\x7fELF"),
    ],
    ids=lambda value: getattr(value, "triple", ""),
)
def test_other_systems_compile(target, magic):
    for dtype, bodies in ((DType.FLOAT32, BODIES), (DType.FLOAT64, [gated])):
        programs = [lower(schedule(make().scan(masked=True, dtype=dtype)), target) for make in bodies]
        programs.append(
            lower(schedule(bundle(schedule(gated(2, 3).scan(masked=True, dtype=dtype)).scan, 4)), target, 4)
        )
        modules = [kernel_module(program, target, lambda _: Runtime(8, 16, 24)) for program in programs]
        for module in (runtime_module(target, dtype), *modules):
            assert target.emit_object(module).startswith(magic)


def test_rows_split_among_threads_in_chunks_and_blocks(threads, splits):
    threads(3)
    assert_matches_loop(gated(), "cpu", torch.float32, steps=2, batch=800, order=1)
    assert all(split.row_tasks == 3 and split.chunk_rows < 800 / 3 for split in splits)
    splits.clear()
    assert_matches_loop(normalised(), "cpu", torch.float64, steps=150, batch=7, order=1, reverse=True)
    assert all(split.row_tasks == 3 and split.block_steps < 150 for split in splits)


@pytest.mark.parametrize("width", [208, 203], ids=["whole vectors", "ragged"])
def test_fewer_rows_than_threads_split_the_features(width, threads, splits):
    threads(4)
    assert_matches_loop(gated(width, 70), "cpu", torch.float32, steps=3, batch=2)
    assert all(split.feature_tasks == 4 for split in splits)


def test_groups_split_among_threads(threads, splits):
    threads(2)
    body = gated()
    wx, wh, *rest = body.operands(30, 3)
    ensemble = torch.stack([wh * scale for scale in (1, 0.5, -1, 0.1, 0.7)])

    def gradients(run):
        return lambda wh: torch.func.grad(lambda *ws: run([*ws, *rest], 30, 3)[2].sin().sum(), (0, 1))(wx, wh)

    with anyorder.backend("cpu"):
        got = torch.func.vmap(gradients(body.fused))(ensemble[:4])
    assert all(split.group_tasks == 2 for split in splits)
    expected = zip(*map(gradients(body.loop), ensemble[:4]), strict=True)
    torch.testing.assert_close(got, tuple(map(torch.stack, expected)))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_results_repeat_bitwise(count, threads):
    threads(count)
    body = gated()
    operands = [x.float() for x in body.operands(40, 37)]
    with anyorder.backend("cpu"):
        first, second = (derivatives(lambda xs: body.fused(xs, 40, 37), operands, 2) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_new_sizes_compile_nothing(monkeypatch):
    body = gated()
    derivatives(lambda xs: body.fused(xs, 4, 3), body.operands(4, 3), 2)
    monkeypatch.setattr(Target, "emit_object", lambda *_: pytest.fail("compiled again"))
    for steps, batch in ((1, 1), (9, 70), (300, 2)):
        assert_matches_loop(body, "cpu", torch.float64, steps, batch)


def decay():
    def build(rate, h):
        return h * rate, h * rate

    return Body([(ROW, (3,)), (CARRY, (3,))], [CARRY, SEQUENCE], build, build).scan(dtype=torch.float32)


def test_subnormal_results_are_kept_on_every_thread(threads):
    threads(2)
    _, powers = launch(decay(), [torch.full((64, 3), 0.5), torch.ones(64, 3)], 140, 64)
    assert powers[-1].eq(2.0**-140).all()


@pytest.mark.parametrize("layout", ["transposed", "step 2", "stride 0", "negated"])
def test_any_strides(layout):
    body = gated()

    def laid_out(x):
        if layout == "transposed":
            return x.transpose(0, -1).contiguous().transpose(0, -1)
        if layout == "step 2":
            return torch.stack([x, -x], -1)[..., 0]
        return x[..., :1].expand(x.shape) if layout == "stride 0" else torch._neg_view(x)

    def through(run):
        return derivatives(
            lambda xs: map(laid_out, run(list(map(laid_out, xs)), 4, 3)), body.operands(4, 3), 2
        )

    with anyorder.backend("cpu"):
        torch.testing.assert_close(through(body.fused), through(body.loop))


@pytest.mark.parametrize("time_last", [False, True])
def test_scalar_scans_take_rows_side_by_side(time_last, threads):
    def build(rate, scale, h, a):
        return a * h + rate, h * scale, h * a

    threads(2)
    body = Body([(WEIGHT, ()), (ROW, ()), (CARRY, ()), (SEQUENCE, ())], [CARRY, SEQUENCE, ROW], build, build)
    *rest, a = body.operands(200, 47)
    a = a.T.contiguous().T if time_last else a
    with anyorder.backend("cpu"):
        got = body.fused([*rest, a], 200, 47, reverse=True)
    torch.testing.assert_close(got, body.loop([*rest, a], 200, 47, reverse=True))
    assert got[1].stride() == a.stride()


def test_pooled_memory_is_reused_only_after_its_last_view_is_gone():
    allocate = memory.allocator((1 << 19,), (1,), torch.float32)
    first = allocate()
    address, view = first.data_ptr(), first[5:].detach()
    del first
    other = allocate()
    assert other.data_ptr() != address
    del view
    assert allocate().data_ptr() == address


def test_pooled_memory_is_not_reused_while_its_storage_or_an_array_holds_it():
    allocate = memory.allocator((1 << 19,), (1,), torch.float32)
    storage, array = allocate().untyped_storage(), allocate().numpy()
    others = [allocate() for _ in range(3)]
    assert {storage.data_ptr(), array.ctypes.data}.isdisjoint(other.data_ptr() for other in others)


@pytest.mark.parametrize("size", [0, 1 << 23])
def test_a_pooled_result_fits_its_storage_and_can_be_resized(size):
    allocate = memory.allocator((300_001,), (1,), torch.float32)
    for _ in range(2):
        result = allocate()
        assert result.untyped_storage().nbytes() == result.nbytes
        assert result.untyped_storage().resize_(size).nbytes() == size
        del result


def test_a_freed_storage_is_refused_even_after_a_good_launch():
    body = gated()
    operands = body.operands(4, 3)
    body.fused(operands, 4, 3)
    operands[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        body.fused(operands, 4, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("batch", "forward"), [(2, Reading.BY_DOTS), (9, Reading.PACKED)])
@pytest.mark.parametrize("width", [208, 203])
def test_short_calls_read_matrices_where_they_lie(
    width, batch, forward, dtype, threads, monkeypatch, fresh_kernels
):
    seen, decide = [], layouts.with_reading
    monkeypatch.setattr(layouts, "with_reading", lambda *args: seen.append(decide(*args)) or seen[-1])
    threads(3)
    with guard_pages("end"):
        assert_matches_loop(gated(width, 70), "cpu", dtype, steps=2, batch=batch, order=1)
    assert seen[1].transposed_reading == forward
    assert Reading.IN_PLACE in {layout.reading for layout in seen}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(32, 32), (37, 21), (9, 70)])
def test_a_transposed_value_is_turned_in_squares(shape, dtype):
    def step(h, x):
        h = torch.tanh(h + x.mT)
        return h, torch.cat([h.mT * x, x], -1)

    h, xs = torch.randn(2, *shape, dtype=dtype), torch.randn(3, 2, *shape[::-1], dtype=dtype)
    with (
        mock.patch.object(loops, "_transpose", wraps=loops._transpose) as turning,
        anyorder.backend("cpu"),
        guard_pages("end"),
    ):
        ys = anyorder.scan(step, h, xs)[1]
    assert turning.called
    for x, y in zip(xs, ys, strict=True):
        h, expected = step(h, x)
        torch.testing.assert_close(y, expected)
