"""The JAX scans that the examples are timed against compute what the examples' plain loops do."""

from contextlib import closing
from functools import partial

import pytest
from support.small_examples import small

from anyorder.bench._examples import EXAMPLES
from anyorder.bench._processes import forget_steps, prepare
from anyorder.bench._recurrences import OVER_COMPILE, _jax_step, _loop_step, recurrences
from anyorder.bench._session import Session, disagreements


@pytest.mark.parametrize("job", ["infer", pytest.param("hvp", marks=pytest.mark.full_length)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_jax_computes_the_same_thing(name, job):
    pytest.importorskip("jax")
    builders = {"loop": _loop_step, "jax": _jax_step}
    results = {
        label: prepare(label, partial(build, small(name), job))[1] for label, build in builders.items()
    }
    forget_steps()
    assert list(disagreements(results)) == []


@pytest.mark.full_length
def test_torch_compile_is_a_peer_with_its_compile_time(monkeypatch):
    monkeypatch.setitem(EXAMPLES, "biquad", small("biquad"))
    with closing(
        Session(["biquad"], None, ["infer"], ["torch.compile"], 1, 0, compile_seconds=600)
    ) as session:
        table, _ = recurrences(session)
    assert session.skipped == session.faults == []
    assert table.rows[0][OVER_COMPILE] > 0 and table.rows[0]["first call of torch.compile, s"] > 0
