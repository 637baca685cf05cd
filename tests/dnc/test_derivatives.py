"""The DNC against an independent loop and finite differences. `fused` fails unless only kernels ran."""

import pytest
import torch
from support.dnc_loop import (
    BATCH,
    CONTROLLERS,
    INPUTS,
    SLOTS,
    STEPS,
    loop,
    make,
    map_state,
    piece_of_interface,
    random_state,
)
from support.nesting import assert_close, assert_same_derivatives, derivatives, fused, leaves, randn, score
from torch.func import functional_call, grad, jvp, vmap

import anyorder

DTYPES = (torch.float32, torch.float64)


def run(model, x, state=None, **options):
    return model(x, state, return_weightings=True, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("controller", CONTROLLERS)
def test_two_orders_equal_the_loop(controller, dtype):
    model = make(controller, dtype)
    x, state = randn(STEPS, BATCH, INPUTS, dtype=dtype), random_state(model)
    arguments = [x, state, list(model.parameters())]
    report = anyorder.explain(lambda: derivatives(run(model, x, state), arguments, 2))
    # The second backward passes through the first, and then through the forward again.
    launches = [(launch.backend, launch.order) for launch in report.launches]
    assert launches == [("cpu", 0), ("cpu", 1), ("cpu", 2), ("cpu", 1)]
    assert_close(report.result, derivatives(loop(model, x, state), arguments, 2))


def test_two_orders_from_an_empty_memory_equal_the_loop():
    model, x = make(), randn(STEPS, BATCH, INPUTS)
    state = map_state(torch.Tensor.requires_grad_, model.initial_state(BATCH))
    arguments = [x, state, list(model.parameters())]
    assert_same_derivatives(lambda: run(model, x, state), arguments, lambda: loop(model, x, state))
    assert_close(run(model, x), loop(model, x))


@pytest.mark.parametrize(
    "sizes",
    [
        {"memory_slots": 1, "slot_size": 1, "read_heads": 1},
        {"memory_slots": BATCH, "slot_size": BATCH, "read_heads": BATCH},
        {"memory_slots": 19, "slot_size": 17, "read_heads": 9},
    ],
    ids=["ones", "all equal to the batch", "wider than a vector"],
)
def test_other_sizes_equal_the_loop(sizes):
    model = make("feedforward", **sizes)
    x, state = randn(3, BATCH, INPUTS), random_state(model)
    arguments = [x, state, list(model.parameters())]
    assert_same_derivatives(lambda: run(model, x, state), arguments, lambda: loop(model, x, state), order=1)


def test_padding_is_never_read():
    model, lengths = make("feedforward"), [2, STEPS, 0]
    x, state = randn(STEPS, BATCH, INPUTS), random_state(model)
    padding = torch.arange(STEPS)[:, None] >= torch.tensor(lengths)
    x.detach()[padding] = torch.nan
    arguments = [x, state, list(model.parameters())]
    levels = fused(lambda: derivatives(run(model, x, state, lengths=lengths), arguments, 2))
    assert_close(levels, derivatives(loop(model, x, state, lengths), arguments, 2))
    for level in levels:  # The output, and then two orders of the input's gradient.
        assert not level[0][padding].any()


def test_gradients_pass_through_the_allocation_to_earlier_usages_and_free_gates():
    """Usages and free gates act on nothing but the allocation. Only the last step's write is scored."""
    model = make("feedforward")
    x, state = randn(STEPS, BATCH, INPUTS), random_state(model)
    gates, bias = piece_of_interface(model, "free gates"), model.interface.bias.detach()

    def last_write(usage, gate_bias):
        whole = bias.slice_scatter(gate_bias, 0, gates.start, gates.stop).requires_grad_()
        arguments = (x, state._replace(usage=usage.requires_grad_()))
        results = functional_call(model, {"interface.bias": whole}, arguments, {"return_weightings": True})
        return score(results[2].write[-1])

    inputs = (state.usage, bias[gates].clone().requires_grad_())
    slopes = fused(lambda: torch.autograd.grad(last_write(*inputs), inputs))
    assert all(slope.abs().min() > 1e-7 for slope in slopes)
    with anyorder.backend("cpu"):
        assert torch.autograd.gradcheck(last_write, inputs, atol=1e-8, rtol=1e-6)
        assert torch.autograd.gradgradcheck(last_write, inputs, atol=1e-8, rtol=1e-6)


def test_the_controller_sees_its_last_reads():
    model, x = make("feedforward"), randn(STEPS, BATCH, INPUTS)
    state = random_state(model)
    _, _, weightings = run(model, x, state)
    (slope,) = torch.autograd.grad(score(weightings.write[0]), state.read_vectors)
    assert slope.abs().min() > 0


SHARP = {"read strengths": 1e4, "write strength": 1e4}
ZERO_KEYS = {"read keys": 0, "write key": 0}
FIXED_PIECES = {
    "as initialised": {},
    "sharp": SHARP,
    "sharp zero keys": SHARP | ZERO_KEYS,
    "memory stays zero": SHARP | ZERO_KEYS | {"write vector": 0},
    "gates of exactly 1": SHARP | ZERO_KEYS | {"free gates": 99, "allocation gate": 99, "write gate": 99},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("usage", [[0] * SLOTS, [1] * SLOTS, [0.5] * SLOTS, [1, 0, 0.5, 0, 1]], ids=str)
@pytest.mark.parametrize("fixed", FIXED_PIECES)
def test_fifty_steps_from_an_empty_memory_stay_finite(fixed, usage, dtype):
    model, x = make("lstm", dtype), randn(50, BATCH, INPUTS, dtype=dtype)
    for name, value in FIXED_PIECES[fixed].items():
        model.interface.weight.detach()[piece_of_interface(model, name)] = 0
        model.interface.bias.detach()[piece_of_interface(model, name)] = value
    state = model.initial_state(BATCH)._replace(usage=torch.tensor([usage] * BATCH, dtype=dtype))
    arguments = [x, *leaves(map_state(torch.Tensor.requires_grad_, state)), *model.parameters()]

    def two_orders():
        results = run(model, x, state)
        first = torch.autograd.grad(score(results), arguments, create_graph=True)
        return (
            leaves(results),
            first,
            torch.autograd.grad(first, arguments, list(map(torch.randn_like, first))),
        )

    for order, level in enumerate(fused(two_orders)):
        assert all(tensor.isfinite().all() for tensor in level), f"order {order}"
        assert level[0].any()


def test_per_sample_gradients_are_one_launch_each_way():
    model, x = make("feedforward"), torch.randn(STEPS, BATCH, INPUTS, dtype=torch.float64)
    weights = dict(model.named_parameters())
    per_sample = vmap(grad(lambda w, row: score(functional_call(model, w, row)[0])), (None, 1))
    report = anyorder.explain(per_sample, weights, x)
    assert [launch.backend for launch in report.launches] == ["cpu", "cpu"]
    for row in range(BATCH):
        expected = torch.autograd.grad(score(loop(model, x[:, row, None])[0]), list(weights.values()))
        assert_close([slopes[row] for slopes in report.result.values()], expected)


def test_forward_over_reverse_equals_the_loop():
    model, x = make("feedforward"), randn(STEPS, BATCH, INPUTS)
    state, direction = random_state(model).detach(), torch.randn_like(x)
    model.requires_grad_(False)
    actual = fused(jvp, grad(lambda x: score(model(x, state)[0])), (x.detach(),), (direction,))
    (slope,) = torch.autograd.grad(score(loop(model, x, state)[0]), x, create_graph=True)
    assert_close(actual, [slope, *torch.autograd.grad(slope, x, direction)])
