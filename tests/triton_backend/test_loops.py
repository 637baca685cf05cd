"""Each way to run a loop: that it is chosen when it should be, and that it is right."""

import pytest
import torch
from support.bodies import (
    CARRY,
    ROW,
    SEQUENCE,
    WEIGHT,
    Body,
    assert_matches_loop,
    derivatives,
    gated,
    normalised,
    scalar,
    shuffled,
    stateless,
)
from torch.utils._python_dispatch import TorchDispatchMode

import anyorder
from anyorder._backends.triton import stepwise
from anyorder._backends.triton.kernel import TritonKernel
from anyorder._ir.ops import Op

LIVE = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 1, 0]], dtype=torch.bool)


def elementwise(width=70):
    """Wider than one program's lanes."""

    def build(u, h, x):
        h = (u * h + x).apply(Op.TANH)
        return h, h

    ports = [(WEIGHT, (width,)), (CARRY, (width,)), (SEQUENCE, (width,))]
    return Body(ports, [CARRY, SEQUENCE], build, lambda u, h, x: ((u * h + x).tanh(),) * 2)


def rolled(width=70):
    """Its state moves between lanes, so it cannot stay in registers."""

    def build(h, x):
        h = h.graph.join([h.slice(0, 1, width), h.slice(0, 0, 1)], 0) * x
        return h, h

    ports = [(CARRY, (width,)), (SEQUENCE, (width,))]
    return Body(ports, [CARRY, ROW], build, lambda h, x: (h.roll(-1) * x,) * 2)


def run(body, steps, batch=2, dtype=torch.float32, **options):
    with anyorder.backend("triton"):
        return body.fused(body.operands(steps, batch, dtype), steps, batch, **options)


@pytest.mark.parametrize("make", [normalised, shuffled, scalar, stateless, elementwise, rolled])
def test_two_orders_match_the_loop(make):
    assert_matches_loop(make(), "triton", torch.float32, *LIVE.shape, reverse=True, live=LIVE)


@pytest.mark.parametrize("width", [1, 2, 16, 17, 33])
def test_any_width_and_more_rows_than_one_program(width):
    assert_matches_loop(gated(width), "triton", torch.float64, steps=2, batch=5, order=1)


@pytest.mark.parametrize("make", [elementwise, gated, normalised])
def test_a_sequence_is_one_launch(make, launches):
    run(make(), steps=9)
    assert launches.count(9) == 1 and len(launches) <= 2


# The second derivative runs four scans. In one, a mask must be applied before the product as well as after.
@pytest.mark.parametrize(("masked", "kernels"), [(False, 4), (True, 5)])
def test_a_wide_step_is_one_fused_kernel_at_every_order(masked, kernels, small_chip, launches, monkeypatch):
    monkeypatch.setattr(stepwise, "WINDOWS", ())

    def count(steps):
        launches.clear()
        live = torch.ones(steps, 2, dtype=torch.bool) if masked else None
        assert_matches_loop(gated(3), "triton", torch.float64, steps, batch=2, live=live)
        return len(launches)

    assert count(2) - count(1) == kernels


@pytest.mark.parametrize("reverse", [False, True])
def test_recorded_windows_are_reused_with_new_weights_and_lengths(reverse, small_chip, monkeypatch):
    monkeypatch.setattr(stepwise, "WINDOWS", (4, 2))
    body = normalised(5)
    for steps, scale in [(7, 1.0), (8, 0.5)]:
        operands = [x * scale for x in body.operands(steps, 2)]
        live = torch.rand(steps, 2) < 0.8
        with anyorder.backend("triton"), torch.inference_mode(steps == 7):
            found = body.fused(operands, steps, 2, reverse, live)
        torch.testing.assert_close(found, body.loop(operands, steps, 2, reverse, live))


@pytest.mark.parametrize("reverse", [False, True])
def test_coupled_affine_carries_run_in_chunks(reverse, short_chunks, without_repair, launches):
    live = torch.rand(11, 2) < 0.8
    assert_matches_loop(scalar(), "triton", torch.float64, steps=11, batch=2, reverse=reverse, live=live)
    assert launches.count(3) == 2 * 7  # A summary and the real body, for each scan. Derivatives have two.


@pytest.mark.parametrize("reverse", [False, True])
def test_derivatives_that_are_absent_at_first_run_in_chunks(
    reverse, device, short_chunks, without_repair, launches
):
    """Flags say when they begin. Nothing reads the last state, whose slope is infinite."""

    def step(h, x):
        return x.sqrt() * h, h.sin()

    def fused(operands):
        return anyorder.scan(step, *operands, reverse=reverse)[1:]

    def plain(operands):
        (h, xs), ys = operands, []
        for x in xs.flip(0) if reverse else xs:
            h, y = step(h, x)
            ys.append(y)
        return [torch.stack(ys[::-1] if reverse else ys)]

    operands = [torch.rand(2, 3, dtype=torch.float64), torch.rand(11, 2, 3, dtype=torch.float64) + 0.5]
    operands[1][0 if reverse else -1] = 0
    with anyorder.backend("triton"):
        found = derivatives(fused, [x.to(device) for x in operands], 2)
    torch.testing.assert_close(found, derivatives(plain, operands, 2), check_device=False)
    # Each loop in chunks has a summary, the real body, and a repair that spans all steps.
    assert launches.count(3) == 2 * launches.count(11) > 2 * 4


