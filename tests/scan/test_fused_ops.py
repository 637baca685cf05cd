"""Every fused op against the plain loop, and row by row."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.fused_ops import GROUPS, RANDOM, READING_MEMORY, SAMPLING, SPECIAL, UNBATCHED, USES, closed_over
from support.lowered import giving_no_ops, programs_run, unreached
from support.steps import assert_matches_loop, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import anyorder


def check(uses, batch, *, backend="eager", dtype=torch.float64, parameters=False, **options):
    w = closed_over(batch[0] if batch else 1, dtype)
    if parameters:  # Python hands `parameter - h` to the parameter, but `tensor - h` to h.
        vars(w).update({name: torch.nn.Parameter(tensor) for name, tensor in vars(w).items()})

    def step(h, x):
        return 0.5 * h + x, [use(h, x, w) for use in uses]

    init, xs = randn(*batch, 6, dtype=dtype), randn(2, *batch, 6, dtype=dtype)
    weights = vars(w).values()
    # PyTorch's other attention kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), programs_run() as programs:
        assert_matches_loop(step, init, xs, weights, backend=backend, batched=bool(batch), **options)
    assert programs[0].is_one_row == (not batch)


@pytest.mark.parametrize("name", USES)
def test_op_matches_the_loop_to_second_order(name):
    check([USES[name]], (7,))


@pytest.mark.parametrize("batch", [1, 2, 3, 6])
@pytest.mark.parametrize("group", GROUPS)
def test_a_batch_of_one_or_as_large_as_a_width_is_not_confused_with_it(group, batch):
    check(GROUPS[group].values(), (batch,), order=1, parameters=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("group", GROUPS)
def test_group_of_ops_as_one_kernel(group, dtype):
    check(GROUPS[group].values(), (7,), backend="cpu", dtype=dtype, order=2 if dtype is torch.float32 else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_as_one_kernel(dtype):
    check(SPECIAL.values(), (7,), backend="cpu", dtype=dtype, order=0)


@pytest.mark.parametrize("name", UNBATCHED)
def test_op_on_one_row(name):
    check([UNBATCHED[name]], ())


@pytest.mark.parametrize("name", RANDOM)
def test_draws_are_fresh_for_each_step_row_and_call(name):
    draw, mean, deviation = RANDOM[name]

    def run():
        with anyorder.backend("cpu"):
            return anyorder.scan(lambda a, _: (a, draw(a)), torch.ones(20, 64), steps=30)[1]

    ys = run()
    assert ys.mean().item() == pytest.approx(mean, abs=0.03)
    assert ys.std().item() == pytest.approx(deviation, abs=0.03)
    assert len(ys.flatten(0, 1).unique(dim=0)) == 600
    assert not torch.equal(ys, run())
    torch.manual_seed(0)
    assert torch.equal(ys, run())


@pytest.mark.parametrize("need_weights", [True, False])
def test_multi_head_attention_over_an_outside_memory(need_weights):
    module = torch.nn.MultiheadAttention(6, 2, kdim=6 if need_weights else 4, batch_first=True).double()
    torch.nn.init.normal_(module.in_proj_bias)
    keys, values = randn(3, 5, module.kdim), randn(3, 5, 6)
    masks = {
        "key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2], [3]]),
        "attn_mask": torch.rand(6, 1, 5) * torch.arange(5) > 1.5,
    }

    def step(h, x):
        read, weights = module((h + x)[:, None], keys, values, need_weights=need_weights, **masks)
        return read[:, 0], weights

    tensors = [keys, values, *module.parameters()]
    assert_matches_loop(step, randn(3, 6), randn(2, 3, 6), tensors, backend="eager", order=1)


KINKS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": lambda x: F.elu(x, 0.5),
    "selu": F.selu,
    "hardtanh": F.hardtanh,
    "hardswish": F.hardswish,
    "softshrink": lambda x: F.softshrink(x, 1.0),
    "hardshrink": lambda x: F.hardshrink(x, 1.0),
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid,
    "mish": F.mish,
    "abs": torch.abs,
    "round": lambda x: (x / 2).round(),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp_min": lambda x: x.clamp(min=0),
    "clamp_max": lambda x: x.clamp_max(1.0),
    "clamp to tensors": lambda x: x.clamp(min=x.flip(1) - 2, max=x.roll(1, 1) + 1),
    "clamp_min to a tensor": lambda x: x.clamp_min(x.flip(1)),
    "maximum": lambda x: torch.maximum(x, x.abs()),
    "minimum": lambda x: torch.minimum(x, torch.zeros_like(x)),
    "amax": lambda x: x.abs().amax(1),
    "max": lambda x: x.abs().max(1),
    "min": lambda x: (-x.abs()).min(1),
    "sort": lambda x: x.abs().sort(stable=True),
    "sort descending": lambda x: x.abs().sort(stable=True, descending=True),
    "powers": lambda x: (x**2, x**3, x**5, x**0),
    "where": lambda x: torch.where(x > 0, x.sqrt(), x),
    "logaddexp": lambda x: torch.logaddexp(x, x.abs()),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)),
}


@pytest.mark.parametrize("name", KINKS)
def test_derivatives_at_kinks_and_far_out_follow_pytorch(name):
    points = [[-6.0, -3, -1, 0, 1, 3, 6], [-200.0, -30, -0.5, 0, 0.5, 30, 200]]
    xs = torch.tensor([points], dtype=torch.float64, requires_grad=True)
    assert_matches_loop(lambda _, x: (None, KINKS[name](x)), None, xs, backend="eager")


@pytest.mark.parametrize("name", KINKS)
def test_nan_and_infinity_give_pytorchs_values(name):
    xs = torch.tensor([[[math.nan, 1, -1, math.nan], [math.inf, -math.inf, 0, 2], [-math.inf] * 4]])
    assert_matches_loop(lambda _, x: (None, KINKS[name](x)), None, xs.double(), backend="eager", order=0)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.norm(dim=1), lambda x: x.std(1), F.normalize, lambda x: F.cosine_similarity(x, x + 1)],
)
def test_norms_of_zero_have_pytorchs_gradient(function):
    xs = torch.zeros(1, 2, 3, dtype=torch.float64, requires_grad=True)
    assert_matches_loop(lambda _, x: (None, function(x)), None, xs, backend="eager", order=1)


def test_the_uses_above_reach_every_rule_and_decomposition():
    draws = [lambda a, b, w, draw=draw: draw(a.sigmoid()) for draw, _, _ in RANDOM.values()]
    w = closed_over(7)
    with unreached() as (rules, decompositions), anyorder.backend("eager"):
        for uses, batch in (([*USES.values(), *draws, *SAMPLING], (7,)), (UNBATCHED.values(), ())):
            for use in uses:
                step = functools.partial(lambda use, h, x: (h, use(h, x, w)), use)
                anyorder.scan(step, randn(*batch, 6), randn(1, *batch, 6), batched=bool(batch))
        for use in READING_MEMORY.values():
            with pytest.raises(RuntimeError):
                anyorder.scan(lambda h, x, use=use: (h, use(x)), None, randn(1, 7, 6))
    assert not decompositions, " ".join(sorted(decompositions))
    # Only a branch that `fuse` merges gives `only_if`, and the tests of control flow reach that.
    assert rules == {"only_if", *giving_no_ops()}


@pytest.mark.parametrize("name", READING_MEMORY)
def test_an_op_that_reads_memory_unseen_is_not_given_a_stand_in(name):
    xs, use = randn(2, 7, 6), READING_MEMORY[name]
    with pytest.warns(anyorder.FallbackWarning, match="reads them into Python"):
        _, ys = anyorder.scan(lambda _, x: (None, use(x)), None, xs)
    torch.testing.assert_close(ys, torch.stack([use(x) for x in xs]))


def test_another_librarys_op_is_not_taken_for_pytorchs_of_that_name():
    @torch.library.custom_op("another::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    xs = torch.randn(2, 3, 4)
    with pytest.warns(anyorder.FallbackWarning, match="relu"):
        _, ys = anyorder.scan(lambda _, x: (None, torch.ops.another.relu(x)), None, xs)
    torch.testing.assert_close(ys, xs + 1)
