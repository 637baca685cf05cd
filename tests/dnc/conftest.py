import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sru():
    """The package that SRU replaces. Its first import compiles C++."""
    return pytest.importorskip("sru")