def test_cumprod_in_chunks_is_exact_at_a_zero_in_forward_mode(device, short_chunks, without_repair):
    x = torch.rand(2, 10, dtype=torch.float64) + 0.5
    x[0, 4] = 0

    def second_derivative(cumprod, x):
        def slope(x):
            return torch.func.jvp(cumprod, (x,), (x.cos(),))[1]

        return torch.func.jvp(slope, (x,), (x.exp(),))

    def plain(x):
        products = [x[:, 0]]
        for factor in x.T[1:]:
            products.append(products[-1] * factor)
        return torch.stack(products, 1)

    with anyorder.backend("triton"):
        found = second_derivative(lambda x: anyorder.cumprod(x, 1), x.to(device))
    torch.testing.assert_close(found, second_derivative(plain, x), check_device=False)


@pytest.mark.parametrize(
    "factors",
    [
        [0, 1, 1, 1e30, 1e30, 1, 2, 1, 1],
        [1e30, 1, 1, 1e-30, 1e-30, 1, 2, 1, 1],
        [1e-30, 1, 1, 1e30, 1e30, 1, 2, 1, 1],
    ],
    ids=["zero times overflow", "underflow", "overflow"],
)
def test_a_chunk_whose_product_leaves_the_range_is_repaired(factors, device, short_chunks):
    x = torch.tensor(factors)
    with anyorder.backend("triton"):
        found = anyorder.cumprod(x.to(device), 0)
    torch.testing.assert_close(found.cpu(), x.double().cumprod(0).float(), rtol=1e-6, atol=0)


def test_a_long_row_takes_far_fewer_steps_than_its_length(device, without_repair, launches):
    a, b = torch.rand(2, 600, dtype=torch.float64)
    states = [0.0]
    for factor, term in zip(a.tolist(), b.tolist(), strict=True):
        states.append(factor * states[-1] + term)
    with anyorder.backend("triton"):
        found = anyorder.linear_scan(a.to(device), b.to(device), 0)
    assert found.tolist() == pytest.approx(states[1:], rel=1e-12)
    assert launches == [24, 25, 24, 600]  # The last is the repair, which returns at once.


def test_a_nonlinear_recurrence_is_never_chunked(short_chunks, launches):
    run(elementwise(3), steps=9)
    assert launches == [9]


@pytest.mark.parametrize("wide", [False, True], ids=["persistent", "stepwise"])
def test_any_strides_give_the_same_bits(wide, request):
    if wide:
        request.getfixturevalue("small_chip")
    body = normalised(5)
    weight, gain, context, h, x = body.operands(5, 3)
    strided = [weight, gain, context[:1].expand(3, 5), h.T.contiguous().T, x.repeat_interleave(2, 0)[1::2]]
    with anyorder.backend("triton"):
        found, expected = (body.fused(xs, 5, 3) for xs in (strided, [t.contiguous() for t in strided]))
    assert all(map(torch.equal, found, expected))
    assert all(result._base is None for result in found)


def test_more_results_than_one_kernel_takes_are_shared_among_several(launches):
    def build(h, x):
        return h * x, *(h + number for number in range(130))

    body = Body([(CARRY, (2,)), (SEQUENCE, (2,))], [CARRY] + [SEQUENCE] * 130, build, build)
    torch.testing.assert_close(run(body, 2, dtype=torch.float64), body.loop(body.operands(2, 2), 2, 2))
    assert launches == [1] * 4


def test_offsets_past_two_to_the_31(device, tmp_path):
    size = 2**31 + 3
    if device.type == "cpu":  # A sparse file, of which three pages are touched.
        memory = torch.from_file(str(tmp_path / "memory"), shared=True, size=size)
    else:
        memory = torch.empty(size, device=device)
    x = memory.as_strided((3, 3), (2**30, 1)).copy_(torch.arange(1.0, 10.0).view(3, 3))
    with anyorder.backend("triton"):
        assert anyorder.cumprod(x, 0)[-1].tolist() == [28, 80, 162]
        assert anyorder.cumprod(x, 1)[-1].tolist() == [7, 56, 504]


class NeverReadsAValue(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags), func
        return func(*args, **(kwargs or {}))


def never_reading_a_value(function, *args):
    with NeverReadsAValue():
        return function(*args)


@pytest.mark.parametrize("make", [scalar, normalised])
def test_the_host_never_waits_for_a_value_and_results_repeat(make, short_chunks, small_chip, monkeypatch):
    first, call = run(make(), steps=9), TritonKernel.__call__
    # A mode around the whole call would see only the operator that stands for the scan.
    monkeypatch.setattr(TritonKernel, "__call__", lambda *args: never_reading_a_value(call, *args))
    second = run(make(), steps=9)
    assert all(map(torch.equal, first, second))


def test_nan_stays_in_its_row_and_reaches_a_maximum():
    body = normalised(5)
    operands = body.operands(3, 3)
    operands[-1][1, 1, 2] = torch.nan
    with anyorder.backend("triton"):
        found = body.fused(operands, 3, 3)
    torch.testing.assert_close(found, body.loop(operands, 3, 3), equal_nan=True)

    largest = Body([(SEQUENCE, (5,))], [SEQUENCE], lambda x: [x.max([0])], None)
    with anyorder.backend("triton"):
        (found,) = largest.fused(operands[-1:], 3, 3)
    torch.testing.assert_close(found, operands[-1].amax(2, keepdim=True), equal_nan=True)
