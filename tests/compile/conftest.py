import warnings

import pytest
import torch

from anyorder import FallbackWarning
from anyorder._bridge.choice import warn_once


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "compile":
            item.add_marker(pytest.mark.cpu_only)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    warn_once.cache_clear()
    with warnings.catch_warnings(), torch._dynamo.config.patch(allow_rnn=True):
        warnings.simplefilter("error", FallbackWarning)
        yield
