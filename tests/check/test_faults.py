"""Each planted fault is found, told apart from the others, and laid on the right tensor and order."""

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import anyorder

WRONG = "wrong value"
OPAQUE = "backward cannot be differentiated"
CUT = "gradient cut from the graph"
SECOND = "second backward differs"
MUTATION = "backward changes its inputs"
STRIDES = "strided cotangent mishandled"
FORWARD = "forward mode disagrees with reverse"
NAN = "NaN or infinity"


def planted(backward, jvp=None, forward=torch.sin):
    """An op whose rules are given the context and a cotangent or tangent. `ctx.cos` is an intermediate."""

    class Planted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            ctx.cos = x.cos()
            return forward(x)

    Planted.backward = staticmethod(backward)
    if jvp:
        Planted.jvp = staticmethod(jvp)
    return Planted.apply


def saved(ctx):
    return ctx.saved_tensors[0]


def right(ctx, grad):
    return grad * saved(ctx).cos()


def scaled(factor):
    return planted(lambda ctx, grad: factor * right(ctx, grad))


def ignoring_strides(ctx, grad):
    return right(ctx, grad.as_strided(grad.shape, saved(ctx).stride()))


def freeing(ctx, grad):
    result = grad * ctx.cos
    del ctx.cos
    return result


def overwriting_saved_input(ctx, grad):
    result = right(ctx, grad)
    saved(ctx).data.zero_()
    return result


def through_numpy(ctx, grad):
    return torch.from_numpy(grad.detach().numpy() * np.cos(saved(ctx).detach().numpy()))


# The function of x, then the fault, its order, and words of the explanation.
FAULTY = {
    "1% off": (scaled(1.01), WRONG, 1, "1.01 times"),
    "wrong sign": (scaled(-1), WRONG, 1, "-1 times"),
    "one element": (
        planted(lambda ctx, grad: right(ctx, grad) * (1 + (saved(ctx) == saved(ctx).min()))),
        WRONG,
        1,
        "Planted",
    ),
    "one of three paths": (lambda x: x.exp() + x * x + 0.1 * scaled(0.5)(x), WRONG, 1, "leaves out a path"),
    "only with create_graph": (
        planted(lambda ctx, grad: right(ctx, grad) * (2 if torch.is_grad_enabled() else 1)),
        WRONG,
        1,
        "create_graph",
    ),
    "wrong double backward": (
        planted(
            lambda ctx, grad: (
                grad * planted(lambda ctx, g: g * saved(ctx).sin(), forward=torch.cos)(saved(ctx))
            )
        ),
        WRONG,
        2,
        "own derivative",
    ),
    "once_differentiable": (planted(once_differentiable(right)), OPAQUE, 2, "marked once_differentiable"),
    "once_differentiable on one path": (
        lambda x: x.exp() + planted(once_differentiable(right))(x),
        OPAQUE,
        2,
        "Planted is marked",
    ),
    "backward under no_grad": (planted(torch.no_grad()(right)), OPAQUE, 2, "silently cut"),
    "backward in numpy": (planted(through_numpy), OPAQUE, 2, "silently cut"),
    "backward raises when differentiated": (
        planted(lambda ctx, grad: grad * torch.from_numpy(np.cos(saved(ctx).numpy()))),
        OPAQUE,
        2,
        "numpy",
    ),
    "detached": (lambda x: x.detach().sin(), CUT, 1, "test_faults.py:"),
    "partly detached": (lambda x: x * x.detach(), CUT, 1, "test_faults.py:"),
    "detached beside a custom op": (lambda x: planted(right)(x) * x.data, CUT, 1, "test_faults.py:"),
    "partly under no_grad": (lambda x: x + torch.no_grad()(torch.sin)(x), CUT, 1, "some path"),
    "item": (lambda x: x / x.norm().item(), CUT, 1, "some path"),
    "returns None": (planted(lambda ctx, grad: None), CUT, 1, "returns None"),
    "saved intermediate": (planted(lambda ctx, grad: grad * ctx.cos), CUT, 2, "computed and saved"),
    "overwrites an intermediate": (planted(lambda ctx, grad: ctx.cos.mul_(grad)), SECOND, 1, "overwrites"),
    "frees an intermediate": (planted(freeing), SECOND, 1, "AttributeError"),
    "view of the cotangent": (
        planted(lambda ctx, grad: right(ctx, grad.view(-1).view(grad.shape))),
        STRIDES,
        1,
        "raises",
    ),
    "ignores strides": (planted(ignoring_strides), STRIDES, 1, "contiguous"),
    "wrong jvp": (planted(right, jvp=lambda ctx, tangent: 1.01 * right(ctx, tangent)), FORWARD, 1, "jvp"),
    "broken jvp": (planted(right, jvp=lambda ctx, tangent: tangent.sum(5)), FORWARD, 1, "IndexError"),
    "NaN behind where": (lambda x: torch.where(x > 0, x.sqrt(), 0), NAN, 1, "Sqrt"),
    "NaN at second order": (lambda x: x + (x - x) ** 1.5, NAN, 2, "Pow"),
    "no backward": (lambda x: torch.igamma(x.exp(), torch.tensor(1.0)), "backward raises", 1, "igamma"),
}


def found(report):
    return {(finding.fault, finding.name, finding.order) for finding in report.findings}


