"""Programs that can tell a launch from the steps that it stands for, if it is careless."""

import itertools

import pytest
import torch
from torch import nn

import anyorder

T = 14
FUSED, EITHER = [], []


def fused(program):
    FUSED.append(program)
    return program


def either(program):
    """It may run as written."""
    EITHER.append(program)
    return program


def outcome(program):
    torch.manual_seed(0)
    x = torch.randn(T, 3, 4, dtype=torch.float64, requires_grad=True)
    return program(x, torch.randn(4, 4, dtype=torch.float64, requires_grad=True))


def grad(y, by):
    return torch.autograd.grad(y.sum(), by, allow_unused=True, retain_graph=True)


@fused
def functional_call_in_the_step(x, w):
    cell, h = nn.Linear(4, 4).double(), x[0]
    for x_t in x:
        h = torch.func.functional_call(cell, {"weight": w}, (h + x_t,)).tanh()
    return h


@either
def parameter_table_set_in_the_step(x, w):
    cell, h = nn.Linear(4, 4).double(), x[0]
    for x_t in x:
        cell._parameters["weight"] = w * x_t[0]
        h = cell(h + x_t).tanh()
    return h


@either
def dict_view_made_before_the_loop(x, w):
    state = {"h": x[0], "c": x[1]}
    values = state.values()
    for x_t in x:
        state["h"] = 0.3 * sum(values) + x_t
    return state["h"]


@either
def rare_branch_edits_an_earlier_output(x, w):
    x, ys = x.detach(), []
    h = x[0]
    for t in range(T):
        h = 0.5 * h + x[t]
        ys.append(h)
        if t == T - 2:
            ys[4][0] = 7
    return torch.stack(ys)


@either
def rare_branch_edits_what_the_outputs_view(x, w):
    x, ys = x.detach().clone(), []
    h = x[0]
    for t in range(T):
        h = 0.5 * h + x[t]
        ys.append(x[t])
        if t == T - 2:
            x.zero_()
    return torch.stack(ys)


@either
def rare_branch_keeps_an_item(x, w):
    h, ys = x[0], []
    for t in range(T):
        h = 0.5 * h + x[t]
        ys.append(h)
        if t == T - 2:
            kept = ys[5]
    return grad(torch.stack(ys), kept)


@either
def rare_branch_keeps_a_window(x, w):
    h, ys = x[0], []
    for t in range(T):
        h = 0.5 * h + x[t]
        ys.append(h)
        if t == T - 2:
            kept = ys[-5:]
    return grad(h, kept)


