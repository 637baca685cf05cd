"""Correct code passes, and is really checked rather than left unresolved."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import anyorder


class Cube(torch.autograd.Function):
    """Right at every order, with no forward mode."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class NumpyCumsum(torch.autograd.Function):
    """Linear, and rounded to float32 where PyTorch cannot see. Its backward is itself, reversed."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.cumsum(x.detach().numpy().astype(np.float32), axis=0)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return NumpyCumsum.apply(grad.flip(0)).flip(0)


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: F.linear(x, self.weight, self.bias).tanh(), x, use_reentrant=False)


class WithSpare(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.spare = nn.Parameter(randn(2))


@dataclasses.dataclass(frozen=True)
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def float32_only(fn):
    def guarded(*args):
        assert all(x.dtype == torch.float32 for x in args)
        return fn(*args)

    return guarded


def relu_net(*widths):
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def closing_over(weight):
    return lambda x: torch.tanh(x @ weight)


def mean_square_of(model):
    return float32_only(lambda x: model(x).square().mean())


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16)

    def encode(x, mask):
        with sdpa_kernel(SDPBackend.MATH):
            return layer(x, mask)

    return encode, (randn(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5))


def on_kinks():
    return torch.tensor([0.0, 1e-9, -1e-9, 1e-4, 0.0, 1.0, 1.0, -0.5])


CORRECT = {
    "float64": lambda: (lambda x, w: torch.tanh(x @ w), (randn(3, 4).double(), randn(4, 2).double())),
    "float16": lambda: (torch.tanh, randn(3, 4).half()),
    "bfloat16": lambda: (nn.Linear(4, 3).bfloat16(), randn(3, 4).bfloat16()),
    "complex": lambda: (lambda z: (z * z.conj()).exp() * z, randn(5, dtype=torch.cfloat)),
    "scalar": lambda: (torch.sin, torch.tensor(0.3)),
    "custom op": lambda: (Cube.apply, randn(3, 4)),
    "float32 only": lambda: (float32_only(lambda x: x.softmax(-1)), randn(3, 7)),
    "closes over float32": lambda: (closing_over(randn(4, 5)), randn(3, 4)),
    "float32 inside": lambda: (lambda x: x + x.float().sin().double(), randn(9).double()),
    "float32 hidden in numpy": lambda: (lambda x: x + NumpyCumsum.apply(x).sin(), randn(9).double()),
    "autocast": lambda: (torch.autocast("cpu")(lambda x, w: (x @ w).float()), (randn(3, 4), randn(4, 2))),
    "dropout": lambda: (nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Tanh()), randn(3, 4)),
    "noise": lambda: (
        lambda x: torch.sin(x + torch.randn_like(x) + random.random() + np.random.rand()),
        randn(20),
    ),
    "batch norm": lambda: (nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU()), randn(4, 2, 9)),
    "batch norm in float32": lambda: (
        float32_only(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())),
        randn(8, 4),
    ),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), randn(3, 4)),
    "spectral norm by hook": lambda: (nn.utils.spectral_norm(nn.Linear(4, 4)), randn(3, 4)),
    "constant by cancellation": lambda: (float32_only(lambda x: F.layer_norm(x, [5]).sum()), randn(3, 5)),
    "saturated softmax": lambda: (nn.Softmax(0), torch.tensor([43.0, 0.0, -7.0])),
    "class weights": lambda: (F.nll_loss, (randn(2, 3), torch.tensor([0, 2]), torch.rand(3))),
    "relu on its kink": lambda: (torch.relu, on_kinks()),
    "relu at zeros": lambda: (lambda x: x.relu() ** 2, torch.zeros(4)),
    "abs squared": lambda: (lambda x: x.abs() ** 2, on_kinks()),
    "kinks in float32": lambda: (float32_only(lambda x: x.abs() * x.clamp(-0.5, 1).exp()), on_kinks()),
    "tied maximum": lambda: (lambda x: (x.max(0), x.amax()), torch.ones(4)),
    "tied median": lambda: (lambda x: x.median(0), torch.ones(3)),
    "tied sort": lambda: (lambda x: x.sort().values.cumsum(0).sin(), on_kinks()),
    "steps": lambda: (lambda x: x.round() + (x > 0) * 1.0, randn(50)),
    "relu network": lambda: (relu_net(100, 256, 256, 10), randn(64, 100)),
    "relu network in float32": lambda: (mean_square_of(relu_net(8, 16, 16, 3)), randn(4, 8)),
    "in place": lambda: (nn.ReLU(inplace=True), randn(5)),
    "linear": lambda: (lambda x, y: 2 * x - y, (randn(3), randn(3))),
    "identity": lambda: (lambda x: x, randn(3)),
    "unused": lambda: (WithSpare(), randn(2, 3)),
    "integers": lambda: (nn.Embedding(5, 3, padding_idx=0, sparse=True), torch.tensor([0, 3, 3])),
    "labels": lambda: (F.cross_entropy, (randn(4, 3), torch.tensor([0, 2, 1, 1]))),
    "nested": lambda: (
        lambda pair, scale: {
            "a": [pair.first.sin(), None],
            "b": Pair(pair.second * scale, pair.first.argmax()),
        },
        {"pair": Pair(randn(3), randn(2)), "scale": 2.0},
    ),
    "aliased": lambda: (torch.mul, (randn(3),) * 2),
    "strided": lambda: (torch.mul, (randn(6, 4)[::2].T, randn(3).expand(4, 3))),
    "empty": lambda: (lambda x, y: (x.sin(), y.sin()), (randn(0, 3), randn(2))),
    "infinite outputs": lambda: (
        lambda x: x.masked_fill(torch.eye(3) > 0, -torch.inf).log_softmax(1),
        randn(3, 3),
    ),
    "data-dependent shape": lambda: (lambda x: x[x > 0].sin(), randn(40)),
    "huge": lambda: (lambda x: x**3, 1e8 * randn(5)),
    "huge and fast": lambda: (torch.sin, 1e5 * randn(5)),
    "tiny": lambda: (lambda x: x / x.norm(), 1e-8 * randn(5)),
    "tiny beside one": lambda: (float32_only(torch.exp), 1e-20 * randn(5)),
    "mixed scales": lambda: (torch.log, torch.logspace(-6, 3, 10)),
    "large offset": lambda: (float32_only(lambda x: x.sin() + 100), randn(5)),
    "saturated": lambda: (torch.tanh, torch.tensor([9.5, -11.0, 12.0])),
    "edge of the domain": lambda: (
        F.binary_cross_entropy,
        (torch.tensor([0.01, 0.999]), torch.tensor([0.0, 1.0])),
    ),
    "wrapped builtin": lambda: (torch.vmap(torch.dot), (randn(2, 3), randn(2, 3))),
    "renormalised embedding": lambda: (nn.Embedding(3, 4, max_norm=0.5), torch.tensor([0, 2])),
    "checkpoint": lambda: (Checkpointed(3, 4), randn(2, 3)),
    "LSTM": lambda: (nn.LSTM(3, 4, 2, dropout=0.3), (randn(4, 2, 3), (randn(2, 2, 4), randn(2, 2, 4)))),
    "packed GRU": lambda: (nn.GRU(3, 4), pack_sequence([randn(2, 3), randn(4, 3)], enforce_sorted=False)),
    "transformer": transformer,
}


@pytest.mark.parametrize("case", CORRECT)
def test_correct_code_passes(case):
    torch.manual_seed(0)
    report = anyorder.check_gradients(*CORRECT[case]())
    assert report.ok, report
    assert "unresolved" not in str(report)


def test_fourth_order():
    anyorder.assert_gradients(lambda x, y: Cube.apply(x * y).sin(), (torch.rand(3), torch.rand(3)), order=4)


def test_what_rounding_hides_is_called_unresolved_rather_than_wrong():
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="unresolved"):
        anyorder.assert_gradients(float32_only(torch.sin), 1e7 * randn(5), order=1)


def test_a_missing_forward_mode_is_a_note():
    report = anyorder.check_gradients(Cube.apply, randn(3))
    assert report.ok
    assert "Forward mode is not available" in report.notes[0]
