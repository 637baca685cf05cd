"""Random Python programs against the plain loop. `make fuzz-programs` runs thousands more."""

from collections import Counter

import pytest
from support.programs.changes import CHANGING
from support.programs.comparison import FELL_BACK, FUSED, RAISED, Disagreement, compare
from support.programs.writing import write

from anyorder._loops import running
from anyorder._loops.loop import directly
from anyorder._lowering import program
from anyorder._lowering.terms import Terms
from anyorder._tracing.cache import Cache
from anyorder._tracing.host import Host
from anyorder._tracing.log import Log
from anyorder._tracing.replaying.registers import Registers


def verdicts(seeds, backend="eager"):
    """A disagreement raises."""
    return Counter(compare(write(seed), backend) for seed in seeds)


def test_programs_match_the_loop():
    found = verdicts(range(250))
    assert found[FUSED] > 125 and found[FELL_BACK] > 50 and found[RAISED] > 3


def test_a_warm_call_sees_each_kind_of_change(monkeypatch):
    """Each program calls the scan twice, makes its change, and calls it again."""
    hits, find = [], Cache.find
    monkeypatch.setattr(Cache, "find", lambda *args: hits.append(find(*args)) or hits[-1])
    for seed, piece in enumerate(CHANGING):
        hits.clear()
        compare(write(seed, piece))
        assert hits[0] is None and hits[1] is not None, piece


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Registers, "fix"), (Registers, "_check_bases"), (Log, "_check_array"), (Log, "_tests_of_all")],
)
def test_a_check_that_a_replay_lacks_is_noticed(owner, name, monkeypatch):
    word = {
        "fix": "math.exp",
        "_check_bases": "__bases__",
        "_check_array": "np.ones",
        "_tests_of_all": " is p",
    }
    monkeypatch.setattr(owner, name, lambda *args: [])
    with pytest.raises(Disagreement):
        for seed, piece in enumerate(CHANGING):
            if word[name] in "".join(piece[:2]) + piece.change:
                compare(write(seed, piece))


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
