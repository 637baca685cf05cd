import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "compile":
            item.add_marker(pytest.mark.cpu_only)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield
