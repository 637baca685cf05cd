"""Steps that cannot be fused are still right, and say why once. Mistakes are errors that name their cause."""

import functools
import math
import random
import warnings
from types import ModuleType

import numpy as np
import pytest
import torch
from support.steps import assert_matches_loop, loop, randn
from torch import nn

import anyorder
from anyorder._lowering.table import RULES


def swallowing(h):
    try:
        return torch.special.bessel_j0(h.detach()) * h
    except Exception:
        return h


def through_a_possible_view(h):
    h = h * 2
    h.reshape(-1).mul_(3)
    return h


def reusing_a_buffer(h):
    scale = torch.ones(4, dtype=h.dtype)
    first = h + scale
    return first * scale.add_(1)


def assigning_data(h):
    v = h * 2
    v.data = v.data.clamp(0, 1)
    return v


HOOKED = nn.Tanh()
HOOKED.register_full_backward_pre_hook(lambda *_: None)
SPARSE = torch.eye(4, dtype=torch.float64).to_sparse()
UNFUSABLE = {
    "after using it": reusing_a_buffer,
    "uses special.bessel_j0": swallowing,
    "uses linalg.matrix_exp": torch.linalg.matrix_exp,
    "calls add with out=": lambda h: h * torch.add(h.detach(), 1, out=torch.empty_like(h)),
    "hands a tensor to NumPy": lambda h: h * h.detach().numpy().sum(),
    "uses stride": lambda h: h * h.stride(1),
    "branches on": lambda h: h if h[0, 0] > 0 else -h,
    "reads them into Python": lambda h: h * torch.tensor([h[0, 0].detach()], dtype=h.dtype),
    "decide a shape": lambda h: h * h[h > 0].sum(),
    "may be a view": through_a_possible_view,
    "rounds torch.float64 to torch.float16": lambda h: h.half().double(),
    "write torch.sin for math.sin": lambda h: h * math.sin(h[0, 0].detach()),
    "uses a sparse": lambda h: torch.sparse.mm(SPARSE, h),
    "without asking": lambda h: h * ((h + 1).requires_grad or 1),
    "calls torch.random.manual_seed": lambda h: (torch.manual_seed(0), h)[1],
    "registers a hook": lambda h: (h.register_hook(lambda g: g) if torch.is_grad_enabled() else None, h)[1],
    "has a backward hook": HOOKED,
    "assigns to the `data`": assigning_data,
    "into text": lambda h: h * len(str(h)),
}


