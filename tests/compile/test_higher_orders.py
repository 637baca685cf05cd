"""A derivative of compiled code is right, or raises. It is never silently zero."""

import pytest
import torch
from support.capturing import model, sequence, tensors_in
from torch.autograd import forward_ad
from torch.testing import assert_close

import anyorder


def critic_of(module):
    return lambda x: tensors_in(module(x))[0].sum()


@pytest.mark.parametrize("name", ["SRU", "LSTM", "GRUCell", "MinGRU", "reflected"])
def test_a_penalty_on_a_compiled_critic_raises_however_it_is_differentiated(name):
    module, x = model(name), sequence(4, 3)
    critic = torch.compile(critic_of(module), backend="aot_eager", fullgraph=True)
    weights = list(module.parameters())
    with pytest.raises(RuntimeError, match="compiled code twice"):
        anyorder.gradient_penalty(critic, x, x + 1, batch_dim=1)
    for differentiate in (
        lambda loss: loss.backward(),
        lambda loss: loss.backward(inputs=weights),
        lambda loss: torch.autograd.grad(loss, weights, allow_unused=True),
    ):
        with pytest.raises(RuntimeError, match="double backward"):
            score = critic(x)
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            differentiate(score + slope.square().sum())


def penalty_gradients(module, penalty, x):
    torch.manual_seed(0)
    return torch.autograd.grad(penalty(x), list(module.parameters()))


@pytest.mark.parametrize("name", ["SRU", "LSTM"])
def test_a_penalty_within_a_compiled_training_step(name):
    module, x = model(name), sequence(4, 3)

    def penalty(x):
        return anyorder.r1_penalty(critic_of(module), x, batch_dim=1) + critic_of(module)(x)

    fast = torch.compile(penalty, backend="aot_eager")
    assert_close(penalty_gradients(module, fast, x), penalty_gradients(module, penalty, x))


@pytest.mark.parametrize("name", ["LSTM", "MinGRU"])
def test_a_penalty_by_torch_func_compiles_whole(name):
    module, x = model(name), sequence(4, 3).detach()

    def penalty(x):
        return torch.func.grad(critic_of(module))(x).square().sum()

    fast = torch.compile(penalty, backend="aot_eager", fullgraph=True)
    report = anyorder.explain(penalty_gradients, module, fast, x)
    assert_close(report.result, penalty_gradients(module, penalty, x))
    assert {launch.order for launch in report.launches} == {0, 1, 2}


def test_forward_mode_and_vmap_within_compiled_code():
    module, x = model("RNN"), sequence(4, 3).detach()

    def transformed(x):
        _, tangent = torch.func.jvp(critic_of(module), (x,), (x.cos(),))
        weights = {name: torch.stack([w, -w]) for name, w in module.named_parameters()}
        return tangent, torch.vmap(lambda w: torch.func.functional_call(module, w, x))(weights)

    with torch.no_grad():
        assert_close(torch.compile(transformed, backend="aot_eager", fullgraph=True)(x), transformed(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_forward_mode_around_compiled_code_is_right_or_raises(frozen):
    module, x = model("RNN").requires_grad_(not frozen), sequence(4, 3).detach()
    fast = torch.compile(module, backend="aot_eager", fullgraph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        if frozen:
            assert_close(*[forward_ad.unpack_dual(f(dual)[0]).tangent for f in (fast, module)])
        else:
            with pytest.raises(NotImplementedError, match="jvp"):
                fast(dual)
