"""Runs `on_mock` in a process for each kind of device."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux's C++ compiler")
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_on_a_mock_device(kind):
    command = [sys.executable, "-m", "support.mock_device", kind, "-q", HERE / "on_mock"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