@pytest.mark.parametrize("cause", UNFUSABLE)
def test_an_unfusable_step_is_right_and_warns_once(cause):
    def step(h, x):
        return UNFUSABLE[cause](h).tanh() + x, h

    init, xs = randn(4, 4), randn(3, 4, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches_loop(step, init, xs, backend=None)
        (launch,) = anyorder.explain(anyorder.scan, step, init, xs).launches
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert __file__ in str(caught[0].message)
    assert "to fuse it" in str(caught[0].message)
    assert launch.backend == "loop"
    with anyorder.backend("cpu"), pytest.raises(RuntimeError, match=cause):
        anyorder.scan(step, init, xs)


def test_a_lazy_module_and_numpy_constants_are_fused():
    layer = nn.LazyLinear(4, dtype=torch.float64)

    def step(h, x):
        return layer(h + x) @ torch.tensor(np.eye(4) + np.ones(4)), h

    init, xs = randn(2, 4), randn(3, 2, 4)
    with anyorder.backend("eager"):
        found = anyorder.scan(step, init, xs)
    torch.testing.assert_close(found, loop(step, init, xs))


def test_the_warning_names_every_obstacle_with_its_line_and_a_remedy():
    class Cell(nn.Module):
        def forward(self, h, x):
            h = torch.linalg.matrix_exp(h)
            h = h + torch.special.bessel_j0(x)
            return h * h.sum().item(), h

    first = Cell.forward.__code__.co_firstlineno
    parts = zip(("matrix_exp", "bessel_j0", "reads them"), range(first + 1, first + 4), strict=True)
    words = "; and it .*".join(rf"{what}.*to fuse it.*test_fallback.py:{line}" for what, line in parts)
    with pytest.warns(anyorder.FallbackWarning, match=f"{words}$"):
        anyorder.scan(Cell(), randn(2, 3, 3), randn(2, 2, 3, 3))


def test_obstacles_that_only_show_when_an_op_is_lowered_are_listed_too():
    def step(h, x):
        h = torch.linalg.inv(h + x).half().double()
        h = torch.linalg.pinv(h)
        return h * torch.distributions.Beta(h.exp(), 1.0).rsample(), None

    words = ".*".join(["linalg.inv on a matrix of size 49", "rounds", "linalg.pinv", "a draw from Beta"])
    with anyorder.backend("eager"), pytest.raises(RuntimeError, match=words):
        anyorder.scan(step, randn(1, 49, 49), randn(2, 1, 49, 49))


def test_the_parts_of_a_complex_number_are_no_obstacle_beside_a_real_one():
    with pytest.warns(anyorder.FallbackWarning, match="pinverse") as caught:
        anyorder.scan(lambda h, x: (h, torch.complex(x, x).view(2, 3, 3).pinverse()), None, randn(2, 2, 9))
    assert "; and it" not in str(caught[0].message)


def test_a_fault_of_the_compiler_is_raised_and_does_not_pass_for_a_limit(monkeypatch):
    def broken(site, x):
        raise KeyError("planted")

    monkeypatch.setitem(RULES, "neg", RULES["neg"]._replace(restate=broken))
    with pytest.raises(KeyError, match="planted"):
        anyorder.scan(lambda h, x: (-h, None), torch.ones(2, 13), steps=2)


# Each returns a step with a side effect, and a function that reads what the effect has left.


def counter_indexing_masks():
    masks, t = torch.cat([torch.ones(3, 3, 4), torch.rand(2, 3, 4)]), 0

    def step(h, x):
        nonlocal t
        t += 1
        return h * masks[t - 1] + x, h

    return step, lambda: t


def late_branch():
    count = [0]

    def step(h, x):
        count[0] += 1
        return (h + x if count[0] < 5 else -h), h

    return step, lambda: count


def appending():
    seen = []
    return lambda h, x: (seen.append(h + x) or h + x, h), lambda: seen


def hooked():
    module, seen = nn.Linear(4, 4), []
    module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    return lambda h, x: (module(h) + x, h), lambda: seen


def keeping_attributes():
    class Cell(nn.Module):
        def forward(self, h, x):
            return self.remember(h) + x, h

        def remember(self, h):
            self.last = h * 2
            return self.last

    cell = Cell()
    return cell, lambda: cell.last


def counting_in_a_tensor():
    count = torch.zeros(())
    return lambda h, x: (h + x * count.add_(1), h), lambda: count


def counting_in_a_class():
    class Cell(nn.Module):
        calls = 0

        def forward(self, h, x):
            type(self).calls += 1
            return (h + x if self.calls < 5 else -h), h

    return Cell(), lambda: Cell.calls


def counting_in_an_array():
    count = np.array([0, np.nan])

    def step(h, x):
        count[0] += 1
        return (h + x if count[0] < 5 else -h), h

    return step, lambda: count[0]


def batch_norm():
    norm = nn.BatchNorm1d(4, momentum=None)
    return lambda h, x: (norm(h + x), h), norm.state_dict


def power_iteration():
    module = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    return lambda h, x: (module(h) + x, h), module.state_dict


def iterating():
    masks = iter(torch.rand(5, 3, 4))
    return lambda h, x: (h * next(masks) + x, h), list


def rarely_branching():
    return lambda h, x: (h + x if torch.rand(()) < 0.999 else h, h), torch.get_rng_state


def python_random():
    random.seed(0)
    return lambda h, x: (x if random.random() < 0.5 else h + x, h), random.random


def numpy_random():
    np.random.seed(0)
    return lambda h, x: (x if np.random.rand() < 0.5 else h + x, h), np.random.rand


IMPURE = [
    counter_indexing_masks,
    late_branch,
    appending,
    hooked,
    keeping_attributes,
    counting_in_a_tensor,
    counting_in_a_class,
    counting_in_an_array,
    batch_norm,
    power_iteration,
    iterating,
    rarely_branching,
    python_random,
    numpy_random,
]


@pytest.mark.parametrize("make", IMPURE)
def test_side_effects_happen_as_in_the_plain_loop(make):
    def run(scan):
        torch.manual_seed(0)
        step, effects = make()
        return scan(step, torch.randn(3, 4), torch.randn(5, 3, 4)), effects()

    with pytest.warns(anyorder.FallbackWarning, match="test_fallback.py"):
        actual = run(anyorder.scan)
    torch.testing.assert_close(actual, run(loop), rtol=0, atol=0)


def test_a_variable_of_a_module_changes_as_in_the_plain_loop():
    clock = ModuleType("clock")
    clock.time = 0.0

    def step(h, x):
        clock.time += 1
        return h + clock.time, None

    with pytest.warns(anyorder.FallbackWarning, match="sets the attribute 'time' of clock"):
        final, _ = anyorder.scan(step, torch.zeros(1), steps=4)
    assert (final.item(), clock.time) == (10, 4)


def test_a_step_that_changes_its_carry_in_place_does_so():
    init = torch.zeros(2, 3)
    with pytest.warns(anyorder.FallbackWarning, match="in place"):
        anyorder.scan(lambda h, x: (h.add_(x), None), init, torch.ones(4, 2, 3))
    assert init.eq(4).all()


def test_no_steps_of_an_unfusable_step():
    with pytest.warns(anyorder.FallbackWarning):
        final, ys = anyorder.scan(
            lambda h, x: (h + 0 * h.sum().item(), x), torch.ones(2, 3), torch.ones(0, 2, 5)
        )
    assert final.eq(1).all()
    assert ys.shape == (0, 2, 5)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda h: h @ torch.ones(5, 4),
        lambda h: h @ torch.ones(4, 4, dtype=torch.float64),
        lambda h: h + torch.ones(5),
        lambda h: h + torch.ones(2, 4),
        lambda h: h.view(3, 5),
        lambda h: h[:, 4],
        lambda h: h.sum(2),
        lambda h: torch.cat([h, h[:, :2]]),
        lambda h: torch.where(h, h, h),
        lambda h: h.gather(1, torch.full((3, 4), 4)),
        lambda h: 1 - (h > 0),
        lambda h: nn.LayerNorm(5)(h),
        lambda h: nn.functional.dropout(h, 1.5),
        lambda h: h.no_such_method(),
    ],
)
def test_a_mistake_raises_pytorchs_own_error(mistake):
    with pytest.raises(Exception) as expected:
        mistake(torch.ones(3, 4))
    with anyorder.backend("cpu"), pytest.raises(expected.type) as actual:
        anyorder.scan(lambda h, _: (h, mistake(h)), torch.ones(3, 4), steps=2)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("fusable", [True, False])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c.repeat(1, 2), r"\(3, 4\) but leaves .*\(3, 8\)"),
        (torch.Tensor.double, "float32.*float64"),
    ],
)
def test_a_carry_that_changes_is_named(fusable, change, words):
    def step(carry, _):
        h, c = carry["state"]
        return {"state": (h if fusable else h * h.sum().item(), change(c))}, None

    with pytest.raises(ValueError, match=rf"carry\['state'\]\[1\] enters .*{words}"):
        anyorder.scan(step, {"state": (torch.ones(3, 4), torch.ones(3, 4))}, steps=2)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"step": None}, TypeError, "step: expected a function"),
        ({"step": lambda h, x: h}, TypeError, r"pair \(carry, y\)"),
        (
            {"step": lambda h, x: ((h, h), x)},
            TypeError,
            "carry that step returned: expected a tensor, got a tuple",
        ),
        ({"step": lambda h, x: (h, 1.5)}, TypeError, "y: expected a tensor, got float"),
        ({"init": (torch.ones(3, 4), "0")}, TypeError, r"init\[1\]: expected a tensor, got str"),
        ({"init": torch.ones(()), "lengths": [1, 2, 3]}, ValueError, "init: expected an axis of the batch"),
        ({"batched": False, "batch_first": True}, ValueError, "batch_first: expected False"),
        ({"init": torch.ones(2, 4), "step": lambda h, x: (h + x, x)}, ValueError, "xs: expected size 2 on"),
        ({"init": torch.ones(3, 4, device="meta")}, ValueError, "xs: expected device meta"),
        ({"xs": [torch.ones(5, 3), torch.ones(4, 3)]}, ValueError, r"xs\[1\]: expected size 5 on its time"),
        ({"xs": None}, ValueError, "steps: expected the number of steps"),
        ({"xs": None, "init": None, "steps": 1}, ValueError, "at least one tensor"),
        ({"steps": 4}, ValueError, "steps: .* 5, got 4"),
        ({"steps": -1}, ValueError, "steps: expected zero or more"),
        ({"steps": 5.0}, TypeError, "steps: expected an integer"),
        ({"lengths": [1, 2]}, ValueError, "lengths"),
        ({"lengths": [1, 2, 6]}, ValueError, "lengths"),
        ({"reset": torch.ones(3, 5)}, ValueError, r"reset: expected shape \(5, 3\)"),
        ({"reset": [1]}, TypeError, "reset: expected a tensor"),
        ({"reset_state": torch.ones(3, 4)}, ValueError, "no reset mask"),
        ({"reset": torch.ones(5, 3), "reset_state": torch.ones(4)}, ValueError, "reset_state: expected"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    good = {"step": lambda h, x: (h, x), "init": torch.ones(3, 4), "xs": torch.ones(5, 3, 4)}
    with pytest.raises(error, match=words):
        anyorder.scan(**good | arguments)


def test_a_cache_is_told_from_a_lasting_effect_at_every_call():
    table, calls, xs = {}, [], torch.ones(3, 1, 2)

    def caching(h, x):
        if "gain" not in table:
            table["gain"] = torch.tensor(2.0)
        return h * table["gain"] + x, None

    def counting(h, x):
        calls.append(None)
        return h + x, None

    for _ in range(2):
        table.clear()
        report = anyorder.explain(anyorder.scan, caching, xs[0], xs)
        assert [launch.backend for launch in report.launches] == ["cpu"]
        assert report.result[0].tolist() == [[15, 15]]
    with pytest.warns(anyorder.FallbackWarning, match="appends"):
        assert [anyorder.scan(counting, xs[0], xs)[0].tolist() for _ in range(2)] == [[[4, 4]]] * 2
    assert len(calls) == 6


def test_a_plain_loop_may_use_operators_that_take_functions():
    class Square(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])

    def step(h, x):
        seen.append(h)
        return torch.func.grad(lambda a: (Square.apply(a) * x).sum())(h).tanh(), None

    seen, start, xs = [], randn(2, 3), randn(4, 2, 3)
    with pytest.warns(anyorder.FallbackWarning):
        found, _ = anyorder.scan(step, start, xs)
    torch.testing.assert_close(found, functools.reduce(lambda h, x: (2 * h * x).tanh(), xs, start))
