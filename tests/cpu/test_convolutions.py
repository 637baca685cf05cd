"""Convolutions of images large enough for their windows to be read in place and their taps added in place."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.guarded import guard_pages
from support.machine import cpu_settings, using_threads
from support.steps import assert_matches_loop, randn

import anyorder
from anyorder._backends.cpu.program import Loop, MatMul
from anyorder._ir.ops import Op


def gated(h, x, gates, candidate):
    update, reset = F.conv2d(torch.cat([x, h], 1), gates, padding=1).sigmoid().chunk(2, 1)
    return torch.lerp(h, F.conv2d(torch.cat([x, reset * h], 1), candidate, padding=1).tanh(), update)


def normalised(h, x, weight, gain):
    y = F.conv2d(h, weight, padding=(2, 1), dilation=(2, 1)) * gain
    return (y.softmax(1) + F.conv2d(x * y.mean((2, 3), True), weight, padding=1).amax(1, True)).tanh()


def strided(h, x, weight):
    y = F.conv2d(h + x, weight, stride=2).tanh()
    return F.conv_transpose2d(y, weight, stride=2)


def along_a_line(h, x, weight):
    return F.conv1d(h, weight, padding=4, dilation=2)[..., :-4].tanh() + x


def waves(h, x, weight):
    return (h + F.conv2d(F.pad(h, (2, 0, 1, 0), "circular"), weight)).tanh() + x


def automaton(h, x, filters, mix):
    return F.conv2d(F.conv2d(h, filters, padding=1, groups=h.shape[1]).tanh(), mix) + x


def stencil_in_groups(h, x, weight, bias):
    y = F.conv3d(h, weight, bias, (1, 2, 1), (1, 1, 2), (1, 1, 2), groups=2)
    return (y[:, 2:, 1:, 1:] + y[:, :4, :2, :2]).repeat(1, 1, 1, 2, 1).tanh() + x


# The step, the shapes of a row's state and input, and the weights' shapes.
STEPS = {
    step.__name__: (step, *shapes)
    for step, *shapes in [
        (gated, (9, 7, 10), (2, 7, 10), (18, 11, 3, 3), (9, 11, 3, 3)),
        (normalised, (12, 6, 8), (12, 6, 8), (12, 12, 3, 3), (12, 1, 1)),
        (strided, (11, 13, 15), (11, 13, 15), (8, 11, 3, 3)),
        (along_a_line, (33, 40), (33, 40), (33, 33, 3)),
        (waves, (2, 17, 19), (2, 17, 19), (2, 2, 2, 3)),
        (automaton, (4, 9, 17), (4, 9, 17), (12, 1, 3, 3), (4, 12, 1, 1)),
        (stencil_in_groups, (4, 2, 4, 9), (4, 2, 4, 9), (6, 2, 2, 2, 3), (6,)),
    ]
}


def check(name, dtype=torch.float32, order=1, batch=2, size=None, backend="cpu"):
    step, state, inputs, *shapes = STEPS[name]
    state, inputs = [shape if size is None else (shape[0], *size) for shape in (state, inputs)]
    weights = [randn(*shape, dtype=dtype, scale=math.prod(shape[1:]) ** -0.5) for shape in shapes]
    init, xs = randn(batch, *state, dtype=dtype), randn(2, batch, *inputs, dtype=dtype)
    assert_matches_loop(
        lambda h, x: (step(h, x, *weights), h), init, xs, weights, order=order, backend=backend
    )


@pytest.mark.parametrize("name", STEPS)
def test_matches_the_loop_and_stays_inside_its_tensors(name):
    with guard_pages("end"):
        check(name)
    check(name, torch.float64, order=2, backend="eager")


def test_second_order_in_float64():
    check("gated", torch.float64, order=2)


def test_threads_take_whole_images_even_if_each_gets_one(splits):
    with using_threads(2):
        check("gated", batch=2, size=(32, 32))
    assert {split.row_tasks for split in splits} == {2}


@pytest.mark.parametrize("split_axis", ["rows", "features"])
def test_narrow_vectors_on_threads_with_more_rows_than_a_line_has_pixels(split_axis):
    with cpu_settings(256, threads=2, split_axis=split_axis):
        check("gated", batch=1)
        check("gated", batch=23)


def test_windows_are_not_copied_and_taps_add_into_one_buffer(programs):
    check("gated", size=(30, 20))  # The weights' gradients take this many pixels in several calls.
    assert len(programs) == 2
    for program in programs:
        stages = program.stages
        products = [work for stage in stages for work in stage.products if isinstance(work, MatMul)]
        assert [product.accumulates for product in products] == [False, True, True] * 2
        loops = [work for stage in stages for work in stage.row_work if isinstance(work, Loop)]
        assert max(math.prod(loop.shape) for loop in loops) <= 18 * 30 * 20
        turned = [node.shape[-1] for node in program.scan.nodes if node.op is Op.TRANSPOSE]
        assert 18 not in turned and len(turned) <= 4  # The state and the input, but not the gates.


def test_an_infinite_pixel_reaches_only_its_own_windows():
    weight, image = torch.rand(17, 11, 3, 3) + 0.1, torch.rand(1, 1, 11, 8, 9)
    image[..., 3, -1] = math.inf

    def gradients(convolve):
        leaves = [tensor.clone().requires_grad_() for tensor in (image, weight)]
        y = convolve(*leaves)
        return y, torch.autograd.grad(y, leaves, y.detach())

    def in_a_scan(images, weight):
        with anyorder.backend("cpu"):
            return anyorder.scan(lambda _, x: (None, F.conv2d(x, weight)), None, images)[1]

    expected = gradients(lambda images, weight: F.conv2d(images[0], weight)[None])
    torch.testing.assert_close(gradients(in_a_scan), expected)
