"""A slice of the random cells. `make gpu-check` runs every seed, on the GPU."""

from collections import Counter

import pytest
from support.machine import only_in_full

hypothesis = pytest.importorskip("hypothesis")

from support.fuzzing.cases import cases  # noqa: E402
from support.fuzzing.comparison import AGREED, compare  # noqa: E402
from support.fuzzing.search import for_each  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")


@pytest.mark.parametrize("seed", only_in_full(*range(1, 9)))
def test_triton_kernels_match_the_loop(seed, device, monkeypatch):
    """A fault raises."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device.type == "cpu")))
    found = {}

    def visit(case):
        hypothesis.assume(case.cell not in found)
        found[case.cell] = compare(case, "triton")

    for_each(cases("triton"), visit, 5, seed)
    assert Counter(found.values())[AGREED] >= 3
