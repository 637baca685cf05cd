"""A damaged scan is refused. One that is still valid, under a repaired checksum, is safe to run."""

from collections import Counter

import pytest
from hypothesis import strategies as st
from support.fuzzing.damage import damaged_scans, parse_any_version, refuse_or_run
from support.fuzzing.search import for_each
from support.machine import FULL_LENGTH

from anyorder._ir.ops import MalformedScan
from anyorder._ir.text import with_checksum


def assert_refused(text):
    with pytest.raises(MalformedScan):
        parse_any_version(text)


@pytest.mark.parametrize(
    "texts",
    [damaged_scans(repair_checksum=False), st.text(), st.text().map(with_checksum)],
    ids=["damaged", "any text", "any text with a checksum"],
)
def test_is_refused(texts):
    for_each(texts, assert_refused, 3000 if FULL_LENGTH else 100, seed=0)


def test_whatever_is_accepted_runs_safely_and_agrees_with_the_eager_backend():
    verdicts, count = Counter(), 5000 if FULL_LENGTH else 200
    for_each(
        damaged_scans(repair_checksum=True), lambda text: verdicts.update([refuse_or_run(text)]), count, 0
    )
    print(verdicts)
    assert min(verdicts["refused"], verdicts["agreed"]) >= count // 10


def test_a_short_text_cannot_stand_for_endless_work():
    doublings = [f"%{i + 1} = add %{i} %{i} [2 2]" for i in range(1, 60)]
    lines = [
        "anyorder-scan 1",
        "%0 = sequence [2]",
        "%1 = outer %0 %0 0 [2 2]",
        *doublings,
        "return invariant %60",
    ]
    with pytest.raises(MalformedScan, match="too many outer products"):
        parse_any_version(with_checksum("\n".join(lines)))