@pytest.mark.parametrize("precision", ["float64", "float32", "float32 only"])
@pytest.mark.parametrize("case", FAULTY)
def test_the_fault_is_named_and_nothing_else_is(case, precision):
    faulty, fault, order, words = FAULTY[case]

    def fn(x, innocent):
        assert precision != "float32 only" or x.dtype == torch.float32
        return faulty(x), innocent.sin()

    dtype = getattr(torch, precision.split()[0])
    report = anyorder.check_gradients(fn, (randn(3, 5, dtype=dtype), randn(2, dtype=dtype)))
    assert not report.ok
    assert found(report) == {(fault, "x", order)}, report
    assert words in " ".join(str(report).split())


def test_a_fault_of_the_second_order_is_none_at_the_first():
    assert anyorder.check_gradients(planted(once_differentiable(right)), randn(3), order=1).ok


def test_a_fault_of_the_third_order():
    cos = planted(lambda ctx, grad: -grad * saved(ctx).sin().detach(), forward=torch.cos)
    sin = planted(lambda ctx, grad: grad * cos(saved(ctx)))
    assert anyorder.check_gradients(sin, randn(3)).ok
    assert found(anyorder.check_gradients(sin, randn(3), order=3)) == {(WRONG, "x", 3)}


def test_a_linear_op_must_be_differentiable_in_its_cotangent():
    double = planted(once_differentiable(lambda ctx, grad: 2 * grad), forward=lambda x: 2 * x)
    assert found(anyorder.check_gradients(double, randn(3))) == {(OPAQUE, "the cotangent of output", 2)}


def test_a_fault_in_the_float32_kernel_alone():
    sin = planted(lambda ctx, grad: right(ctx, grad) * (1.01 if grad.dtype == torch.float32 else 1))
    assert found(anyorder.check_gradients(sin, randn(9))) == {(WRONG, "x", 1)}


def test_a_fault_at_exact_zeros_alone():
    sin = planted(lambda ctx, grad: right(ctx, grad) * (saved(ctx) != 0))
    report = anyorder.check_gradients(sin, torch.tensor([3.0, 0.0, 2.0]), order=1)
    assert found(report) == {(WRONG, "x", 1)}
    assert "special case" in str(report)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_fault_at_any_scale(size):
    square = planted(lambda ctx, grad: 2.02 * grad * saved(ctx), forward=torch.square)
    assert found(anyorder.check_gradients(square, size * randn(4), order=1)) == {(WRONG, "x", 1)}


def test_a_large_output_does_not_hide_a_small_one():
    report = anyorder.check_gradients(lambda x: (1e4 * x, scaled(1.01)(x)), randn(4).double(), order=1)
    assert found(report) == {(WRONG, "x", 1)}


def test_a_backward_that_writes_to_its_cotangent():
    sin = planted(lambda ctx, grad: grad.mul_(saved(ctx).cos()))
    assert found(anyorder.check_gradients(sin, randn(4))) == {(MUTATION, "the cotangent of output", 1)}
    inner = anyorder.check_gradients(lambda x: 2 * sin(x), randn(4))
    assert found(inner) == {(MUTATION, "the cotangent of Planted", 1)}


def test_a_backward_that_writes_to_a_saved_input_through_data():
    x = randn(4)
    before = x.clone()
    report = anyorder.check_gradients(planted(overwriting_saved_input), x)
    assert found(report) == {(MUTATION, "x", 1), (SECOND, "x", 1)}
    assert torch.equal(x, before)


def test_a_forward_that_ignores_the_strides_of_its_input_is_run_on_those_strides():
    sin = planted(right, forward=lambda x: x.as_strided(x.shape, [1]).sin())
    assert anyorder.check_gradients(sin, randn(4)).ok
    assert not anyorder.check_gradients(sin, randn(8)[::2]).ok


def test_a_nan_output():
    assert found(anyorder.check_gradients(torch.log, -torch.ones(2))) == {(NAN, "output", 0)}


def test_an_output_that_cannot_be_repeated():
    generator = np.random.default_rng(0)
    report = anyorder.check_gradients(lambda x: x * generator.random(), randn(3))
    assert found(report) == {("output is not repeatable", "output", 0)}


class Activation(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_only_the_parameters_before_a_faulty_op_are_blamed():
    layers = [nn.Linear(50, 128), nn.ReLU(), nn.Dropout(), Activation(scaled(1.01)), nn.Linear(128, 10)]
    report = anyorder.check_gradients(nn.Sequential(*layers), randn(32, 50), order=1)
    assert found(report) == {(WRONG, name, 1) for name in ("input", "0.weight", "0.bias")}


def test_reentrant_checkpointing_is_named_as_the_cause():
    report = anyorder.check_gradients(lambda x: checkpoint(torch.sin, x, use_reentrant=True), randn(3))
    assert "use_reentrant=False" in report.findings[0].cause


def test_fused_attention_has_no_second_derivative_and_the_report_gives_the_remedy():
    report = anyorder.check_gradients(nn.functional.scaled_dot_product_attention, list(randn(3, 1, 2, 4, 8)))
    assert {(finding.fault, finding.order) for finding in report.findings} == {(OPAQUE, 2)}
    assert "SDPBackend.MATH" in str(report)
