"""Wherever a hand-written op sits in a critic, the penalty's gradient is right or there is an error."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.steps import loop
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import anyorder


def op(backward, forward=torch.sin):
    """`backward` is given the cotangent and the saved input."""

    class Custom(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(_, x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[1])

        @staticmethod
        def backward(ctx, grad):
            return None, backward(grad, *ctx.saved_tensors)

    return lambda x: Custom.apply("an option", x)


def cosine(grad, x):
    return grad * x.cos()


def array(x):
    return x.detach().numpy()


class KeepsAnArray(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(array(x))
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(array(grad) * ctx.slope)


class FreesItsState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    @once_differentiable
    def vjp(ctx, grad):
        return grad * vars(ctx).pop("slope")


class KeepsItsInput(torch.autograd.Function):
    """With outputs that go unused, and the input in an attribute."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin(), x.argmax(), x.cos()

    @staticmethod
    def backward(ctx, grad, _, unused):
        x = vars(ctx).pop("x").detach()
        return grad * x.cos() - unused * x.sin()


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)
    backward = staticmethod(lambda ctx, grad: -grad)


class MaskedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x > 0).to(x.dtype)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, grad):
        mask = ctx.mask
        del ctx.mask
        return grad * mask


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def swish_that_keeps(keep, recall):
    class KeepsItsGate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale=1.0):
            ctx.save_for_backward(x)
            ctx.gate = keep(x.sigmoid())
            return scale * x * x.sigmoid()

        @staticmethod
        def backward(ctx, grad):
            gate = recall(ctx.gate)
            return grad * gate * (1 + ctx.saved_tensors[0] * (1 - gate)), None

    return lambda x: KeepsItsGate.apply(x, 1.0)


class ScalesByAKernel(torch.autograd.Function):
    """What it keeps has no graph, and needs none."""

    @staticmethod
    def forward(ctx, x, kernel):
        ctx.flipped = kernel.flip(0)
        return x.sin() * ctx.flipped, ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx, grad, _):
        return cosine(grad, *ctx.saved_tensors) * ctx.flipped, None


def kernel_for(x):
    return torch.linspace(1, 2, x.shape[-1], dtype=x.dtype)


@torch.library.custom_op("penalty_audit::sin", mutates_args=())
def library_sin(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


library_sin.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].detach().cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

WRONG = {
    "once_differentiable": op(lambda grad, x: once_differentiable(lambda _, g: cosine(g, x))(None, grad)),
    "no_grad": op(torch.no_grad()(cosine)),
    "detached result": op(lambda grad, x: cosine(grad, x).detach()),
    "detached input": op(lambda grad, x: cosine(grad, x.detach())),
    "numpy": op(lambda grad, x: torch.from_numpy(array(grad) * np.cos(array(x)))),
    "numpy float32 factor": op(lambda grad, x: grad * torch.from_numpy(np.cos(array(x).astype(np.float32)))),
    "keeps an array": KeepsAnArray.apply,
    "frees its state": FreesItsState.apply,
    "keeps its input": lambda x: KeepsItsInput.apply(x)[0],
    "library op": library_sin,
    "keeps an intermediate": swish_that_keeps(torch.clone, torch.clone),
    "keeps one as an array": swish_that_keeps(array, torch.from_numpy),
    "detaches one use": op(lambda grad, x: cosine(grad, 0.9 * x + 0.1 * x.detach())),
}
# Each with the same function in PyTorch's own ops.
RIGHT = {
    "sine": (op(cosine), torch.sin),
    "saved output": (Exp.apply, torch.exp),
    "linear": (Reversal.apply, torch.neg),
    "identity": (op(lambda grad, x: grad, torch.clone), torch.clone),
    "relu": (op(lambda grad, x: grad * (x > 0), torch.relu), torch.relu),
    "relu by numpy": (op(lambda grad, x: grad * torch.from_numpy(array(x) > 0), torch.relu), torch.relu),
    "relu by mask": (MaskedRelu.apply, torch.relu),
    "abs": (op(lambda grad, x: grad * x.detach().sign(), torch.abs), torch.abs),
    "constant": (
        lambda x: ScalesByAKernel.apply(x, kernel_for(x))[0],
        lambda x: x.sin() * kernel_for(x).flip(0),
    ),
    "steps": (op(lambda grad, x: torch.zeros_like(x), torch.round), torch.round),
}
PLACES = {
    "first": lambda f, net, x: net.head(net.body(f(x)).tanh()),
    "middle": lambda f, net, x: net.head(f(net.body(x))),
    "last": lambda f, net, x: f(net.head(net.body(x).tanh())),
    "before a mean": lambda f, net, x: f(net.body(x)).mean(1),
    "before a frozen head": lambda f, net, x: f(net.body(x)) @ net.head.weight.detach().T,
    "side branch": lambda f, net, x: net.head(x.tanh()).sum() + f(net.body(x)).sum(),
    "checkpointed": lambda f, net, x: checkpoint(lambda x: f(net.body(x)).sum(1), x, use_reentrant=False),
}


