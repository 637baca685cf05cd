"""A derivative of compiled code is right, or raises. It is never silently zero."""

import pytest
import torch
from support.capturing import model, sequence, tensors_in
from torch.autograd import forward_ad
from torch.testing import assert_close

import anyorder


def critic_of(module):
    return lambda x: tensors_in(module(x))[0].sum()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("SRUCell", torch.float32),
        ("SRUCell", torch.bfloat16),
        ("LSTM", torch.float32),
        ("MinGRU", torch.float32),
    ],
)
def test_a_penalty_on_a_compiled_critic_raises_however_it_is_differentiated(name, dtype):
    module, x = model(name).to(dtype), sequence(4, 3).to(dtype)
    critic = torch.compile(critic_of(module), backend="aot_eager", fullgraph=True)

    def loss():
        score = critic(x)
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match="compiled code twice"):
        anyorder.gradient_penalty(critic, x, x + 1, batch_dim=1)
    with pytest.raises(RuntimeError, match="double backward"):
        loss().backward()
    for weight in module.parameters():
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(loss(), weight)
        with pytest.raises(RuntimeError, match="double backward"):
            loss().backward(inputs=[weight])


def test_so_does_one_on_weights_that_were_computed_outside_the_graph():
    module, x = model("SRUCell"), sequence(4, 3)
    weights = {name: weight * 2 for name, weight in module.named_parameters()}
    score = torch.compile(
        lambda w, x: torch.func.functional_call(module, w, x)[0].sum(), backend="aot_eager", fullgraph=True
    )(weights, x)
    loss = score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss, module.weight)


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
