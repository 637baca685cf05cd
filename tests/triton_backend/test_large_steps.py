"""A value that is too much for one kernel is made by several, and by PyTorch where one op is too much."""

import pytest
import torch
import torch.nn.functional as F
from support.bodies import derivatives
from support.machine import only_in_full

import anyorder
from anyorder._backends.triton import lanes, tiles
from anyorder._backends.triton.plan import Plan

USES = {
    "many pieces": lambda h: torch.stack([h[:, i] * (i + 1) / 9 for i in range(12)][::-1], 1),
    "irregular order": lambda h: h.view(-1, 3, 4).mT.flatten(1),
    "many ops": lambda h: sum((h * k / 3).sin() for k in range(1, 12)).roll(1, 1) / 9,
    "cummax": lambda h: h.cummax(1).values,
    "logcumsumexp": lambda h: h.logcumsumexp(1),
    "windows": lambda h: F.pad(h, (5, 0)).unfold(1, 6, 1).square().sum(2),
}


@pytest.fixture
def small_kernels(monkeypatch, fresh_kernels):
    """Lowers the limits, and lists each value that then has to be cut."""
    monkeypatch.setattr(lanes, "_MAX_SEGMENTS", 3)
    monkeypatch.setattr(lanes, "_MAX_INDEX_TERMS", 1)
    monkeypatch.setattr(tiles, "_MAX_TILES", 40)
    cut, add = [], Plan._add_in_halves
    monkeypatch.setattr(Plan, "_add_in_halves", lambda *args: cut.append(args[2]) or add(*args))
    return cut


@pytest.mark.parametrize("name", [*list(USES)[:3], *only_in_full(*list(USES)[3:])])
def test_it_matches_the_loop(name, device, small_kernels):
    def step(h, x):
        h = torch.tanh(USES[name](h) + x)
        return h, USES[name](h * x)

    def loop(operands):
        (h, xs), ys = operands, []
        for x in xs:
            h, y = step(h, x)
            ys.append(y)
        return h, torch.stack(ys)

    operands = [torch.randn(shape, dtype=torch.float64) for shape in [(2, 12), (2, 2, 12)]]
    with anyorder.backend("triton"):
        found = derivatives(lambda xs: anyorder.scan(step, *xs), [x.to(device) for x in operands], 1)
    torch.testing.assert_close(found, derivatives(loop, operands, 1), check_device=False)
    assert small_kernels
