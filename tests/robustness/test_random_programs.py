"""Random Python programs against the plain loop. `make fuzz-programs` runs thousands more."""

from collections import Counter

import pytest
from support.programs.comparison import FELL_BACK, FUSED, RAISED, Disagreement, compare
from support.programs.writing import write

from anyorder._loops import running
from anyorder._loops.loop import directly
from anyorder._lowering import program
from anyorder._lowering.terms import Terms
from anyorder._tracing.host import Host


def verdicts(seeds, backend="eager"):
    """A disagreement raises."""
    return Counter(compare(write(seed), backend) for seed in seeds)


def test_programs_match_the_loop():
    found = verdicts(range(250))
    assert found[FUSED] > 125 and found[FELL_BACK] > 50 and found[RAISED] > 3


@pytest.mark.cpu_only
def test_programs_match_the_loop_on_cpu_kernels():
    assert verdicts(range(300, 308), "cpu")[FUSED] >= 4


@pytest.mark.parametrize(
    ("owner", "name", "fault", "symptom"),
    [
        (Host, "invoke", staticmethod(directly), "^(results|state|error)"),
        (Terms, "_detached", lambda self, term: term, "^(order|tangents|unreached|without a graph)"),
        (running, "joined", lambda first, rest, reverse: rest, "^results"),
    ],
    ids=["nothing watches the step", "no_grad is ignored", "a first step is lost"],
)
def test_a_planted_fault_is_noticed(owner, name, fault, symptom, monkeypatch, request):
    program._assemble.cache_clear()
    request.addfinalizer(program._assemble.cache_clear)
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(Disagreement, match=symptom):
        verdicts(range(300))
