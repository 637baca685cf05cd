"""The twelve example recurrences as kernels, against their plain loops in float64."""

import copy
from pathlib import Path

import pytest
import torch
from support.nesting import assert_same_derivatives
from support.per_row import rows_kept_apart
from support.small_examples import small

from anyorder.bench._examples import EXAMPLES, as_plain_loop


def check(name, case, dtype, order):
    model, x = small(name, case).build()
    model, x = model.to(dtype), x.to(dtype).requires_grad_()
    oracle, wide = copy.deepcopy(model).double(), x.detach().double().requires_grad_()
    assert as_plain_loop(oracle, wide).any()
    with rows_kept_apart():
        assert_same_derivatives(
            lambda: model(x),
            [x, *model.parameters()],
            lambda: as_plain_loop(oracle, wide),
            [wide, *oracle.parameters()],
            order,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_matches_its_loop_to_second_order(name, dtype):
    check(name, 0, dtype, 2)


@pytest.mark.full_length
@pytest.mark.parametrize(
    ("case", "dtype", "order"),
    [(0, torch.float64, 3), (1, torch.float32, 2), (2, torch.float64, 2)],
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_at_other_sizes_and_orders(name, case, dtype, order):
    check(name, case, dtype, order)


def test_the_manual_links_every_example():
    page = (Path(__file__).parents[2] / "docs" / "recurrences.md").read_text()
    files = [example.model.__module__.replace(".", "/") for example in EXAMPLES.values()]
    assert [file for file in files if f"(../src/{file}.py)" not in page] == []
