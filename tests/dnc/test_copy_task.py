"""A short run of the example, which raises unless under 1% of bits are wrong."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "copy_task.py"


@pytest.mark.cpu_only
def test_a_feed_forward_controller_learns_to_copy_through_the_memory(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "weightings.png"
    runpy.run_path(str(EXAMPLE))["main"](["--steps", "600", "--picture", str(picture)])
    line = re.search(r"Length 40: ([\d.]+)% wrong with 64 slots, and ([\d.]+)%", capsys.readouterr().out)
    assert float(line[1]) < float(line[2]) / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
