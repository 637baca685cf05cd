"""`FlopCounterMode` and `skip_init`."""

import pytest
import torch
from support.layer_kinds import KINDS, make, results, sequences
from support.steps import loop
from torch.utils.flop_counter import FlopCounterMode

import anyorder
from anyorder import nn


def flops(run):
    """Forward, then backward."""
    with anyorder.backend("eager"):
        with FlopCounterMode(display=False) as forward:
            total = run().square().sum()
        with FlopCounterMode(display=False) as backward:
            total.backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_a_layer_counts_as_the_stock_one_does():
    x, h = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 3, 7), (2, 3, 11)])
    ours, theirs = (home.GRU(7, 11, 2).double() for home in (nn, torch.nn))
    expected = flops(lambda: theirs(x, h)[0])
    assert flops(lambda: ours(x, h)[0]) == expected and min(expected) > 0


@pytest.mark.parametrize(("kind", "shape"), [("GRU", (5, 3, 7)), ("GRUCell", (15, 7))])
@torch.no_grad()
def test_a_kernel_that_has_run_before_is_still_counted(kind, shape):
    layer, x = getattr(nn, kind)(7, 11), torch.randn(shape)
    for _ in range(3):
        layer(x)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 15 * (7 + 11) * 3 * 11


def test_a_step_counts_as_its_loop_does():
    shapes = [(3, 4, 13), (6, 3, 13, 13), (13, 13)]  # A backward repeats products of fewer terms.
    init, xs, weight = (torch.randn(shape, requires_grad=True) for shape in shapes)

    def step(h, x):
        h = torch.tanh(h @ x) @ weight
        return h, h

    assert flops(lambda: anyorder.scan(step, init, xs)[1]) == flops(lambda: loop(step, init, xs)[1])


def test_a_cell_that_the_counter_has_hooks_on_counts_as_its_loop_does():
    layer, x = nn.Recurrent(torch.nn.GRUCell, 7, 11), torch.randn(5, 3, 7)
    with FlopCounterMode(display=False) as counter, pytest.warns(anyorder.FallbackWarning):
        layer(x)
    assert counter.get_total_flops() == 2 * 5 * 3 * (7 + 11) * 3 * 11


@pytest.mark.parametrize("kind", KINDS)
def test_skip_init_draws_nothing_and_takes_a_checkpoint(kind, monkeypatch):
    trained, cls = make(kind), getattr(nn, kind)
    monkeypatch.setattr(nn, kind, lambda *args, **options: torch.nn.utils.skip_init(cls, *args, **options))
    before = torch.get_rng_state()
    blank = KINDS[kind]()
    assert torch.equal(torch.get_rng_state(), before)
    blank.load_state_dict(trained.state_dict())
    with anyorder.backend("eager"):
        torch.testing.assert_close(results(blank, sequences()), results(trained, sequences()))
