"""Ordinary steps that are easy to fuse wrongly. Each gives its plain loop's result, fused or not."""

import bisect
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder import scan


def fused(backend="eager"):
    return anyorder.backend(backend)


def falling_back(cause):
    return pytest.warns(anyorder.FallbackWarning, match=cause)


def test_a_coin_tossed_in_a_static_method():
    class Decoder(nn.Module):
        @staticmethod
        def teacher():
            return random.random() < 0.5

        def forward(self, h, x):
            return h, (x if self.teacher() else -x)

    def run(scan):
        random.seed(0)
        return scan(Decoder(), torch.zeros(1, 1), torch.ones(40, 1, 1))[1], random.random()

    with falling_back("random"):
        torch.testing.assert_close(run(scan), run(loop))


def test_a_counter_advanced_by_a_helper():
    clock = types.SimpleNamespace(t=0)

    def tick(c):
        c.t += 1
        return c.t

    with falling_back("sets the attribute 't'"):
        h, _ = scan(lambda h, x: (h + x if tick(clock) < 5 else h, None), torch.zeros(1), torch.ones(8, 1))
    assert (h.item(), clock.t) == (4, 8)


def test_a_hook_that_collects_activations():
    layer = anyorder.nn.Recurrent(nn.GRUCell, 2, 3)
    cell = layer.cells[0]
    cell.seen = []
    cell.register_forward_hook(lambda module, _, output: module.seen.append(output))
    with falling_back("appends to a list"):
        output, _ = layer(torch.randn(7, 2, 2))
    torch.testing.assert_close(torch.stack(cell.seen), output)


def test_a_large_tensor_changed_in_place():
    fast = torch.ones(200, 200)

    def step(h, x):
        fast.mul_(0.5)
        return h + x @ fast, None

    with falling_back("in place"):
        assert scan(step, torch.zeros(1, 200), torch.ones(5, 1, 200))[0][0, 0] == 193.75


def test_an_output_that_later_steps_change_in_place():
    total = torch.zeros(2)
    with falling_back("in place"):
        _, ys = scan(lambda h, x: (h, total.add_(1)), torch.zeros(2), steps=3)
    assert ys.eq(3).all()


def test_a_scratch_tensor_under_inference_mode():
    def step(h, x):
        mask = torch.zeros(3)
        for i in range(3):
            mask[i] = 1
            h = h + x * mask
        return h, None

    with torch.inference_mode(), falling_back("after using it"):
        assert scan(step, torch.zeros(1, 3), torch.ones(1, 1, 3))[0].tolist() == [[3, 2, 1]]


@pytest.mark.scan_only
def test_a_python_draw_under_compile():
    def run(xs):
        return scan(lambda h, x: (h, x * random.uniform(1, 2)), xs[0], xs)[1]

    with falling_back("random"):
        ys = torch.compile(run, backend="aot_eager")(torch.ones(4, 1, dtype=torch.float64))
    assert ys.unique().numel() == 4


def test_checkpoint_sees_the_same_work_each_time():
    """Whether an address recurs is chance, so it takes many tries."""
    a = torch.randn(3, requires_grad=True)

    def run(x):
        with fused():
            return scan(lambda h, x: (a.sigmoid() * h + x, h), torch.zeros(2, 3), x)[1]

    for _ in range(50):
        x = torch.randn(4, 2, 3, requires_grad=True)
        (got,) = torch.autograd.grad(checkpoint(run, x, use_reentrant=False).sum(), x)
        torch.testing.assert_close(got, torch.autograd.grad(run(x).sum(), x)[0])


def test_a_start_loaded_after_construction():
    class Cell(nn.Module):
        def __init__(self, _, width):
            super().__init__()
            self.register_buffer("start", torch.zeros(width))

        def forward(self, x, h):
            return x + (self.start if h is None else h)

    layer = anyorder.nn.Recurrent(Cell, 2, 2)
    layer.load_state_dict({"cells.0.start": torch.full((2,), 4.0)})
    with fused():
        assert layer(torch.ones(2, 1, 2))[0].flatten().tolist() == [5, 5, 6, 6]


@pytest.mark.parametrize("steps", [1, 3])
def test_a_cell_that_starts_itself_runs_once_a_step(steps):
    class Cell(nn.Module):
        def __init__(self, *_):
            super().__init__()

        def forward(self, x, h):
            return 2 * x if h is None else h + x

    layer, seen = anyorder.nn.Recurrent(Cell, 1, 1, bidirectional=True), []
    layer.cells[1].register_forward_hook(lambda *args: seen.append(args[2].item()))
    with falling_back("the step"):
        output, _ = layer(torch.ones(steps, 1, 1))
    assert seen == [2, 3, 4][:steps] == output[:, 0, 0].tolist() == output[:, 0, 1].flip(0).tolist()


def test_a_function_on_a_weight_acts_at_every_step():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w.clone()

        @staticmethod
        def backward(ctx, g):
            return g.clamp(-1, 1)

    w = torch.ones(1, requires_grad=True)
    with fused():
        final, _ = scan(lambda h, x: (h + x * Clip.apply(w), None), torch.zeros(1), torch.ones(5, 1))
    final.backward()
    assert w.grad.item() == 5


