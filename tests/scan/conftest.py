import warnings

import pytest

import anyorder
from anyorder._bridge.choice import warn_once


@pytest.fixture(autouse=True)
def strict():
    """A fallback that a test does not ask for fails it."""
    warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", anyorder.FallbackWarning)
        yield
