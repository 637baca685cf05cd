"""Whatever a caller asks of autograd after a fused loop, it gets the answer of the loop as written."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_same_program
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyorder

T, B, H = 40, 3, 4
LOOKED_AT = "whose items other code can reach"


def data(requires_grad=True):
    return torch.randn(T, B, H, requires_grad=requires_grad)


def gradients(*modules):
    return [parameter.grad for module in modules for parameter in module.parameters()]


def listed_states(cell, xs):
    h, states = None, []
    for x in xs:
        h = cell(x, h)
        states.append(h)
    return states


def stacked_states(cell, xs):
    h, states = torch.zeros(B, H), []
    for x in xs:
        h = cell(x, h)
        states.append(h)
    return torch.stack(states), h


def by_grad(states):
    return torch.autograd.grad(torch.stack(states).cos().sum(), states)


def by_retain_grad(states):
    for h in states:
        h.retain_grad()
    states[-1].sum().backward()
    return [h.grad for h in states]


def by_hooks(states):
    seen = []
    for h in states[::7]:
        h.register_hook(seen.append)
    states[-1].sum().backward()
    return seen


@pytest.mark.parametrize("ask", [by_grad, by_retain_grad, by_hooks])
def test_the_gradient_at_each_state_of_a_list_that_is_returned(ask):
    assert_same_program(lambda fuse: ask(fuse(listed_states)(nn.RNNCell(H, H), data())), LOOKED_AT)


def test_the_gradient_at_the_final_state_includes_its_place_in_the_stack():
    def program(fuse):
        states, h = fuse(stacked_states)(nn.RNNCell(H, H), data())
        return torch.autograd.grad(states.cos().sum() + h.sum(), h)

    assert_same_program(program)


def test_a_hook_on_the_final_state_changes_all_that_flows_through_it():
    def program(fuse):
        states, h = fuse(stacked_states)(cell := nn.RNNCell(H, H), data())
        h.register_hook(lambda gradient: -3 * gradient)
        states.cos().sum().backward()
        return gradients(cell)

    assert_same_program(program)


def test_a_step_asks_for_the_gradient_at_an_item_of_a_list():
    def sensitivities(states, loss):
        norms = []
        for h in states:
            (gradient,) = torch.autograd.grad(loss, h, retain_graph=True, materialize_grads=True)
            norms.append(gradient.norm())
        return torch.stack(norms)

    def program(fuse):
        states = listed_states(nn.RNNCell(H, H), data())
        return fuse(sensitivities)(states, states[-1].sum())

    assert assert_same_program(program, "a gradient by an item of a list").all()


def test_an_infinite_derivative_at_a_step_that_is_dropped():
    def spreads(xs):
        mean, squares, found = torch.zeros(B, H), torch.zeros(B, H), []
        for t in range(T):
            offset = xs[t] - mean
            mean = mean + offset / (t + 1)
            squares = squares + offset * (xs[t] - mean)
            found.append(squares.sqrt())  # The first is the root of zero.
        return torch.stack(found[1:])

    def program(fuse):
        return torch.autograd.grad(fuse(spreads)(xs := data()).sum(), xs)[0]

    assert assert_same_program(program).isfinite().all()


def test_nan_that_reaches_only_the_unused_final_state():
    def predictions(cell, head, xs):
        h, ys = torch.zeros(B, H), []
        for x in xs:
            ys.append(head(h))
            h = cell(x, h)
        return torch.stack(ys)

    def program(fuse):
        cell, head, xs = nn.RNNCell(H, H), nn.Linear(H, 1), data(False)
        xs[-1] = math.nan
        fuse(predictions)(cell, head, xs).sum().backward()
        return gradients(cell, head)

    assert_same_program(program)


def test_inputs_after_the_state_that_is_used_get_none():
    """An optimiser with weight decay moves a parameter whose gradient is zero, and skips one with None."""

    def program(fuse):
        xs = [torch.randn(B, H, requires_grad=True) for _ in range(T)]
        fuse(listed_states)(nn.RNNCell(H, H), xs)[4].sum().backward()
        return [x.grad for x in xs]

    found = assert_same_program(program, LOOKED_AT)
    assert [gradient is None for gradient in found] == [t > 4 for t in range(T)]


def test_a_weight_that_only_an_unused_result_reads_gets_none():
    def program(fuse):
        cell, critic = nn.RNNCell(H, H), nn.Linear(H, 1)
        fuse(two_losses)(cell, critic, data())[0].backward()
        return gradients(cell, critic)

    assert assert_same_program(program)[-2:] == [None, None]


def two_losses(cell, critic, xs):
    h, acting, judging = torch.zeros(B, H), 0, 0
    for x in xs:
        h = cell(x, h)
        acting = acting + h.square().mean()
        judging = judging + critic(h.detach()).square().mean()
    return acting, judging


@pytest.mark.parametrize("direction", [1, -1])
def test_losses_with_separate_graphs_go_backward_in_turn(direction):
    def program(fuse):
        cell, critic = nn.RNNCell(H, H), nn.Linear(H, 1)
        for loss in fuse(two_losses)(cell, critic, data(False))[::direction]:
            loss.backward()
        return gradients(cell, critic)

    assert_same_program(program)


def test_an_inner_gradient_whose_loss_also_reads_the_start():
    """At the first step alone, the start is the tensor that the gradient is taken by."""

    def adapted(start, xs):
        w = start
        for x in xs:
            loss = (x @ w).square().mean() - (w * start).sum()
            w = w - 0.1 * torch.autograd.grad(loss, w, create_graph=True)[0]
        return w

    def program(fuse):
        w = fuse(adapted)(start := torch.randn(H, H, requires_grad=True), data(False))
        return w, torch.autograd.grad(w.sum(), start)

    assert_same_program(program)


def test_a_backward_whose_setting_has_changed_since_the_forward_raises():
    class Spike(torch.autograd.Function):
        sharpness = 1.0

        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return (v > 0).to(v.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + Spike.sharpness * ctx.saved_tensors[0].abs())

    @anyorder.fuse
    def spikes(xs):
        v = count = torch.zeros(B, H)
        for x in xs:
            v = 0.8 * v + x
            count = count + Spike.apply(v - 1)
        return count

    with anyorder.backend("eager"):
        count = spikes(data())
    Spike.sharpness = 10.0
    with pytest.raises(RuntimeError, match="reads something that has changed"):
        count.sum().backward()


def test_leaves_that_each_step_makes_get_their_gradients():
    def with_leaves(cell, xs):
        h, leaves = torch.zeros(B, H), []
        for t in range(T):
            leaves.append(x := xs[t].clone().requires_grad_())
            h = cell(x, h)
        return h, leaves

    def program(fuse):
        h, leaves = fuse(with_leaves)(nn.RNNCell(H, H), data(False))
        h.sum().backward()
        return [(x.is_leaf, x.grad) for x in leaves]

    assert_same_program(program, LOOKED_AT)


def test_a_result_that_hangs_on_the_last_steps_leaf():
    def descend(x):
        for _ in range(T):
            leaf = x.detach().requires_grad_()
            x = leaf - 0.1 * torch.autograd.grad(leaf.cos().sum(), leaf, create_graph=True)[0]
        return x, leaf

    def program(fuse):
        x, leaf = fuse(descend)(torch.randn(B, H))
        x.sum().backward()
        return x, leaf.grad

    assert_same_program(program)


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("is_behind_data", [False, True])
def test_a_tensor_that_no_op_saved_is_updated_before_the_backward(is_behind_data, backend):
    def centred(cell, mean, xs):
        h = torch.zeros(B, H)
        for x in xs:
            h = cell(x - mean, h)
        return h

    def program(fuse):
        cell, mean, xs = nn.RNNCell(H, H), torch.zeros(H), data(False) + 3
        h = fuse(centred)(cell, mean, xs)
        (mean.data if is_behind_data else mean).lerp_(xs.mean((0, 1)), 0.5)
        h.sum().backward()
        return gradients(cell)

    assert_same_program(program, backend=backend)


def test_the_caller_adds_the_result_to_the_input_in_place():
    def summary(xs):
        h = torch.zeros(B, H)
        for x in xs:
            h = torch.tanh(h + x)
        return h

    def program(fuse):
        z = (linear := nn.Linear(H, H))(data())
        z += fuse(summary)(z)
        z.square().sum().backward()
        return gradients(linear)

    assert_same_program(program)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_whose_first_run_creates_an_attribute(use_reentrant):
    class Logging(nn.RNNCell):
        def run(self, xs):
            h = torch.zeros(B, H)
            for x in xs:
                h = self(x, h)
                self.latest = h.detach()
            return h

    def program(fuse):
        model = fuse(Logging(H, H))
        h = checkpoint(model.run, data(), use_reentrant=use_reentrant)
        latest = model.latest  # The second run stops wherever PyTorch has what it needs.
        h.sum().backward()
        return gradients(model), latest

    assert_same_program(program)


def test_a_checkpoint_whose_first_run_ends_on_another_branch():
    def collect(xs, signs):
        h, kept = torch.zeros(B, H), []
        for t in range(len(xs)):
            h = (h + xs[t]).sin()
            if t > 5 and signs[t] > 0:
                kept.append(h)
        return torch.cat(kept)

    def program(fuse):
        xs, signs = torch.randn(22, B, H, requires_grad=True), torch.tensor([1.0] * 14 + [-1.0] * 8)
        checkpoint(fuse(collect), xs, signs, use_reentrant=False).sum().backward()
        return xs.grad

    assert_same_program(program)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_whose_first_run_fills_a_cache_draws_the_same_noise_again(use_reentrant):
    def program(fuse):
        gains = functools.cache(lambda: torch.linspace(0, 1, H))

        def noisy(xs):
            h = torch.zeros(B, H)
            for x in xs:
                h = 0.9 * h + gains() * F.dropout(x, 0.5) + torch.randn(B, H) * x
            return h

        total = checkpoint(fuse(noisy), xs := data(), use_reentrant=use_reentrant).sum()
        total.backward()
        return total, xs.grad

    assert_same_program(program)