class Critic(nn.Module):
    def __init__(self, f, place, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(5, 5, dtype=dtype), nn.Linear(5, 1, dtype=dtype)
        self.x = torch.randn(40, 5, dtype=dtype)
        self.f, self.place = f, PLACES.get(place, place)

    def forward(self, x):
        return self.place(self.f, self, x)


def wgan(critic, x):
    return anyorder.gradient_penalty(critic, x, x.flip(0), generator=torch.Generator().manual_seed(0))


def weight_gradients(critic, penalty=anyorder.r1_penalty):
    loss = penalty(critic, critic.x) + critic.body.bias.sum()
    return torch.autograd.grad(loss, list(critic.parameters()), materialize_grads=True)


@pytest.mark.parametrize("penalty", [wgan, anyorder.r1_penalty])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", WRONG)
def test_a_backward_outside_autograd_is_refused(case, place, penalty):
    critic = Critic(WRONG[case], place)
    if place == "first" and case in (
        "detached input",
        "numpy float32 factor",
        "keeps its input",
        "library op",
        "keeps an intermediate",
        "keeps one as an array",
        "detaches one use",
    ):
        # What these drop does not depend on the weights.
        expected = weight_gradients(
            Critic(F.silu if case.startswith(("keeps an", "keeps one")) else torch.sin, place), penalty
        )
        torch.testing.assert_close(weight_gradients(critic, penalty), expected)
        return
    with pytest.raises(
        RuntimeError, match=r"cannot be differentiated: the critic calls .*(Custom|Keeps|Frees|sin)"
    ):
        penalty(critic, critic.x)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", RIGHT)
def test_a_right_backward_is_accepted(case, place):
    torch.testing.assert_close(*(weight_gradients(Critic(f, place)) for f in RIGHT[case]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_in_narrow_types(dtype):
    weight_gradients(Critic(RIGHT["relu"][0], "middle", dtype))
    with pytest.raises(RuntimeError, match="outside autograd"):
        weight_gradients(Critic(WRONG["detached input"], "middle", dtype))
    weight_gradients(Critic(RIGHT["sine"][0], "middle", dtype))
    with pytest.raises(RuntimeError, match="its forward worked out"):
        weight_gradients(Critic(WRONG["keeps an intermediate"], "middle", dtype))


class KeepsANumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.total, ctx.shape = x.sum().item(), x.shape
        return x.sum().square()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return (2 * ctx.total * grad).expand(ctx.shape)


class SineInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        ctx.mark_dirty(x)
        return x.sin_()

    backward = staticmethod(once_differentiable(lambda ctx, grad: grad * ctx.slope))


class UnmarkedSineInPlace(SineInPlace):
    backward = staticmethod(lambda ctx, grad: grad * ctx.slope)


def on_a_view(change):
    return lambda x: (change(x[:, :2]), x)[1]


@pytest.mark.parametrize(
    "f",
    [
        KeepsANumber.apply,
        on_a_view(SineInPlace.apply),
        on_a_view(UnmarkedSineInPlace.apply),
        lambda x: torch.distributions.Dirichlet(x.exp()).rsample()[:, 0],
    ],
    ids=["keeps a number", "writes into a view", "unmarked", "PyTorch's own"],
)
def test_a_last_op_that_is_hard_to_see_is_refused(f):
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        weight_gradients(Critic(f, lambda f, net, x: f(net.body(x))))


def test_an_ordinary_write_into_a_view_is_accepted():
    ops = on_a_view(torch.sin_), lambda x: torch.cat([x[:, :2].sin(), x[:, 2:]], 1)
    torch.testing.assert_close(*(weight_gradients(Critic(f, "before a mean")) for f in ops))


def test_a_detached_value_that_starts_at_zero_is_refused():
    square = op(lambda grad, x: 2 * grad * x.detach(), torch.square)
    critic = Critic(square, "side branch")
    for weight in critic.body.parameters():
        nn.init.zeros_(weight)
    with pytest.raises(RuntimeError, match="outside autograd"):
        weight_gradients(critic)


@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize("head", [0.0, 1.0])
def test_a_detached_cotangent_is_refused(head, share):
    mixed = Tensor.detach if share == 1 else lambda grad: grad.lerp(grad.detach(), share)
    critic = Critic(op(lambda grad, x: cosine(mixed(grad), x)), "middle")
    nn.init.constant_(critic.head.weight, head)
    with pytest.raises(RuntimeError, match="outside autograd" if share == 1 else "detaches one use"):
        weight_gradients(critic)


@pytest.mark.parametrize(
    "place",
    [
        lambda f, net, x: net.head(net.body(x).tanh()).sum() + f(x).sum(),
        lambda f, net, x: (x @ f(net.body.weight)).tanh(),
    ],
    ids=["no weight before or after", "on a weight alone"],
)
def test_an_op_that_is_differentiated_only_once_is_accepted(place):
    ops = (WRONG["once_differentiable"], torch.sin)
    torch.testing.assert_close(*(weight_gradients(Critic(f, place)) for f in ops))


def test_the_value_alone_needs_no_second_derivative():
    critics = [Critic(f, "last") for f in (WRONG["once_differentiable"], torch.sin)]
    with torch.no_grad():
        torch.testing.assert_close(*(anyorder.r1_penalty(critic, critic.x) for critic in critics))


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("place", ["middle", "before a mean"])
def test_under_torch_func(place, per_sample):
    def gradients(f):
        critic = Critic(f, place)
        slope = torch.func.grad(lambda w, x: anyorder.r1_penalty(lambda x: functional_call(critic, w, x), x))
        slope = torch.vmap(slope, (None, 0)) if per_sample else slope
        return slope(dict(critic.named_parameters()), critic.x[:, None] if per_sample else critic.x)

    for case in ("sine", "relu"):
        torch.testing.assert_close(*map(gradients, RIGHT[case]))
    for case in ("once_differentiable", "no_grad", "detaches one use"):
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            gradients(WRONG[case])


def test_an_op_that_the_critic_maps_over_its_samples():
    def mapped(f, net, x):
        return torch.vmap(f)(net.body(x))

    torch.testing.assert_close(*(weight_gradients(Critic(f, mapped)) for f in RIGHT["sine"]))
    for case in ("once_differentiable", "detached input"):
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            weight_gradients(Critic(WRONG[case], mapped))


def test_a_compiled_op_before_a_sum_is_refused():
    w = torch.randn(3, requires_grad=True)
    compiled = torch.compile(lambda x: (x * w.exp()).sin(), backend="aot_eager")
    with torch._functorch.config.patch(donated_buffer=False), pytest.raises(RuntimeError, match="uncompiled"):
        anyorder.r1_penalty(compiled, torch.randn(4, 3))


def test_the_critic_is_called_once_and_the_random_state_is_as_without_the_audit():
    calls = []
    noisy = op(lambda grad, x: grad * (x > 0) * (torch.rand(()) < 2), torch.relu)
    critic = Critic(lambda x: calls.append(x) or noisy(x), "middle")
    torch.manual_seed(1)
    expected = torch.rand(()), torch.rand(())
    torch.manual_seed(1)
    weight_gradients(critic)
    assert (len(calls), torch.rand(())) == (1, expected[1])


def test_an_op_is_run_again_only_the_first_time_that_it_is_met():
    calls, tracer = [], sys.gettrace()
    critic = Critic(op(cosine, lambda x: calls.append(x) or x.sin()), "middle")
    weight_gradients(critic)
    assert len(calls) > 1
    calls.clear()
    weight_gradients(critic)
    assert len(calls) == 1
    assert sys.gettrace() is tracer
    assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_sums_over_many_masks_are_not_taken_for_a_smooth_change(seed, dtype):
    class ReluLayer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            assert x.dtype is dtype  # As a kernel may.
            y = (x @ weight).relu()
            ctx.save_for_backward(x, weight, (y > 0).to(dtype))
            return y

        @staticmethod
        def backward(ctx, grad):
            x, weight, mask = ctx.saved_tensors
            return (grad * mask) @ weight.T, x.T @ (grad * mask)

    torch.manual_seed(seed)
    weight, x = torch.randn(256, 256, dtype=dtype, requires_grad=True), torch.randn(300, 256, dtype=dtype)
    critics = [
        lambda x, f=f: f(x @ weight / 16, weight) for f in (ReluLayer.apply, lambda x, w: (x @ w).relu())
    ]
    found, expected = (torch.autograd.grad(anyorder.r1_penalty(critic, x), weight) for critic in critics)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_an_op_within_a_fused_step():
    def critic(f, scan=anyorder.scan):
        def recur(f, net, x):
            return scan(lambda h, x: (f(h + net.body(x)), None), x * 0, x.expand(3, -1, -1))[0]

        return Critic(f, recur)

    with anyorder.backend("eager"):
        found, wrong = weight_gradients(critic(RIGHT["sine"][0])), critic(WRONG["keeps an intermediate"])
        for _ in range(3):  # From now on, the step is not recorded again.
            wrong(wrong.x.clone().requires_grad_())
        with pytest.raises(RuntimeError, match="KeepsItsGate, whose backward uses something"):
            weight_gradients(wrong)
    torch.testing.assert_close(found, weight_gradients(critic(torch.sin, loop)))
