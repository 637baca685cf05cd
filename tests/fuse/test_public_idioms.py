"""What loops in public packages run over, call, and do with their outputs."""

import io
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_fused, compare
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm, trange

import anyorder
from anyorder._loops import course

B, T, H = 3, 12, 4
LOOPS, LOOKED_AT = [], []


def inputs():
    torch.manual_seed(1)
    return [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in ((T, B, H), (B, H))]


def among(functions):
    return lambda function: functions.append(function) or function


def bar_of(items):
    return tqdm(items, file=io.StringIO(), mininterval=0, miniters=1)


@among(LOOPS)
def shows_progress(x, h):
    bar = trange(T, file=io.StringIO())
    for t in bar:
        h = h.sin() + x[t]
    return h, bar.n, bar.disable


@among(LOOPS)
def breaks_out_of_a_bar(x, h):
    bar = bar_of(x)
    for t, x_t in enumerate(bar):
        h = h.sin() + x_t
        if t == T - 3:
            break
    return h, bar.n, bar.disable


@among(LOOPS)
def has_a_bar_round_an_iterator(x, h):
    bar = bar_of(enumerate(x))
    for t, x_t in bar:
        h = h.sin() + t * x_t
    return h, bar.n


@among(LOOPS)
def counts_without_end(x, h):
    for n in itertools.count(3, 2):
        h = h.sin() + n * x[0]
        if n > 2 * T:
            break
    return h, n


@among(LOOPS)
def takes_a_slice_lazily(x, h):
    for t, x_t in itertools.islice(enumerate(x), 1, None, 2):
        h = h.sin() + t * x_t
    return h


@among(LOOPS)
def takes_pairs(x, h):
    for before, after in itertools.pairwise(x):
        h = h.sin() + after - before.cos()
    return h


@among(LOOPS)
def forces_by_numpys_coin(x, h):
    np.random.seed(0)
    for x_t in x:
        h = (x_t if np.random.rand() < 0.5 else h.sin()) + h * np.random.random()
    return h, np.random.rand()


class Backend:
    def stack(self, arrays, axis=0):
        return torch.stack(arrays, dim=axis)


def batch_first(items, backend=None):
    return torch.stack(items).transpose(0, 1)


@among(LOOPS)
def joins_through_helpers(x, h):
    backend, ys, zs = Backend(), [], []
    for x_t in x:
        h = h.sin() + x_t
        ys.append(h)
        zs.append(h * 2)
    return backend.stack(ys, 1), batch_first(zs)


@among(LOOPS)
def maps_its_outputs_by_pytorch(x, h):
    head, ys = nn.Sequential(nn.Linear(2 * H, H), nn.Tanh()).double(), []
    for x_t in x:
        h = h.sin() + x_t
        ys.append(h)
    ys = [F.softmax(head(torch.cat([-y.exp(), h], 1)), 1) / 2 for y in ys]
    return torch.stack(ys)


@among(LOOPS)
def joins_several_lists_at_once(x, h):
    a, b, c = [], [], []
    for x_t in x:
        h = h.sin() + x_t
        a.append(h)
        b.append(h * 2)
        c.append(h * 3)
    stacked = [torch.stack(each) for each in (a, b)]
    return stacked, list(map(lambda each: torch.cat(each, 1), [b, c])), torch.stack(tensors=c)  # noqa: C417


@among(LOOPS)
def joins_a_dict_of_lists_in_later_loops(x, h):
    kept, joined = {"h": [], "g": []}, {}
    for x_t in x:
        h = h.sin() + x_t
        kept["h"].append(h)
        kept["g"].append(h * 2)
    for name, items in kept.items():
        joined[name] = torch.cat(items)
    for name in kept:
        joined[name + "s"] = torch.stack(kept[name])
    return joined


@among(LOOPS)
def changes_its_own_item_in_a_rare_branch(x, h):
    ys = [None] * T
    for t in range(T):
        ys[t] = h = h.sin() + x[t]
        if t == T - 3:
            ys[t] = ys[t].cos()
    return torch.stack(ys)


class Relaxes(torch.autograd.Function):
    @staticmethod
    def forward(x, steps=T):
        y = x
        for _ in range(steps):
            y = 0.5 * y + x
        return y

    @staticmethod
    def setup_context(ctx, given, result):
        ctx.steps = given[1]

    @staticmethod
    def backward(ctx, dy):
        dx = dy
        for _ in range(ctx.steps):
            dx = 0.5 * dx + dy
        return dx, None


@among(LOOPS)
def loops_within_a_function(x, h):
    y = Relaxes.apply(h)
    return y, type(y.grad_fn).__name__


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_it_is_fused_and_equal(function):
    assert_fused(function, *inputs(), calls=2)


def test_both_passes_of_a_function_are_fused():
    account = assert_fused(loops_within_a_function, *inputs(), order=1)
    assert {loop.function for loop in account.loops} == {"Relaxes.forward", "Relaxes.backward"}


def test_a_step_that_reads_its_bar_sees_it_move():
    def run(x, h):
        bar = bar_of(range(T))
        for t in bar:
            h = h.sin() + bar.n * x[t]
        return h

    assert "progress bar" in compare(run, *inputs())[1][0]


