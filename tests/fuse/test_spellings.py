"""Loops as people write them. Each is fused, and leaves all as it does unfused."""

import math
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_fused, compare

B, T, H = 3, 9, 4
LOOPS, GIVING_SINGLE_OUTPUTS = [], []
Pair = namedtuple("Pair", "h c")


@dataclass
class Record:
    h: torch.Tensor
    count: int = 0


def inputs(dtype=torch.float64):
    torch.manual_seed(1)
    return [(torch.randn(shape, dtype=dtype) / 2).requires_grad_() for shape in ((B, T, H), (B, H), (H, H))]


def loop(function):
    LOOPS.append(function)
    return function


def gives_single_outputs(function):
    """Its caller could ask for the gradient at one step's tensor, so it is fused only without gradients."""
    GIVING_SINGLE_OUTPUTS.append(function)
    return function


@loop
def appended(x, h, w):
    ys = []
    for t in range(x.shape[1]):
        h = torch.tanh(x[:, t] + h @ w)
        ys.append(h)
    return torch.stack(ys, dim=1), h, t


@loop
def backwards(x, h, w):
    ys = []
    for t in reversed(range(T)):
        h = torch.tanh(x[:, t] + h @ w)
        ys += [h]
    return torch.stack(ys[::-1])


@loop
def inserted_at_the_front(x, h, w):
    ys = [h]
    for t in range(T - 1, -1, -1):
        ys.insert(0, x[:, t] + 0.9 * ys[0])
    return torch.stack(ys[:-1], -1), ys[0]