def test_float64_timestamps_beside_a_float32_state():
    times = 1.7e9 + torch.arange(5, dtype=torch.float64)
    with fused("cpu"):
        h, _ = scan(lambda h, t: (h + (t - times[0]).float(), None), torch.zeros(2), times, batched=False)
    assert h.tolist() == [10, 10]


def test_a_float32_code_for_missing_beside_a_float64_sum():
    xs = torch.tensor([[-999.9], [1.0]])
    with fused("cpu"):
        total, _ = scan(lambda s, x: (s + torch.where(x == -999.9, 0, x), None), torch.zeros(1).double(), xs)
    assert total.item() == 1


@pytest.mark.cpu_only
@pytest.mark.scan_only
def test_a_long_count():
    with fused("cpu"):
        count, _ = scan(lambda n, _: (n + 1, None), torch.zeros(1, dtype=torch.long), steps=20_000_000)
    assert count.item() == 20_000_000


NAN, WEIGHT = torch.full((1, 2), torch.nan), torch.ones(2, 2)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x.log2().floor(), [8192.0, 2.0]),
        (lambda x: (x.exp2() == 2**x) * 1.0, [13.0, -19.0]),
        (lambda x: torch.addmm(NAN, x, WEIGHT, beta=0.0), [1.0, 2.0]),
        (lambda x: x + torch.var_mean(x, False)[1], [0.0, 2.0]),
        (lambda x: (x < 1e100) * x, [0.0, 2.0]),
        (lambda x: x.cosh(), [89.0, -89.0]),
        (lambda x: x.long().scatter(1, x.argmax(1, keepdim=True), 0.5).float(), [1.0, 2.0]),
    ],
    ids=["log2", "exp2", "addmm", "var_mean", "a huge number", "cosh", "scatter"],
)
def test_one_op_at_its_edge(f, x):
    x = torch.tensor([x])
    with fused("cpu"):
        torch.testing.assert_close(scan(lambda _, x: (None, f(x)), None, x[None])[1][0], f(x))


def test_a_large_result_can_be_resized():
    with torch.no_grad(), fused("cpu"):
        y = anyorder.nn.LSTM(8, 64)(torch.randn(128, 64, 8))[0]
    assert y.untyped_storage().resize_(0).nbytes() == 0


def test_an_unbatched_final_carry_can_be_detached_in_place():
    with fused():
        final, _ = scan(lambda h, x: (h * x, None), randn(4), randn(5, 4), batched=False)
    assert not final.detach_().requires_grad


def without_gradients(function):
    def step(h, x):
        with torch.no_grad():
            made = function(x)
        return (h * made).tanh(), None

    return step


@pytest.mark.parametrize(
    "function",
    [
        torch.Tensor.double,
        lambda x: F.dropout(x, training=False),
        lambda x: torch.atleast_2d(x, x)[1],
        lambda x: x[:],
        lambda x: (x * 2).contiguous(),
    ],
    ids=["a cast", "dropout", "in a tuple", "a view", "already cut"],
)
def test_a_call_that_hands_back_its_argument_keeps_its_history_under_no_grad(function):
    assert_matches_loop(without_gradients(function), randn(2, 3), randn(3, 2, 3), backend="eager")


def written_through_a_tensor_index(h, x):
    h = h + x
    h[:, torch.tensor(0)].mul_(2)
    return h, None


def read_through_an_array(h, x):
    made = torch.zeros(2, 3, dtype=h.dtype)
    array = made.numpy()
    made += x.detach()
    return h * array[0, 0], None


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (without_gradients(torch.Tensor.contiguous), "contiguous with gradients off"),
        (written_through_a_tensor_index, "may be a view"),
        (read_through_an_array, "in place"),
        (lambda h, x: (h + x if h.grad_fn is None else h - x, None), "grad_fn"),
        (lambda h, x: (h + x if h.contiguous() is h else h - x, None), "`is` another"),
    ],
)
def test_what_stand_ins_cannot_tell_is_left_to_the_plain_loop(step, cause):
    with falling_back(cause):
        assert_matches_loop(step, randn(2, 3), randn(3, 2, 3), backend=None)


def test_two_carries_that_are_one_tensor_at_the_first_step():
    def step(carry, x):
        h, c = carry
        return (h + x if h is c else h * x, c), None

    start, xs = randn(2, 3), randn(3, 2, 3)
    with falling_back("`is` another"):
        actual = scan(step, (start, start), xs)
    assert_same_derivatives(actual, loop(step, (start, start), xs), [start, xs])


def test_a_tensor_that_is_kept_in_an_attribute_and_then_changed():
    owner, xs = types.SimpleNamespace(), torch.randn(3, 2)

    def step(h, x):
        owner.last = torch.zeros(2)
        return h + owner.last.add_(x), None

    with falling_back("keeps in an attribute"):
        scan(step, torch.zeros(2), xs)
    torch.testing.assert_close(owner.last, xs[-1])