def middle_gradient(items):
    return torch.autograd.grad(torch.stack(items).sum(), items[len(items) // 2], retain_graph=True)[0]


@among(LOOKED_AT)
def hands_its_outputs_to_a_helper_that_looks(x, h):
    ys = []
    for x_t in x:
        h = h.sin() + x_t
        ys.append(h)
    return middle_gradient(ys)


@among(LOOKED_AT)
def looks_at_the_lists_of_a_dict(x, h):
    kept = {"h": []}
    for x_t in x:
        h = h.sin() + x_t
        kept["h"].append(h)
    for items in kept.values():
        h = h + middle_gradient(items)
    return h


@among(LOOKED_AT)
def rebinds_its_helper(x, h):
    ys, join = [], batch_first
    for x_t in x:
        h = h.sin() + x_t
        ys.append(h)
    join = middle_gradient
    return join(ys)


@among(LOOKED_AT)
def maps_its_outputs_by_a_layer_with_a_hook(x, h):
    head, ys, seen = nn.Sequential(nn.Tanh()), [], []
    head[0].register_forward_pre_hook(lambda module, args: seen.extend(args))
    for x_t in x:
        h = h.sin() + x_t
        ys.append(h)
    return torch.stack([head(y) for y in ys]), middle_gradient(seen)


@pytest.mark.parametrize("function", LOOKED_AT, ids=lambda function: function.__name__)
def test_outputs_that_other_code_gets_singly_are_the_loops_own(function):
    assert "other code can reach" in compare(function, *inputs(), order=0)[1][0]


def test_explain_lists_a_comprehension_over_steps_but_none_over_sizes():
    def run(x, h):
        sizes = [abs(n) for n in range(T)]
        return torch.stack([h.mul(x[t]) for t in range(T)]), sizes

    (loop,) = compare(run, *inputs())[0].loops
    assert "comprehension" in loop.reason and loop.line == run.__code__.co_firstlineno + 2


def test_explain_does_not_keep_a_later_loop_from_fusing():
    class Model(nn.Module):
        def forward(self, x, h):
            ys = []
            for _ in range(1):
                h = -h
            for x_t in x:
                h = h.sin() + x_t
                ys.append(h)
            return torch.stack(ys)

    assert_fused(Model(), *inputs())


def test_a_step_that_asks_for_requires_grad_is_recorded_once(monkeypatch):
    def run(x, h):
        for x_t in x:
            h = h.sin() + (x_t if h.requires_grad else -x_t)
        return h

    x, h = inputs()
    assert_fused(run, x, h)
    with monkeypatch.context() as patch:
        patch.setattr(course.Cache, "checks_hits", False)
        patch.setattr(course, "plan_for", lambda *args: pytest.fail("recorded again"))
        assert_fused(run, x, h)
    assert_fused(run, x.detach(), h.detach())


def test_a_check_that_fails_only_after_the_last_step_costs_no_search():
    def run(x, table):
        h, at = x[0], torch.tensor(0)
        while at < len(table):
            h, at = h.sin() + table.index_select(0, at[None]), at + 1
        return h

    x, table = inputs()[0], torch.rand(23, H, dtype=torch.float64)
    account = assert_fused(run, x, table, order=1)
    assert sum(launch.order == 0 for launch in account.launches) <= 4


def gated(x, h, leak: float):
    keep, new = (x + h).chunk(2, 1)
    return torch.cat([keep.sigmoid() * (1 - leak), new.tanh() / h.size(1)], 1)


def clipped(x, h, leak: float):
    return x + h if bool(h.sum() > 0) else x - h


def printing(x, h, leak: float):
    print("step")
    return x + h


def scripted_loop(helper):
    script = torch.jit.script(helper)

    def run(x, h, leak):
        for x_t in x:
            h = script(x_t, h, leak)
        return h

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_helper_is_fused_with_each_number_that_it_gets():
    run = scripted_loop(gated)
    for leak in (0.25, 0.5):
        assert_fused(run, *inputs(), leak, calls=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("helper", [clipped, printing])
def test_a_torchscript_helper_that_does_more_than_compute_runs_as_written(helper):
    assert "TorchScript" in compare(scripted_loop(helper), *inputs(), 0.5)[1][0]


def test_results_are_written_to_out():
    def run(x, h):
        total, is_low = h.new_empty(B, 1), torch.empty(B, H, dtype=torch.bool)
        for x_t in x:
            torch.sum(h * x_t, 1, keepdim=True, out=total)
            torch.lt(x_t, 0, out=is_low)
            torch.addcmul(h, total.tanh(), x_t, value=-1, out=h).masked_fill_(is_low, 0.5)
        return total, is_low

    with torch.no_grad():
        assert_fused(run, *[x.detach() for x in inputs()], order=0, calls=2)
    with pytest.raises(RuntimeError, match="out="):
        anyorder.fuse(run)(*inputs())


@pytest.mark.parametrize("way", ["vmap", "grad", "checkpoint"])
def test_a_function_with_loops_works_under_what_wraps_it(way):
    class Mapped(Relaxes):
        generate_vmap_rule = True

    def loss(h):
        return Mapped.apply(h.sin()).square().sum()

    ways = {
        "vmap": lambda x, h: torch.func.vmap(loss)(x),
        "grad": lambda x, h: torch.func.grad(loss)(h),
        "checkpoint": lambda x, h: checkpoint(loss, h, use_reentrant=False),
    }
    assert_fused(ways[way], *inputs(), calls=2)
