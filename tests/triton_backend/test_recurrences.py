"""The twelve example recurrences and the DNC, to second order, against their plain loops in float64."""

import copy

import pytest
import torch
from support import dnc_loop
from support.machine import only_in_full
from support.nesting import assert_close, derivatives, leaves, randn
from support.small_examples import small

import anyorder
from anyorder.bench._examples import EXAMPLES, as_plain_loop

QUICK = ["kalman", "lru", "spiking"]
# At the last of their small sizes, these run in another way: in parts, or a step at a time.
WIDE = ["mamba", "delta-rule", "decoder", "crf"]


def assert_two_orders_match(function, arguments, oracle, oracle_arguments):
    with anyorder.backend("triton"):
        report = anyorder.explain(lambda: derivatives(function(), arguments, 2))
    assert {launch.backend for launch in report.launches} == {"triton"}
    assert max(launch.order for launch in report.launches) == 2
    assert_close([x.cpu() for x in leaves(report.result)], derivatives(oracle(), oracle_arguments, 2))


def check(example, dtype, device):
    oracle, wide = example.build()
    model, x = copy.deepcopy(oracle).to(device, dtype), wide.to(device, dtype, copy=True).requires_grad_()
    oracle, wide = oracle.double(), wide.double().requires_grad_()
    assert as_plain_loop(oracle, wide).any()
    assert_two_orders_match(
        lambda: model(x),
        [x, *model.parameters()],
        lambda: as_plain_loop(oracle, wide),
        [wide, *oracle.parameters()],
    )


@pytest.mark.parametrize("name", [*QUICK, *only_in_full(*[name for name in EXAMPLES if name not in QUICK])])
def test_example_in_float32(name, device):
    check(small(name), torch.float32, device)


@pytest.mark.full_length
@pytest.mark.parametrize("name", WIDE)
def test_wider_example_in_float64(name, device):
    check(small(name, 2), torch.float64, device)


@pytest.mark.full_length
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, {}), (torch.float64, {"memory_slots": 33, "slot_size": 9})],
    ids=["sorted on chip", "sorted by PyTorch"],
)
def test_the_dnc(dtype, sizes, device):
    oracle, wide = dnc_loop.make(**sizes), randn(3, 2, dnc_loop.INPUTS)
    start = dnc_loop.random_state(oracle, batch=2)

    def moved(tensor):
        return tensor.detach().to(device, dtype, copy=True).requires_grad_()

    model, x, state = copy.deepcopy(oracle).to(device, dtype), moved(wide), dnc_loop.map_state(moved, start)
    assert_two_orders_match(
        lambda: model(x, state, return_weightings=True),
        [x, state, list(model.parameters())],
        lambda: dnc_loop.loop(oracle, wide, start),
        [wide, start, list(oracle.parameters())],
    )
