"""A derivative of compiled code is right, or raises. It is never silently zero."""

import functools

import pytest
import torch
from support.capturing import Calls, model, sequence, tensors_in
from support.layer_kinds import KINDS
from support.machine import only_in_full
from torch.autograd import forward_ad
from torch.testing import assert_close

import anyorder


def critic_of(module):
    return lambda x: tensors_in(module(x))[0].sum()


def with_no_weight_in_the_scan(m, x):
    return anyorder.cumprod(x + m.linear.bias, 0)


def with_a_learnt_start_and_an_unused_output(m, x):
    w, start = m.w.T * 2, m.linear.bias.expand(x.shape[1], -1)
    return anyorder.scan(lambda h, x: (torch.tanh(h @ w + x), h * m.norm.weight), start, x)[0]


def as_an_ensemble(m, x):
    weights = {name: torch.stack([w, -w]) for name, w in m.cell.named_parameters()}
    return torch.vmap(lambda w: torch.func.functional_call(m.cell, w, x[0]))(weights)


CRITICS = {
    "SRUCell": lambda: KINDS["SRUCell"]().bfloat16(),
    "LSTM": KINDS["LSTM"],
    **{
        function.__name__: functools.partial(Calls, function)
        for function in (with_no_weight_in_the_scan, with_a_learnt_start_and_an_unused_output, as_an_ensemble)
    },
}


@pytest.mark.parametrize("name", CRITICS)
def test_a_penalty_on_a_compiled_critic_raises_however_it_is_differentiated(name):
    module = CRITICS[name]()
    weights = list(module.parameters())
    x = sequence(4, 3).detach().to(weights[0].dtype).requires_grad_()
    critic = torch.compile(critic_of(module), backend="aot_eager", fullgraph=True)

    def loss():
        score = critic(x)
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match="compiled code twice"):
        anyorder.gradient_penalty(critic, x, x + 1, batch_dim=1)
    with pytest.raises(RuntimeError, match="double backward"):
        loss().backward()
    module.zero_grad()
    critic_of(module)(x).backward()
    for weight in [x, *[weight for weight in weights if weight.grad is not None]]:
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(loss(), weight)
        with pytest.raises(RuntimeError, match="double backward"):
            loss().backward(inputs=[weight])


def test_so_does_one_on_weights_that_were_computed_outside_the_graph():
    module, x = KINDS["SRUCell"](), sequence(4, 3)
    weights = {name: weight * 2 for name, weight in module.named_parameters()}
    score = torch.compile(
        lambda w, x: torch.func.functional_call(module, w, x)[0].sum(), backend="aot_eager", fullgraph=True
    )(weights, x)
    loss = score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss, module.weight)


def test_an_input_that_the_graph_changes_in_place_keeps_its_first_derivative():
    module, x = model("RNN"), sequence(4, 3)

    def score(x):
        return critic_of(module)(x.relu_())

    fast = torch.compile(score, backend="aot_eager", fullgraph=True)
    assert_close(*[torch.autograd.grad(f(x * 2), x) for f in (fast, score)])


def penalty_gradients(module, penalty, x):
    torch.manual_seed(0)
    return torch.autograd.grad(penalty(x), list(module.parameters()))


@pytest.mark.parametrize("name", ["LSTM", *only_in_full("SRU")])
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


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_dual_level_within_compiled_code(backend):
    def tangent(x):
        with forward_ad.dual_level():
            products = anyorder.cumprod(forward_ad.make_dual(x, x.cos()), 0)
            _, sums = anyorder.scan(lambda h, x: (h + x, h), torch.zeros_like(x[0]), products)
            return forward_ad.unpack_dual(sums).tangent

    x = sequence(4, 3).detach()
    assert_close(torch.compile(tangent, backend=backend, fullgraph=True)(x), tangent(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_forward_mode_around_compiled_code_is_right_or_raises(frozen):
    module, x = model("RNN").requires_grad_(not frozen), sequence(4, 3).detach()
    fast = torch.compile(module, backend="aot_eager", fullgraph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        if torch.__version__ >= "2.14":
            with pytest.raises(torch._dynamo.exc.Unsupported, match="dual tensor"):
                fast(dual)
        elif frozen:
            assert_close(*[forward_ad.unpack_dual(f(dual)[0]).tangent for f in (fast, module)])
        else:
            with pytest.raises(NotImplementedError, match="jvp"):
                fast(dual)
