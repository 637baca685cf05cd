"""A path that is rounded does not move under a small step. "ok" must not rest on such a step."""

import numpy as np
import pytest
import torch
from torch import nn, randn

import anyorder

NARROW = [torch.float32, torch.float16, torch.bfloat16]


def through_numpy(x, dtype=np.float32):
    """PyTorch sees no narrow type."""
    array = x.detach().numpy()
    return torch.from_numpy(array.astype(dtype).astype(array.dtype))


def sine(forward=torch.sin, slope=torch.cos):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * slope(*ctx.saved_tensors)

    return Sine.apply


class SoftAlignment(torch.autograd.Function):
    """Soft dynamic time warping of a matrix of costs, in NumPy's float32. Its first derivative is right."""

    @staticmethod
    def forward(ctx, costs):
        ctx.save_for_backward(costs)
        return costs.new_tensor(SoftAlignment.totals(costs.detach().numpy())[-1, -1])

    @staticmethod
    def backward(ctx, grad):
        costs = ctx.saved_tensors[0].detach().numpy().astype(np.float32)
        ahead, back = SoftAlignment.totals(costs), SoftAlignment.totals(costs[::-1, ::-1])[::-1, ::-1]
        return grad * torch.from_numpy(np.exp(ahead[-1, -1] - ahead - back + costs))

    @staticmethod
    def totals(costs):
        table = np.full(np.add(costs.shape, 1), np.inf, np.float32)
        table[0, 0] = 0
        for (i, j), cost in np.ndenumerate(costs.astype(np.float32)):
            table[i + 1, j + 1] = cost - np.logaddexp.reduce(-table[[i, i, i + 1], [j, j + 1, j]])
        return table[1:, 1:]


def orders_at_fault(report):
    return {finding.order for finding in report.findings}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [1, 5, 200])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("narrow", NARROW)
def test_a_cut_path_that_is_rounded(narrow, dtype, size):
    report = anyorder.check_gradients(lambda x: x * x.detach().to(narrow), randn(size, dtype=dtype), order=1)
    assert [finding.fault for finding in report.findings] == ["gradient cut from the graph"], report


CUTS = {
    "numpy float32": lambda x: x * through_numpy(x),
    "numpy float16": lambda x: x * through_numpy(x, np.float16),
    "the only path": lambda x: through_numpy(x).sin(),
    "the only path in float16": lambda x: through_numpy(x, np.float16).sin(),
    "a small share": lambda x: x.sin() + 1e-3 * through_numpy(x),
    "after an offset": lambda x: x.sin() + through_numpy(x + 1000),
    "no_grad": lambda x: x * torch.no_grad()(torch.Tensor.half)(x),
    "a list": lambda x: x * torch.tensor(x.tolist()),
    "a scalar loss": lambda x: (x * x.data.float()).sum(),
    "beside a relu": lambda x: (x.relu() + x.detach().float()).tanh(),
}


@pytest.mark.parametrize("case", CUTS)
def test_other_rounded_cuts(case):
    assert orders_at_fault(anyorder.check_gradients(CUTS[case], randn(3, 4), order=1)) == {1}


@pytest.mark.parametrize("narrow", NARROW)
def test_a_rounded_cut_in_a_backward(narrow):
    op = sine(slope=lambda x: (x.cos() + x.detach().cos().to(narrow)) / 2)
    assert orders_at_fault(anyorder.check_gradients(op, randn(3, 4))) >= {2}


def test_soft_time_warping_is_right_only_at_the_first_order():
    def distance(x, y):
        return SoftAlignment.apply((x[:, None] - y).square().sum(-1))

    report = anyorder.check_gradients(distance, (randn(5, 2), randn(4, 2)))
    assert {(finding.name, finding.order) for finding in report.findings} == {("x", 2), ("y", 2)}, report
    assert report.statuses["x", 1] == report.statuses["y", 1] == "ok"


def test_a_cut_that_no_step_can_see_is_unresolved():
    def fast(x):
        return (300 * x).sin() + x.detach().bfloat16()

    with pytest.warns(UserWarning, match="order 1: unresolved"):
        anyorder.assert_gradients(fast, randn(6), order=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / x.detach().norm().bfloat16(),
        lambda x: (x * x.detach().bfloat16(), x.bfloat16() / 1000),
        lambda x: x.float() * through_numpy(x.float(), np.float16),
    ],
    ids=["one stair for all elements", "beside a path that rounds rightly", "with no float64 to turn to"],
)
def test_a_cut_in_half_precision_is_never_called_ok(fn, seed):
    torch.manual_seed(seed)
    assert "ok" not in anyorder.check_gradients(fn, randn(30), order=1).statuses.values()


def with_custom_op(*layers):
    model, op = nn.Sequential(*layers), sine()
    return lambda x: model(op(x))


RIGHT = {
    **{f"cast to {narrow}": lambda narrow=narrow: lambda x: x * x.to(narrow) for narrow in NARROW},
    "forward in numpy": lambda: sine(forward=lambda x: through_numpy(x).sin()),
    "a shift that cancels": lambda: lambda x: (x - x.detach().max().bfloat16()).softmax(-1),
    "a mask": lambda: lambda x: x.sin() * (x.detach().half() > 0),
    "a ripple": lambda: lambda x: sine()(x) + (1000 * x).sin() / 1000,
    "fast": lambda: lambda x: sine()(1000 * x),
    "steps": lambda: lambda x: sine()(x) + x.detach().round(),
    "many steps of PyTorch's own": lambda: lambda x: x.sin() + (1000 * x).round() / 1000,
    "a pole nearby": lambda: lambda x: sine()(x).abs().log(),
    "relu network": lambda: with_custom_op(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Tanh()
    ),
    "pooling": lambda: with_custom_op(nn.Linear(4, 32), nn.MaxPool1d(4), nn.LayerNorm(8)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_right_functions_pass(case):
    report = anyorder.check_gradients(RIGHT[case](), randn(6, 4))
    assert report.ok and not report.is_unresolved, report


def test_thousands_of_kinks_are_no_staircase():
    fn = with_custom_op(nn.Linear(50, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))
    report = anyorder.check_gradients(fn, randn(64, 50), order=1)
    assert set(report.statuses.values()) == {"ok"} and report.ok, report