@loop
def neighbours(x, h, w):
    for t in range(1, T - 1):
        h = h.sin() + x[:, t + 1] * x[:, t - 1] + x[..., -t, :] + x[0, t // 2] + x[:, 0]
    return h


@loop
def windows(x, h, w):
    ys = []
    for t in range(T - 2):
        h = (
            h.sin()
            + x[:, t : t + 3].mean(1)
            + x[:, t : t + 1].squeeze(1)
            + x.select(1, t) * x.narrow(1, t, 2)[:, 1]
        )
        ys.append(h[:, None])
    return torch.cat(ys, 1)


@loop
def enumerated_and_zipped(x, h, w):
    for t, (a, b, scale) in enumerate(
        zip(x.unbind(1), x.transpose(0, 1), np.linspace(0, 1, T), strict=True), 1
    ):
        h = (h * a + b * scale) / t
    return h, a, scale


@loop
def split_unevenly(x, h, w):
    ys = []
    for piece in torch.split(x, 2, dim=1):
        h = h.sin() + piece.sum(1)
        ys.append(piece * h[:, None])
    return torch.cat(ys, dim=1)


@loop
@gives_single_outputs
def over_a_list(x, h, w):
    xs, gains, ys = list(x.unbind(1)), [1 / (t + 1) for t in range(T)], ()
    for t, x_t in enumerate(xs[1:]):
        h = h.cos() * gains[t] + x_t * xs[t]
        ys += (h,)
    return ys


@loop
def index_in_arithmetic(x, h, w):
    lengths = torch.tensor([2, T, 5])
    for t in range(T):
        new = 0.9**t * h + math.sin(t / 3) * x[:, t] + min(t, 3) - float(t) / (t + 1) + np.cos(t)
        new = new + torch.tensor([t * 0.5]) + torch.full_like(h, t) + (t % 2) * h / (1 + t)
        h = torch.where((t < lengths)[:, None], new.tanh(), h)
    return h


@loop
def written_in_place(x, h, w):
    out, both = torch.zeros_like(x), x.new_zeros(T + 1, B, 2)
    for t in range(T):
        h = torch.tanh(x[:, t] + h @ w)
        out[:, t] = h
        both[T - t, :, 0] = h.sum(1)
        both[T - t, :, 1] = t
    return out, both


@loop
@gives_single_outputs
def written_to_a_slice_and_a_list(x, h, w):
    out, ys = torch.empty(B, T, H, dtype=torch.float32), [None] * T
    for t in range(T):
        h = h.sin() + x[:, t]
        out[:, t : t + 1] = h[:, None]
        ys[t] = (h, t)
    return out.detach(), ys


@loop
def path_as_state(x, h, w):
    path = [h, h * 2]
    for t in range(T):
        path.append(path[-1].sin() + path[-2] * x[:, t] / len(path))
    return torch.stack(path)


@loop
@gives_single_outputs
def path_by_index(x, h, w):
    path = [h]
    for t in range(T):
        path = path + [path[t].sin() + x[:, t]]  # noqa: RUF005
    return path


@loop
def running_loss(x, h, w):
    loss, count, discount = 0, 0, 1.0
    for x_t in x.unbind(1):
        h = torch.tanh(x_t + h @ w)
        loss += discount * F.mse_loss(h, x_t)
        count += 1
        discount *= 0.9
    return loss / count, discount


@loop
@gives_single_outputs
def changed_in_place(x, h, w):
    h, total = h.clone(), SimpleNamespace(sum=torch.zeros_like(h))
    alias, ys = h, []
    for t in range(T):
        h.mul_(0.5).add_(x[:, t])
        total.sum += h
        ys.append(h.clone())
    return alias, total, ys


@loop
def starts_as_none(x, h, w):
    state, ys = None, []
    for t in range(T):
        state = (x[:, t], h) if state is None else (state[1] @ w, state[0].sin() + x[:, t])
        ys.append(state[0])
    return torch.stack(ys, 1), state


@loop
def starts_in_another_shape(x, h, w):
    h = w[0].float()
    for t in range(T):
        h = h.sin() + x[:, t]
    return h


@loop
def first_steps_differ(x, h, w):
    ys = []
    for t in range(T):
        if t > 0:
            h = h + x[:, t - 1]
        if ys:
            h = h * ys[-1].cos()
        if t < 2:
            h = h @ w
        ys.append(h)
    return torch.cat(ys)


@loop
@gives_single_outputs
def layers_and_stages(x, h, w):
    hs, records = [h, None], {"y": []}
    for t in range(T):
        y = x[:, t]
        for layer in range(2):
            for _ in range(3):
                y = y + 0.1 * (y @ w).tanh()
            hs[layer] = y = y if hs[layer] is None else hs[layer].sin() + y
        records["y"].append(y)
    return hs, records


@loop
def state_in_records(x, h, w):
    pair, record, held, hs = Pair(h, h), Record(h), Record(h), [h, h]
    for t in range(T):
        pair = Pair(pair.c.sin() + x[:, t], pair.h)
        record = Record(record.h.cos() + pair.h, record.count + 2)
        held.h = held.h * 0.5 + record.h
        hs = [each.sin() + held.h for each in hs]
    return pair, record, held, hs


@loop
def delay_lines(x, h, w):
    line, taps = deque([h, h], maxlen=3), [h, h]
    for t in range(T):
        line.append(line[0].sin() + x[:, t])
        taps.append(taps.pop(0).cos() + line[-1])
    return line, taps


@loop
@gives_single_outputs
def closures(x, h, w):
    def advance(x_t):
        nonlocal h
        h = torch.tanh(x_t + h @ w)
        return h * t

    ys = []
    for t in range(T):
        y: torch.Tensor = advance(x[:, t])
        assert y.shape == (B, H)
        ys.append({"y": y, "t": t})
    else:
        h = h + 1
    return ys, h


@loop
def outputs_changed_afterwards(x, h, w):
    ys = []
    for t in range(T):
        h = h * 0.5 + x[:, t]
        ys.append(h)
    h += 1
    first = torch.stack(ys)
    ys[2] *= 2
    return first, torch.stack(ys), ys[-1] is h


@loop
def views_changed_afterwards(x, h, w):
    ys = []
    for t in range(T):
        h = h * 0.5 + x[:, t]
        ys.append(h[:, None])
    h[0] = 0
    return torch.cat(ys, 1)


@loop
def last_step_reads_a_temporary(x, h, w):
    for piece in x.split(2, 1):
        if piece.shape[1] == 2:
            seen = piece.sum(1)
        h = h.sin() + seen
    return h


@loop
@gives_single_outputs
def shared_list(x, h, w):
    ys = []
    alias = ys
    for t in range(T):
        before = h
        h = h.sin() + x[:, t]
        ys.append(before)
    return torch.stack(ys), alias, before


@loop
def noisy(x, h, w):
    for t in range(T):
        h = (
            F.dropout(h, 0.3).sin()
            + x[:, t] * torch.randn_like(h)
            + torch.rand(H)
            + torch.empty(B, H).normal_()
        )
    return h


@loop
def no_state(x, h, w):
    ys = []
    for row in x.transpose(0, 1):
        with torch.no_grad():
            scale = row.abs().max()
        ys.append(row @ w / scale)
    return torch.stack(ys)


@loop
def within_a_loop_over_layers(x, h, w):
    for _ in range(2):
        ys, state = [], h
        for t in range(T):
            state = torch.tanh(x[:, t] + state @ w)
            ys.append(state)
        x = torch.stack(ys, 1)
    return x


@loop
def outputs_first_read_without_gradients(x, h, w):
    ys, zs = [], []
    for t in range(T):
        h = h.sin() + x[:, t]
        ys.append(h * 2)
        zs.append(h * 3)
    with torch.no_grad():
        logged = sum(ys) + zs[-1]
    return torch.stack(ys), torch.stack(zs), zs[-1], logged


@loop
def outputs_of_inference_mode(x, h, w):
    ys = []
    with torch.inference_mode():
        for t in range(T):
            h = h.sin() + x[:, t]
            ys.append(h)
    return torch.stack(ys) * x[0, 0]


@loop
def flag_tested_by_identity(x, h, w):
    for t in range(T):
        is_first = t == 0
        h = x[:, t] if is_first is True else h.sin() + x[:, t]
    return h


@loop
def input_changed_afterwards(x, h, w):
    x = x.clone()
    for t in range(T):
        h = h.sin() + x[:, t]
    x += h[:, None]
    return x


@loop
def first_step_reads_values(x, h, w):
    scale = None
    for t in range(T):
        if scale is None:
            scale = round(x.abs().max().item())
        h = h.sin() + x[:, t] / scale
    return h


@loop
def own_tensor_changed_in_place(x, h, w):
    ys = []
    for t in range(T):
        h = h * 0.9
        h += x[:, t]
        ys.append(h)
    return torch.stack(ys)


@loop
def within_a_generator(x, h, w):
    def finals(h):
        for sign in (1, -1):
            for t in range(T):
                h = h.sin() + sign * x[:, t]
            yield h

    return list(finals(h))


@loop
def over_iterators(x, h, w):
    steps = reversed(range(T)) if len(x) else range(T)
    for t in steps:
        h = h.sin() + x[:, t]
    later, gains, last = iter(x.unbind(1)), iter(range(2 * T)), None
    h = h * next(later)
    for t, (x_t, gain) in enumerate(zip(*[later, gains], strict=False), 3):
        h = last = (h if last is None else h.cos()) + x_t * gain / t
    return h, list(steps), list(later), list(gains)


@loop
def first_step_advances_the_iterator(x, h, w):
    rows, skipped = reversed(x.unbind(1)), None
    for _, x_t in zip(range(5), rows, strict=False):
        skipped = next(rows) if skipped is None else skipped
        h = h.sin() + x_t
    return h, skipped, list(rows)


@loop
def over_records(x, h, w):
    for pair in [Pair(x_t, x_t.cos()) for x_t in x.unbind(1)]:
        h = h * pair.c + pair.h
    return h, pair


@loop
def over_a_tensor_of_indices(x, h, w):
    out = torch.zeros_like(x)
    for t in torch.arange(T - 1, -1, -1):
        out[:, t] = h = h.sin() * t / T + x[:, t]
    return out, t


@loop
def index_in_other_calls(x, h, w):
    lengths = [2 + n % T for n in range(40)]
    for t in range(T):
        live = torch.tensor([t < lengths[n] for n in range(40)])[range(40)]
        h = torch.where(h > 0, h, t / T).clamp(0.1, t) + x[:, [t]][:, 0] * live.sum() / 40
        h = (
            h.sin()
            + torch.tensor([math.sin(t), 1, t, 0.5])
            + h.new_empty(B, 1).fill_(t) * torch.LongTensor([t])
        )
    return h


@loop
@gives_single_outputs
def chunks_into_an_output_made_by_the_first(x, h, w):
    out, log = None, {}
    for t in range(0, T, 2):
        out = torch.zeros_like(x) if out is None else out
        out[:, t : t + 2] = x[:, t : t + 2] * h[:, None]
        h = h.sin() + x[:, t : t + 2].sum(1)
        log.setdefault("h", []).append(h)
    return out, log


@loop
@gives_single_outputs
def changed_and_then_replaced(x, h, w):
    first = v = h.clone()
    held, peaks = SimpleNamespace(u=h * 2), []
    for t in reversed(range(T)):
        v += x[:, t]
        held.u -= v @ w
        peaks.append(v)
        v, held.u = v - held.u.sin() / 2, held.u / 2
    return first, v, held, peaks


@loop
def input_changed_afterwards_by_another_name(x, h, w):
    x = x.clone()
    steps = x.transpose(0, 1)
    for x_t in steps:
        h = (h + x_t).sin()
    x += h[:, None]
    return x


@loop
def hidden_from_the_compiler(x, h, w):
    return torch.compiler.disable(appended)(x, h, w)


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_it_is_fused_and_equal(function):
    if function in GIVING_SINGLE_OUTPUTS:
        compare(function, *inputs())
        with pytest.raises(RuntimeError, match="whose items other code can reach"):
            assert_fused(function, *inputs())
    else:
        assert_fused(function, *inputs(), calls=2)


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_fused_and_equal_without_gradients(function, mode):
    with mode():
        assert_fused(function, *[x.detach() for x in inputs()], order=0, calls=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_a_kernel_runs_to_third_order(dtype, tolerance):
    account = assert_fused(appended, *inputs(dtype), backend="cpu", order=3, tolerance=tolerance)
    assert {launch.order for launch in account.launches} == {0, 1, 2, 3}


def test_each_loop_over_an_iterator_is_fused():
    assert [loop.reason for loop in assert_fused(over_iterators, *inputs(), order=0).loops] == [None, None]


def test_a_long_inner_loop_is_fused_by_itself():
    def run(x, h, w):
        for matrix in torch.stack([w, w.T]):
            for x_t in x.unbind(1):
                h = torch.tanh(x_t + h @ matrix)
        return h

    account = assert_fused(run, *inputs(), order=0)
    assert [launch.description.startswith(f"{T - 1} steps") for launch in account.launches] == [True, True]
