"""Convolution, pooling and padding in a step, against the plain loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.per_row import ROWS, assert_use_matches_loop, rows_kept_apart
from support.steps import assert_matches_loop, loop, randn
from torch import nn

import anyorder
from anyorder._ir.ops import Op
from anyorder._lowering.program import Program

LINE, IMAGE, VOLUME = (4, 9), (4, 5, 6), (2, 4, 3, 5)

# The use, a row's shape, and the weights' shapes.
CONVOLUTIONS = {
    "1d": (F.conv1d, LINE, (5, 4, 3), (5,)),
    "1d, strided": (lambda h, w: F.conv1d(h, w, None, 2, 3, 2), LINE, (5, 4, 3)),
    "many taps": (lambda h, w: F.conv1d(h, w, None, 2, 12, 2), LINE, (5, 4, 11)),
    "many channels, depthwise": (lambda h, w: F.conv1d(h, w, padding=1, groups=9), (9, 5), (18, 1, 3)),
    "many taps, depthwise": (lambda h, w: F.conv1d(h, w, padding=8, groups=4), LINE, (4, 1, 16)),
    "many taps, 2d": (lambda h, w: F.conv2d(h, w, None, (1, 2), 4), IMAGE, (2, 4, 9, 10)),
    "causal": (lambda h, w, b: F.conv1d(h, w, b, padding=3, groups=4)[..., :9], LINE, (4, 1, 4), (4,)),
    "one window": (lambda h, w: F.conv1d(h, w, groups=4), LINE, (4, 1, 9)),
    "2d": (lambda h, w, b: F.conv2d(h, w, b, padding=1), IMAGE, (3, 4, 3, 3), (3,)),
    "2d, uneven": (lambda h, w: F.conv2d(h, w, None, (2, 3), (0, 2), (2, 1)), IMAGE, (3, 4, 2, 3)),
    "same": (lambda h, w: F.conv2d(h, w, padding="same", dilation=2), IMAGE, (3, 4, 2, 3)),
    "pointwise": (lambda h, w: F.conv2d(h, w, stride=2), IMAGE, (1, 4, 1, 1)),
    "one channel": (lambda h, w: F.conv2d(h[:, :1], w), IMAGE, (3, 1, 2, 2)),
    "groups": (lambda h, w, b: F.conv2d(h, w, b, groups=2), IMAGE, (6, 2, 2, 3), (6,)),
    "depthwise": (lambda h, w, b: F.conv2d(h, w, b, padding=1, groups=4), IMAGE, (8, 1, 3, 3), (8,)),
    "many channels": (lambda h, w: F.conv2d(h, w, None, (2, 1), 1, (2, 1)), (11, 6, 4), (2, 11, 3, 3)),
    "many channels, groups": (lambda h, w: F.conv1d(h, w, groups=2), (64, 4), (4, 32, 2)),
    "3d": (lambda h, w: F.conv3d(h, w, None, (1, 2, 1), 1), VOLUME, (3, 2, 2, 3, 2)),
    "a filter for each row": (
        lambda h: F.conv1d(h.view(1, -1, 9), h[..., :2], groups=ROWS).view(ROWS, 8),
        LINE,
    ),
    "transposed": (lambda h, w, b: F.conv_transpose1d(h, w, b), LINE, (4, 5, 3), (5,)),
    "transposed, 2d": (
        lambda h, w: F.conv_transpose2d(h, w, None, (2, 3), (1, 0), (1, 2), 2, (1, 2)),
        IMAGE,
        (4, 3, 3, 2),
    ),
    "transposed, depthwise": (
        lambda h, w: F.conv_transpose3d(h, w, None, 2, groups=2),
        VOLUME,
        (2, 1, 2, 1, 2),
    ),
}
OTHERS = {
    "max 1d": (lambda h: F.max_pool1d(h, 3, 2, 1), LINE),
    "max 2d": (lambda h: F.max_pool2d(h, 2), IMAGE),
    "max, ragged": (lambda h: F.max_pool2d(h, (2, 3), 2, 1, (2, 1), True, return_indices=True), IMAGE),
    "max, wide": (lambda h: F.max_pool1d(h, 8, 4, 2, return_indices=True), LINE),
    "max 3d": (lambda h: F.max_pool3d(h, 2, 1, return_indices=True), VOLUME),
    "average 1d": (lambda h: F.avg_pool1d(h, 3, 2, 1), LINE),
    "average, ragged": (lambda h: F.avg_pool2d(h, 3, 2, 1, ceil_mode=True), IMAGE),
    "average, no padding": (lambda h: F.avg_pool2d(h, (5, 2), 2, 1, count_include_pad=False), IMAGE),
    "average, divisor": (lambda h: F.avg_pool3d(h, 2, divisor_override=3), VOLUME),
    "adaptive max": (lambda h: F.adaptive_max_pool2d(h, (2, 4), return_indices=True), IMAGE),
    "adaptive average": (lambda h: F.adaptive_avg_pool2d(h, (3, 4)), IMAGE),
    "global": (lambda h: (F.adaptive_avg_pool1d(h, 1), F.adaptive_max_pool1d(h, 1)), LINE),
    "unfold": (lambda h: (h.unfold(-1, 2, 3), h.unfold(1, 3, 1)), LINE),
    "patches": (lambda h: F.unfold(h, 2, padding=1), IMAGE),
    "fold": (lambda h: F.fold(h, (5, 4), (2, 2), (2, 1), 1, 2), LINE),
    "reflect": (lambda h: F.pad(h, (2, -1, 0, 3), "reflect"), IMAGE),
    "replicate": (lambda h: F.pad(h, (-2, 1, 3, 0), "replicate"), IMAGE),
}
USES = CONVOLUTIONS | OTHERS


@pytest.mark.parametrize("name", USES)
def test_matches_the_loop_to_second_order(name):
    assert_use_matches_loop(*USES[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["causal", "many channels", "transposed", "max, ragged"])
def test_as_a_kernel(name, dtype):
    assert_use_matches_loop(*USES[name], backend="cpu", dtype=dtype, order=1 + (dtype is torch.float32))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_a_module_with_each_padding_mode(mode):
    layer = nn.Conv2d(2, 2, (3, 2), padding="same", padding_mode=mode).double()

    def step(h, x):
        return layer(h + x).tanh(), None

    with rows_kept_apart():
        assert_matches_loop(
            step, randn(3, 2, 4, 3), randn(2, 3, 2, 4, 3), layer.parameters(), backend="eager"
        )


def test_a_filter_stays_the_matrix_of_a_product(monkeypatch):
    ops, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, *args: ops.extend(self.scan.nodes) or run(self, *args))
    assert_use_matches_loop(*USES["2d"], order=0)
    assert [node.op for node in ops if node.op in (Op.MATMUL, Op.BMM, Op.GATHER)] == [Op.MATMUL]


@pytest.mark.parametrize("options", [(2,), (3, 1, 1), (2, 1, 1, 2), (6, 3, 2)])
def test_tied_maxima_give_their_gradient_to_the_one_that_pytorch_picks(options):
    xs = torch.randint(2, (2, 3, 2, 6, 6)).double()
    xs[:, 0] = -math.inf

    def step(h, x):
        return h, F.max_pool2d(x, *options, return_indices=True)

    assert_matches_loop(step, torch.zeros(3), xs.requires_grad_(), backend="eager", order=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda h: F.conv1d(h, torch.ones(2, 3, 2)),
        lambda h: F.conv1d(h, torch.ones(2, 4, 10)),
        lambda h: F.conv1d(h, torch.ones(2, 4, 2), torch.ones(1)),
        lambda h: F.max_pool1d(h, 2, padding=2),
        lambda h: F.pad(h, (9, 0), "reflect"),
    ],
)
def test_bad_arguments_raise_what_the_loop_raises(use):
    errors = []
    for run in (loop, anyorder.scan):
        with pytest.raises(RuntimeError) as caught:
            run(lambda h, _: (h, use(h)), torch.ones(3, *LINE), steps=2)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
