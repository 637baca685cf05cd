import pytest

from anyorder._backends.cpu.variants import Variants


@pytest.fixture
def _chosen(monkeypatch, fresh_kernels):
    seen, cheapest = ([], []), Variants.cheapest

    def watched(*args):
        variant, split = cheapest(*args)
        seen[0].append(variant.program)
        seen[1].append(split)
        return variant, split

    monkeypatch.setattr(Variants, "cheapest", watched)
    return seen


@pytest.fixture
def programs(_chosen):
    """The program of each launch that is planned during the test."""
    return _chosen[0]


@pytest.fixture
def splits(_chosen):
    """The split of each launch that is planned during the test."""
    return _chosen[1]
