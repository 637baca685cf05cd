import warnings

import pytest
import torch

import anyorder
from anyorder._bridge.choice import warn_once


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """A fallback that a test does not ask for fails it."""
    torch.manual_seed(0)
    warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", anyorder.FallbackWarning)
        yield