@either
def overwritten_items_poison_the_gradient(x, w):
    slots, u = [x[0]] * 2, x.detach().abs()
    u[:4] = 0
    for t in range(T):
        slots[t // 7] = (u[t] * w[0].abs()).sqrt()
    return grad(torch.stack(slots), w)


@fused
def last_of_the_trimmed_list(x, w):
    h, ys = x[0], []
    for x_t in x:
        h = torch.tanh(h @ w + x_t)
        ys.append(h)
    ys = ys[:-1]
    last = ys[-1]
    return grad(torch.stack(ys).sum() + last.sum() + h.sum(), last)


@fused
def first_after_a_burn_in(x, w):
    h, ys = x[0], []
    for x_t in x:
        h = torch.tanh(h @ w + x_t)
        ys.append(h)
    ys = ys[2:]
    return grad(torch.stack(ys), ys[0])


@fused
def channels_last_state(x, w):
    h = torch.randn(2, 3, 4, 4, dtype=x.dtype).contiguous(memory_format=torch.channels_last)
    for t in range(T):
        h = h.tanh() + x[t, 0, 0]
    return h.permute(0, 2, 3, 1).view(-1, 3)


@fused
def transposed_state(x, w):
    h = x[0].t()
    for _ in range(T):
        h = h.tanh() * w[0, 0]
    return h.t().view(-1)


@fused
def transposed_items(x, w):
    h, ys = x[0].detach(), []
    for x_t in x.detach():
        h = 0.5 * h + x_t
        ys.append(h.t())
    return [y.t().view(-1) for y in ys]


@fused
def truncated_backpropagation(x, w):
    h = x[0] @ w
    for t, x_t in enumerate(x):
        h = h.tanh() + x_t
        if (t + 1) % 4 == 0:
            h = h.detach()
    return grad(h, w)[0] is None


@fused
def reset_at_an_episodes_end(x, w):
    h = x[0] @ w
    for t, x_t in enumerate(x.detach()):
        if t % 4 == 3:
            h = x_t
        h = h.tanh() + x_t
    return h.requires_grad


@fused
def endless_count(x, w):
    h = x[0]
    for t in itertools.count():
        h = torch.tanh(h @ w + x[t])
        if t == T - 1:
            break
    return h


@fused
def pairs_of_times(x, w):
    h = x[0]
    for now, then in itertools.pairwise(torch.linspace(0, 1, T, dtype=x.dtype)):
        h = h + (then - now) * (h @ w)
    return h


@fused
def dict_of_lists_stacked_in_place(x, w):
    h, out = x[0], {"h": [], "y": []}
    for x_t in x:
        h = 0.5 * h + x_t
        out["h"].append(h)
        out["y"].append(h @ w)
    for key in out:
        out[key] = torch.stack(out[key])
    return out


@fused
def grown_by_vstack(x, w):
    h = out = x[0]
    for x_t in x:
        h = 0.5 * h + x_t
        out = torch.vstack((out, h))
    return out


@fused
def deletes_a_temporary(x, w):
    h = x[0]
    for x_t in x:
        half = 0.5 * h
        h = half + x_t
        del half
    return h


@fused
def index_in_a_set(x, w):
    h, resets = x[0], {3, 5, 9}
    for t in range(T):
        h = 0 * h if t in resets else torch.tanh(h @ w + x[t])
    return h


@fused
def weights_that_each_step_updates(x, w):
    cell, weights = nn.Linear(4, 4).double(), {"weight": w}
    for x_t in x:
        y = torch.func.functional_call(cell, weights, (x_t,))
        weights = {"weight": weights["weight"] - 0.01 * y.t() @ x_t}
    return weights, grad(weights["weight"], [w, cell.bias])


@either
def replaces_a_lent_buffer(x, w):
    class Counting(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    cell, lent, h = Counting(), {"total": x[0]}, x[0]
    cell.register_buffer("total", torch.zeros(3, 4, dtype=x.dtype))
    for x_t in x:
        h = h + torch.func.functional_call(cell, lent, (x_t,))
    return h, lent, cell.total


@either
def rare_branch_keeps_an_item_by_the_index(x, w):
    h, ys = x[0], []
    for t in range(T):
        h = 0.5 * h + x[t]
        ys.append(h)
        if t == T - 2:
            kept = ys[t // 2]
    return grad(torch.stack(ys), kept)


@either
def peels_the_list(x, w):
    h, ys = x[0], []
    for x_t in x:
        h = 0.5 * h + x_t
        ys.append(h)
    for _ in range(5):
        ys = ys[1:]
    return grad(h, ys[0])


@fused
def only_the_outputs_reach_the_start(x, w):
    start = h = x[0] @ w
    ys = []
    for t, x_t in enumerate(x):
        h = h.tanh() + x_t * torch.rand(4)
        ys.append(2 * h)
        if t % 4 == 3:
            h = h.detach()
    return grad(h, start)[0] is None, grad(h, x), grad(torch.stack(ys), [start, x]), torch.rand(1)


@fused
def a_weight_only_decides(x, w):
    h, gate, ys = x[0].detach(), torch.ones_like(w).requires_grad_(), []
    for x_t in x:
        ys.append(torch.tanh(torch.where(h > 0, x_t, 0.1) @ w))
        h = torch.sin(h @ gate + 1)
    (slope,) = torch.autograd.grad(torch.stack(ys).sin().sum(), w, create_graph=True)
    return grad(slope.square(), [w, gate])


@fused
def channels_last_outputs(x, w):
    h, ys = torch.randn(2, 3, 4, 4, dtype=x.dtype).contiguous(memory_format=torch.channels_last), []
    for t in range(T):
        h = h.tanh() + x[t, 0, 0]
        ys.append(h)
    return torch.cat(ys).permute(0, 2, 3, 1).view(-1, 3)


@fused
def adds_to_a_list_that_was_cleared(x, w):
    h, ys = x[0], []
    for x_t in x:
        h = 0.5 * h + x_t
        ys.append(h)
    first = torch.stack(ys)
    ys.clear()
    return first, torch.stack(ys + [h])  # noqa: RUF005


@fused
def grown_by_hstack(x, w):
    h = out = x[0]
    for x_t in x:
        h = 0.5 * h + x_t
        out = torch.hstack((out, h))
    return out


@either
def one_of_the_lists_is_kept(x, w):
    h, out = x[0], {"h": [], "y": []}
    for x_t in x:
        h = 0.5 * h + x_t
        out["h"].append(h)
        out["y"].append(h @ w)
    for key, items in out.items():
        out[key] = torch.stack(items)
    return grad(out["y"], items[5])


@fused
def only_the_last_items_are_used(x, w):
    biases, before = [x_t.detach().requires_grad_() for x_t in x], x[0]
    for t in range(T):
        y = torch.tanh(before @ w + x[t])
        before = biases[t]
    return [each is None for each in grad(y, biases)]


@fused
def a_result_reads_only_the_last_items_beside_a_state(x, w):
    biases, before, h, outputs = [x_t.detach().requires_grad_() for x_t in x], x[0], x[1], []
    for t in range(T):
        y = torch.tanh(before @ w)
        before, h = biases[t] * 2, torch.tanh(h + biases[t])
        outputs.append(y)
    stacked = torch.stack(outputs)
    return [[each is None for each in grad(z, biases)] for z in (y, h, stacked, outputs[-2])]


@either
def a_result_reads_every_other_item(x, w):
    biases, a, b = [x_t.detach().requires_grad_() for x_t in x], x[0], x[1]
    for t in range(T):
        a, b = torch.tanh(b @ w + biases[t]), a * 2
    return [each is None for each in grad(a, biases)]


@fused
def overwrites_what_an_item_gave(x, w):
    biases, h = [x_t.detach().requires_grad_() for x_t in x], x[0]
    for t in range(T):
        h = torch.tanh(h + (biases[t] * 2).zero_() + (biases[t] @ w).copy_(x[t]))
    return grad(h, biases)


@either
def counts_nonzero_elements_by_a_norm(x, w):
    h = x[0]
    for x_t in x:
        h = torch.tanh(h + 0.1 * torch.linalg.vector_norm(x_t @ w, 0))
    return grad(h, w)


@either
def solves_with_a_factor_that_is_not_triangular(x, w):
    h, factor = x[0], w + 5 * torch.eye(4)
    for x_t in x:
        h = torch.cholesky_solve((h + x_t).T, factor).T
    return grad(h, w)


@fused
def makes_a_complex_number_of_size_zero(x, w):
    h = x[0]
    for x_t in x:
        h = torch.polar(x_t - x_t.detach(), h).real + torch.polar(h, x_t).imag
    return grad(h, x)


@fused
def asks_about_a_state_that_it_changes_in_place(x, w):
    total, h = x[0].detach().clone(), x[1]
    for t in range(T):
        total += x[t].detach()
        if total.is_floating_point() and not total.is_cuda:
            h = torch.tanh(h @ w + total * t / total.element_size())
    return h


@fused
def changes_a_state_in_place_and_sometimes_replaces_it(x, w):
    start = v = x[0].clone()
    for t, x_t in enumerate(x):
        v += x_t
        if t % 3 == 2:
            v = (v * 2).sin()
    return start, v, grad(start, x), grad(v, x)


@either
def rolls_back_a_change_in_place(x, w):
    start = v = x[0].clone()
    for x_t in x:
        old = v.clone()
        v += x_t
        if x_t[0, 0] > 0.5:
            v = old
    return start, v, grad(start, x)


@either
def sometimes_swaps_what_it_changes_in_place(x, w):
    starts = a, b = x[0].clone(), x[1].clone()
    for t, x_t in enumerate(x):
        a += x_t
        if t % 3 == 2:
            a, b = b, a
    return starts, a, b


@fused
def moves_a_state_that_it_changes_to_where_it_is(x, w):
    start = v = x[0].clone()
    for x_t in x:
        v += x_t
        v = v.to(x_t.device, x_t.dtype)
    return start, v is start


@either
def replaces_a_state_that_it_changes_by_a_view(x, w):
    start = v = x[0].clone()
    for x_t in x:
        v += x_t
        v = v.view(3, 4)
    return start, v


@either
def changes_a_dict_and_sometimes_copies_it(x, w):
    start = state = {"h": x[0]}
    for t, x_t in enumerate(x):
        state["h"] = torch.tanh(state["h"] @ w + x_t)
        if t % 4 == 3:
            state = dict(state)
    return start, state


@fused
def assigns_a_constant_to_itself(x, w):
    h, mask, given = x[0], x[1].detach(), w
    for x_t in x:
        mask, w = mask.to(x_t.device), w.contiguous()
        h = torch.tanh(h @ w + x_t * mask)
    return h, w is given


@fused
def guards_an_index_that_would_raise(x, w):
    h = x[0]
    for token in torch.tensor([1, -100, 3, 0, -100, -100, 2] * 2):
        h = torch.tanh(h + nn.functional.embedding(token, w)) if token >= 0 else h * 0.9
    return h, grad(h, w)


@either
def raises_on_the_side_that_it_takes(x, w):
    h, t = x[0], None
    try:
        for t, token in enumerate(torch.tensor([1, -100, 3, 0, -100, -100, 2, 1, -100, 9, 1, -100, 0, 2])):  # noqa: B007
            h = torch.tanh(h + nn.functional.embedding(token, w)) if token >= 0 else h * 0.9
    except IndexError:
        return h, t


@either
def changes_what_unbind_gave(x, w):
    steps, mean = x * 1, x[0].detach()
    try:
        for x_t in steps:
            x_t -= mean
            mean = 0.9 * mean + 0.1 * x_t
    except RuntimeError:
        return steps, mean


@fused
def a_norm_meets_nan_in_the_last_step(x, w):
    h, bias, steps = x[0], w[0], x.detach().clone()
    steps[-1] = torch.nan
    for x_t in steps:
        h = nn.functional.layer_norm(h + x_t, (4,), bias=bias)
    return grad(h.square(), bias)[0].isnan()


LABELS = [(t * t + t // 4) % 3 for t in range(T)]


@fused
def keeps_sums_by_label(x, w):
    sums = [torch.zeros(3, 4, dtype=x.dtype) for _ in range(3)]
    for t, x_t in enumerate(x.detach()):
        sums[LABELS[t]] = (sums[LABELS[t]] + x_t).clamp_(-1, 1)
    return torch.stack(sums)


@either
def changes_an_item_that_it_picks(x, w):
    first, second, third = x[:3].detach().clone()
    means = [first, second, third]
    for t, x_t in enumerate(x.detach()):
        means[LABELS[t]] += x_t
    return first, torch.stack(means)


@either
def changes_an_item_that_it_has_stored(x, w):
    latest, total = list(x[:3].detach()), 0
    for t, x_t in enumerate(x.detach()):
        total = total + latest[(LABELS[t] + 1) % 3]
        latest[LABELS[t]] = y = x_t.sin()
        y *= 0.5
    return total


@either
def picks_from_a_list_whose_item_it_changes(x, w):
    total, h = x[0].detach().clone(), x[1]
    choices = [total, x[2].detach(), x[3].detach()]
    for x_t in x.detach():
        total += x_t
        h = 0.5 * h + choices[x_t[0, :3].argmax().item()]
    return h


@either
def never_picks_one_expert(x, w):
    experts, h = [row.detach().requires_grad_() for row in w], x[0]
    for x_t in x:
        with torch.no_grad():
            expert = experts[x_t[0, :3].argmax().item()]
        h = torch.tanh(h * expert + x_t)
    return grad(h, experts)


@either
def stores_what_nobody_reads(x, w):
    ring, h = list(x[:3].detach()), x[0]
    for x_t in x:
        ring[1 + x_t[0, :2].argmax().item()] = (w[0].abs() * x_t.relu()).sqrt()
        h = 0.5 * h + ring[0] + w[0]
    return grad(h, w)


@either
def starts_a_ring_with_items_that_nobody_reads(x, w):
    starts = [each.detach().requires_grad_() for each in x[:6]]
    ring, h = [each * 1 for each in starts], x[0]
    for x_t in x:
        k = h[0].argmax().item()
        ring[k] = h = torch.tanh(ring[k] + h + x_t)
    return grad(h, starts)


@fused
def reads_an_unwritten_slice_and_drops_the_last_item(x, w):
    table, ys = torch.zeros_like(x), []
    for t in range(T - 1, 0, -1):
        table[t] = x[t] @ w
        ys.append(table[t - 1] + 1)
    return grad(torch.stack(ys[:-1]), [x, w])


@fused
def two_chains_select_at_uneven_places_and_go_backward_in_turn(x, w):
    a, b = x[0], x[1]
    for t in range(T):
        a, b = torch.tanh(b @ w) * x[t // 2], a
    b.sum().backward()
    a.sum().backward()
    return x.grad, w.grad


def gradient_at(state, ys):
    return grad(ys.sum() + state.sum(), state)


@fused
def reads_a_state_after_its_last_change(x, w):
    state, ys = x[0] * 1, []
    for t, flag in enumerate([True, False] * 4 + [False] * (T - 8)):
        if flag:
            state.mul_(0.5).add_(x[t])
        ys.append((state + x[t]).sin())
    return gradient_at(state, torch.stack(ys))


@fused
def reads_a_table_after_its_last_change(x, w):
    table, ys = x * 1, []
    for t, flag in enumerate([True, False] * 4 + [False] * (T - 9), 1):
        if flag:
            table[t] = (table[t - 1] + x[t]).sin()
        ys.append((table[t - 1] + x[t]).sin())
    return gradient_at(table, torch.stack(ys))


def echo(items, start, w, size, taps):
    """Each step reads the ring at a tap, and stores the item before its own."""
    ring, last, ys = [torch.zeros(3, 4, dtype=w.dtype) for _ in range(size)], start, []
    for t, item in enumerate(items):
        ys.append(ring[int(taps[t % len(taps)])] + w[0])
        ring[t % size], last = last * w[1], item * 2
    return torch.stack(ys)


@either
def echoes_later_than_the_signal_ends(x, w):
    return grad(echo(x, x[0].detach(), w, 40, torch.tensor([30, 35, 31])), [x, w])


@either
def puts_items_of_a_list_in_a_ring(x, w):
    items = [each.detach().requires_grad_() for each in x]
    return grad(echo(items, x[0].detach(), w, 4, torch.tensor([1, 0, 0])), items)


@either
def puts_a_starting_state_in_a_ring(x, w):
    start = x[0].detach().requires_grad_()
    return grad(echo(x, start, w, 4, torch.tensor([1, 3, 2])), [start, x])


@either
def stores_in_a_ring_with_gradients_off(x, w):
    ring, h = [x[0] @ w, x[1] * 1, x[2] * 1], x[3]
    for x_t in x:
        h = h + ring[0] * x_t
        with torch.no_grad():
            ring[1 + x_t[0, :2].argmax().item()] = h * 0.5
    return grad(h, w)


@fused
def trains_a_critic_after_its_actor_has_moved(x, w):
    critic, h, value = w[0].detach().clone().requires_grad_(), x[0].detach(), 0
    for x_t in x.detach():
        h = torch.tanh(h @ w + x_t)
        value = value + (h @ critic).square().sum()
    with torch.no_grad():
        w *= 0.9
    return grad(value, critic)


@fused
def delays_views_that_it_takes_with_gradients_off(x, w):
    line = x[0], x[1]
    for t in range(T):
        y = line[1].sin()
        with torch.no_grad():
            line = x[t], line[0]
    return y.requires_grad


@either
def clamps_the_end_of_what_it_grows(x, w):
    out = x[:1].detach()
    for x_t in x.detach():
        out = torch.cat([out, out[-1:] + x_t])
        out[-1].clamp_(max=0.5)
    return out


@fused
def grows_a_view_of_a_state_that_it_changes(x, w):
    position = x[0].detach().clone()
    path = position[None]
    for x_t in x.detach():
        position += x_t
        path = torch.cat([path, position[None]])
    return path


@either
def grows_at_both_ends(x, w):
    out = x[0]
    for t, x_t in enumerate(x):
        out = torch.cat([out, x_t * 2] if t % 2 else [-x_t, out])
    return out


@fused
def starts_a_lag_with_a_state_that_it_changes(x, w):
    v = x[0].detach().clone()
    ys = [v]
    for x_t in x.detach():
        v += x_t
        ys.append(ys[-1] + v)
    return torch.stack(ys)


@fused
def a_lag_makes_two_chains(x, w):
    starts = x[0].detach().requires_grad_(), x[1].detach().requires_grad_()
    ys = list(starts)
    for x_t in x:
        ys.append(torch.tanh(ys[-2] + x_t))
    return grad(ys[-1], starts)


@either
def changes_an_item_that_several_steps_share(x, w):
    h, ys = x[0].detach(), []
    for t, x_t in enumerate(x.detach()):
        if t % 4 == 0:
            h = torch.tanh(h + x_t)
        ys.append(h)
    ys[0] += 10
    return torch.stack(ys)


@either
def logs_one_dict_at_several_steps(x, w):
    h, info, log = x[0].detach(), {"sum": 0.0}, []
    for t, x_t in enumerate(x.detach()):
        h = 0.5 * h + x_t
        if t % 3 == 0:
            info = {"sum": h.sum().item()}
        log.append(info)
    return len(set(map(id, log)))


@fused
def logs_a_dict_before_it_replaces_it(x, w):
    h, log = x[0].detach(), []
    first = info = {"sum": 0.0}
    for x_t in x.detach():
        log.append(info)
        h = 0.5 * h + x_t
        info = {"sum": h.sum().item()}
    return log, log[0] is first


@either
def changes_a_state_with_gradients_off(x, w):
    total, drift = x[0].clone(), x[1].clone()
    for x_t in x:
        total += 2 * drift
        with torch.no_grad():
            drift += x_t
    return grad(total, drift)


def name_of(program):
    return program.__name__


@pytest.mark.parametrize("program", FUSED, ids=name_of)
def test_is_fused_and_the_same(program):
    with anyorder.backend("eager"):
        account = anyorder.explain(outcome, anyorder.fuse(program))
    torch.testing.assert_close(account.result, outcome(program))
    assert account.launches


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("program", EITHER, ids=name_of)
def test_is_the_same(program, monkeypatch):
    monkeypatch.setattr("anyorder._loops.course._LAUNCH_CALLS", 0)
    monkeypatch.setattr("anyorder._loops.course._PROBE_CALLS", 0)
    torch.testing.assert_close(outcome(anyorder.fuse(program)), outcome(program))


def test_the_warning_gives_this_calls_reason():
    def run(cell, x):
        h = x[0]
        for x_t in x:
            h = cell(h + x_t)
        return h

    fused, x, hooked = anyorder.fuse(run), torch.randn(T, 3, 4, requires_grad=True), nn.Linear(4, 4)
    hooked.register_full_backward_hook(lambda *_: None)
    with anyorder.backend("eager"):
        with pytest.raises(RuntimeError, match="backward hook"):
            fused(hooked, x)
        with pytest.raises(RuntimeError) as second:
            fused(nn.BatchNorm1d(4, momentum=None), x)
    assert "backward hook" not in str(second.value)
