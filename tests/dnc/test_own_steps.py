"""What the DNC needs of the compiler serves steps that users write."""

import copy

import pytest
import torch
from support.dnc_loop import allocation
from support.nesting import as_double, assert_same_derivatives, randn
from support.steps import loop
from torch import nn

import anyorder

STEPS, BATCH, WIDTH = 4, 3, 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("positions", [5, BATCH])
def test_an_attention_decoder_over_closed_over_encodings(positions, dtype):
    """Additive attention with masked padding, and the last context fed back to the cell."""
    encoded, targets = randn(BATCH, positions, WIDTH, dtype=dtype), randn(STEPS, BATCH, WIDTH, dtype=dtype)
    padding = torch.arange(positions) >= torch.tensor([[positions], [2], [1]])
    parts = (
        nn.GRUCell(2 * WIDTH, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        # The softmax cancels this bias, so in float32 its derivatives are rounding noise about zero.
        nn.Linear(WIDTH, 1, bias=dtype is torch.float64),
    )
    modules = nn.ModuleList(parts).to(dtype)
    init = randn(BATCH, WIDTH, dtype=dtype), randn(BATCH, WIDTH, dtype=dtype)

    def decoded_by(scan, modules, encoded, targets, *init):
        cell, query, key, energy = modules

        def decode(carry, target):
            h = cell(torch.cat([target, carry[1]], 1), carry[0])
            scores = energy(torch.tanh(key(encoded) + query(h).unsqueeze(1))).squeeze(2)
            attention = scores.masked_fill(padding, -torch.inf).softmax(1)
            context = torch.bmm(attention.unsqueeze(1), encoded).squeeze(1)
            return (h, context), (context, attention)

        return scan(decode, init, targets)

    inputs = [encoded, targets, *init]
    exact_modules, exact_inputs = copy.deepcopy(modules).double(), as_double(inputs)
    assert_same_derivatives(
        lambda: decoded_by(anyorder.scan, modules, *inputs),
        [*inputs, *modules.parameters()],
        lambda: decoded_by(loop, exact_modules, *exact_inputs),
        [*exact_inputs, *exact_modules.parameters()],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_three_orders_through_allocation_from_zero_and_tiny_usages(dtype):
    rows = [[0, 0.5, 0, 0.7, 1], [1e-30, 1e-30, 0.5, 0.7, 0.2], [3e-6, 1e-6, 7e-6, 2e-6, 5e-6]]
    usage = torch.tensor(rows, dtype=dtype)
    usage, gates = usage.requires_grad_(), torch.rand(STEPS, BATCH, 2, dtype=dtype, requires_grad=True)

    def write_by(allocate):
        def write(usage, gate):
            weights = gate[:, :1] * allocate(usage)
            return (usage + (1 - usage) * weights) * (1 - gate[:, 1:]), weights

        return write

    def row_by_row(usage):
        return torch.stack([allocation(row) for row in usage])

    assert_same_derivatives(
        lambda: anyorder.scan(write_by(anyorder.allocation_weights), usage, gates),
        [usage, gates],
        lambda: loop(write_by(row_by_row), usage.double(), gates.double()),
        order=3,
    )
