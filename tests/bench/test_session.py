import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from anyorder.bench._processes import Host
from anyorder.bench._session import OURS, Contender, Session, disagreements

PEER = Host("peer")


def returning(host, *values):
    return Contender(host, partial(partial, dict, output=np.array(values)))


@pytest.fixture
def session():
    with closing(Session(rounds=2, turn_seconds=0)) as session:
        yield session


def test_contenders_that_agree_are_timed(session):
    times = session.race("case", {"ours": returning(OURS, 1.0), "theirs": returning(PEER, 1.00001)})
    assert list(times) == ["ours", "theirs"]
    assert session.faults == session.skipped == []


def test_contenders_that_disagree_are_not(session):
    assert session.race("case", {"ours": returning(OURS, 1.0), "theirs": returning(PEER, 1.01)}) == {}
    assert session.faults == ["case was not timed: theirs and ours differ in output by 0.01, at a scale of 1"]


@pytest.mark.parametrize(
    "wrong", [{"x": np.array([np.nan])}, {"x": np.array([np.inf])}, {"x": np.ones(2)}, {}]
)
def test_what_counts_as_disagreement(wrong):
    right = {"x": np.ones(1)}
    assert list(disagreements({"a": right, "b": wrong}))
    assert list(disagreements({"a": wrong, "b": right}))


def test_an_absent_peer_is_skipped_by_name_once(session):
    absent = Host("absent", requires=("not_installed",))
    for case in ("first", "second"):
        assert list(session.race(case, {"ours": returning(OURS, 1), "theirs": returning(absent, 1)})) == [
            "ours"
        ]
    (note,) = session.skipped
    assert note.startswith("absent: ImportError: cannot import not_installed")
    assert session.faults == []


def test_our_own_crash_is_a_fault_and_the_run_goes_on(session):
    assert session.race("case", {"ours": Contender(OURS, partial(os._exit, 1))}) == {}
    assert len(session.faults) == 1
    assert list(session.race("next", {"ours": returning(OURS, 1)})) == ["ours"]


def test_a_peer_that_runs_out_of_time_is_skipped_and_the_run_goes_on(session):
    slow = Contender(PEER, partial(time.sleep, 600), 0.1)
    assert list(session.race("case", {"ours": returning(OURS, 1), "theirs": slow})) == ["ours"]
    assert session.skipped == ["peer at case: TimeoutError: its first call took more than 0.1 s"]
    assert list(session.race("next", {"theirs": returning(PEER, 1)._replace(limit_seconds=600)})) == [
        "theirs"
    ]


def test_a_host_has_its_own_process_and_environment(session):
    host = PEER.with_environment(BENCH_SETTING="on")
    assert session.in_new_process("case", host, os.getenv, "BENCH_SETTING") == "on"
    assert "BENCH_SETTING" not in os.environ
