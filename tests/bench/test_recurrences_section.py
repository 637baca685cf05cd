"""The JAX scans that the examples are timed against compute what the examples' plain loops do."""

from functools import partial

import pytest
from support.small_examples import small

from anyorder.bench._examples import EXAMPLES
from anyorder.bench._processes import forget_steps, prepare
from anyorder.bench._recurrences import _jax_step, _loop_step
from anyorder.bench._session import disagreements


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
