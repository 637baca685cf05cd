"""A seeded slice of `make fuzz-loops`."""

from collections import Counter

import pytest
import torch
from support.programs.loops.comparison import check

import anyorder


def test_random_loops_agree():
    verdicts = Counter(check(seed, is_simple=True) for seed in range(100))
    assert verdicts["fused"] > 30
    assert verdicts["as written"] > 5


def test_random_programs_agree():
    verdicts = Counter(check(seed) for seed in range(100, 350))
    assert verdicts["fused"] > 60
    assert verdicts["as written"] > 10


def test_a_random_program_agrees_when_compiled():
    assert "fused" in [check(seed, "cpu") for seed in range(350, 356)]


def copied(x):
    return x.clone()


def with_a_steeper_gradient(x):
    return x + 0.001 * (x - x.detach())


@pytest.mark.parametrize("fault", [copied, with_a_steeper_gradient])
def test_a_planted_fault_is_found(fault, monkeypatch):
    def faulty_fuse(target):
        def spoilt(result):
            return [fault(x) if isinstance(x, torch.Tensor) else x for x in result]

        if isinstance(target, torch.nn.Module):
            return target
        return lambda *args: spoilt(target(*args))

    monkeypatch.setattr(anyorder, "fuse", faulty_fuse)
    with pytest.raises(AssertionError, match="Seed"):
        list(map(check, range(100)))
