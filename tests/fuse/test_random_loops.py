"""A seeded slice of `make fuzz-loops`."""

from collections import Counter

import pytest
from support.programs.loops import check

from anyorder._loops import state, trial


def test_random_loops_agree():
    verdicts = Counter(check(seed) for seed in range(150))
    assert verdicts["fused"] > 70
    assert verdicts["warned"] > 5


@pytest.mark.parametrize(
    ("owner", "name"), [(state.State, "_match_numbers"), (trial._Trial, "_extend")], ids=["counters", "lists"]
)
def test_a_planted_fault_is_found(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *args: None)
    with pytest.raises(AssertionError, match="Seed"):
        list(map(check, range(150)))