@pytest.mark.parametrize("view", [lambda x: x.unsafe_chunk(1)[0], lambda x: torch.einsum("i->i", x)])
def test_a_write_through_a_view_that_its_op_does_not_declare(view):
    count = torch.zeros(2)

    def step(h, _):
        view(count).add_(1)
        return h + count, None

    with torch.inference_mode(), falling_back("in place"):
        assert scan(step, torch.zeros(2), steps=3)[0].tolist() == [6, 6]


# It must outlive the test. Once an operator is removed, torch 2.10 can no longer import its compiler.
LIBRARY = torch.library.Library("meaning", "FRAGMENT")
NUMBERS = itertools.count()


@pytest.mark.parametrize("lengths", [None, [3, 3]])
def test_an_operator_that_is_written_in_python_runs_once_a_step(lengths):
    calls, name = [], LIBRARY.define(f"counted_{next(NUMBERS)}(Tensor x) -> Tensor")
    LIBRARY.impl(name, lambda x: calls.append(0) or x * len(calls), "CompositeImplicitAutograd")
    operator = getattr(torch.ops.meaning, name)
    with falling_back("the operator meaning"):
        h, _ = scan(lambda h, _: (operator(h), None), torch.ones(2), steps=3, lengths=lengths)
    assert h.tolist() == [6, 6]


def test_a_subclass_whose_method_reaches_the_carry_from_a_weight():
    class Doubling(torch.Tensor):
        def tanh(self):
            return self * 2

    w = torch.ones(2).as_subclass(Doubling)
    with falling_back("overrides tanh"):
        assert scan(lambda h, _: ((h * w).tanh(), None), torch.ones(2), steps=3)[0].tolist() == [8, 8]


def test_a_mode_that_changes_an_op():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0] * 2 if function is torch.tanh else function(*args, **kwargs or {})

    with Doubling(), falling_back("under Doubling"):
        assert scan(lambda h, _: (torch.tanh(h), None), torch.ones(2), steps=3)[0].tolist() == [8, 8]


@pytest.mark.parametrize("is_start", [lambda h: isinstance(h, nn.Parameter), lambda h: hasattr(h, "is_new")])
def test_what_only_the_start_is(is_start):
    start = nn.Parameter(torch.ones(2))
    start.is_new = True
    with fused():
        assert scan(lambda h, _: (h + 10 if is_start(h) else h * 2, None), start, steps=3)[0][0] == 44


def test_a_carry_as_a_key():
    start = torch.ones(2)
    rates = {start: 10}
    with falling_back("as a key"):
        assert scan(lambda h, _: (h * rates.get(h, 2), None), start, steps=3)[0][0] == 40


def test_a_number_that_overflows_raises_as_in_the_loop():
    with pytest.raises(OverflowError):
        scan(lambda h, _: (h * 2**70, None), torch.ones(2), steps=3)


def test_questions_about_type_and_device_are_fused():
    def step(h, x):
        assert not h.is_meta and h.get_device() == -1
        return h * torch.ones(3).type(h.type()) + x * h.itemsize, None

    assert_matches_loop(step, randn(2, 3), randn(3, 2, 3), backend="eager")


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h + torch.DoubleTensor(2, 3).fill_(2) + torch.Tensor(h.size()).zero_(),
        lambda h: h * torch.autograd.Variable(h),
        lambda h: h * isinstance(h, torch.DoubleTensor) + isinstance(h, torch.FloatTensor),
        lambda h: h * h[:, torch.tensor(1) : torch.tensor(2)],
        lambda h: h * (torch.__version__ >= "2.0") * bisect.bisect([1, 2], 3),
        lambda h: h * torch.from_numpy(np.fft.fft(np.pad([2.0], 1)).real),
    ],
    ids=["a legacy constructor", "Variable", "a legacy type", "a slice", "a version", "numpy"],
)
def test_older_spellings_and_work_on_constants_are_fused(function):
    assert_matches_loop(lambda h, x: (function(h + x), None), randn(2, 3), randn(3, 2, 3), backend="eager")


def test_functional_call_on_weights_in_the_carry():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).double().eval()
    model[2].weight = model[0].weight

    def step(weights, x):
        y = torch.func.functional_call(model, weights | {"1.running_mean": x[0].detach()}, x)
        return {"0.weight": weights["0.weight"] - 0.1 * y.T @ x}, y

    init, weights = {"0.weight": randn(3, 3)}, list(model.parameters())
    assert_matches_loop(step, init, randn(3, 2, 3), weights, backend="eager", batched=False, order=1)


def test_a_refusal_within_functional_call_leaves_the_module_its_weights():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, _, y: y * y.sum().item())
    bias = layer.bias

    def step(h, x):
        return torch.func.functional_call(layer, {"bias": h}, x), None

    with falling_back("reads them into Python"):
        scan(step, torch.ones(2), torch.ones(2, 2), batched=False)
    assert layer.bias is bias
