"""What a new user tries first runs on generated kernels."""

import re
import runpy
from pathlib import Path

import pytest

import anyorder

README = Path(__file__).parents[2] / "README.md"


@pytest.mark.cpu_only
def test_the_readmes_examples_run_on_generated_kernels(tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for number, block in enumerate(blocks):
        (source := tmp_path / f"example_{number}.py").write_text(block)
        account = anyorder.explain(runpy.run_path, str(source), names)
        assert {launch.backend for launch in account.launches} == {"cpu"}, account
        assert [loop for loop in account.loops if loop.reason is not None] == []
        names = account.result
