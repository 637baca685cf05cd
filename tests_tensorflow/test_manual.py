import re
import runpy
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parent.parent / "docs" / "integrations.md"


def test_the_manual_s_example_runs(tmp_path):
    (block,) = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    (tmp_path / "example.py").write_text(block)  # AutoGraph reads source from files.
    gradients = runpy.run_path(str(tmp_path / "example.py"))["gradients"]
    assert [0 < np.abs(gradient).max() < np.inf for gradient in gradients] == [True] * 3
