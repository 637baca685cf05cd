"""Other people's loops, called unchanged."""

import pytest
import torch
from support.fusing import assert_fused

from anyorder.bench._models import MODELS, Sizes

SMALL = Sizes(batch=2, steps=7, width=16)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_fused_and_agrees_to_second_order(name):
    torch.manual_seed(0)
    model, x = MODELS[name](SMALL)
    # Most of them compute their loop in float32, whatever they are given.
    account = assert_fused(model, x.requires_grad_(), backend="cpu", tolerance=2e-4)
    assert {launch.order for launch in account.launches} == {0, 1, 2}
