"""The examples check their own results, and raise if one is wrong."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "result"),
    [("maml", "meta-gradient: "), ("hessian_eigenvalue", "Hessian: "), ("ode_hessian", "times faster")],
)
def test_example(name, result, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert result in capsys.readouterr().out
