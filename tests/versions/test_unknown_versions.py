"""A PyTorch that lacks a private name, or a Python with new bytecode, costs speed and one warning."""

import importlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import hiding

from anyorder import _torch

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")]

NEEDED = [path for path, is_needed in _torch.looked_up.items() if is_needed]
OPTIONAL = [path for path, is_needed in _torch.looked_up.items() if not is_needed]
FUSED = {name: ["cpu"] for name in ("layer", "cumprod", "scan", "fuse")}
AS_WRITTEN = {name: ["loop"] for name in FUSED}


def outcomes(cases):
    done = subprocess.run(
        [sys.executable, "-c", f"import runpy; runpy.run_path({hiding.__file__!r}, run_name='__main__')"],
        input=json.dumps(cases),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    found = list(map(json.loads, done.stdout.splitlines()))
    for case, (backends, said) in zip(cases, found, strict=True):
        assert backends is not None, f"{case}\n{said}"
    return found


@pytest.fixture(scope="module")
def together():
    return outcomes([NEEDED, OPTIONAL, "Python"])


def test_this_version_has_every_name():
    paths = NEEDED + OPTIONAL * (torch.__version__ >= "2.12")  # Some optional ones are that new.
    assert [path for path in paths if _torch.optional(path, ...) is ...] == []


def test_without_the_needed_names_all_runs_as_written(together):
    backends, (message,) = together[0]
    assert backends == AS_WRITTEN
    assert f"has no {NEEDED[0]}" in message


def test_without_the_optional_names_all_is_still_fused(together):
    assert together[1] == [FUSED, []]


def test_new_bytecode_leaves_only_our_own_cells_fused(together):
    backends, (message,) = together[2]
    assert backends == FUSED | {"scan": ["loop"], "fuse": ["loop"]}
    assert "Python 3.99" in message


def test_each_name_is_missed_by_itself():
    own = [name for name in sys.modules if name.startswith("anyorder._torch")]
    for path in NEEDED + OPTIONAL:
        with mock.patch.dict(sys.modules), mock.patch("anyorder._torch"), hiding.hidden([path]):
            for name in own:
                del sys.modules[name]
            missing = importlib.import_module("anyorder._torch").missing
        assert (path in missing) if path in NEEDED else not missing, path


@pytest.mark.full_length
def test_a_program_runs_without_each_name():
    paths = NEEDED + OPTIONAL
    for path, (backends, said) in zip(paths, outcomes([[path] for path in paths]), strict=True):
        assert (backends, len(said)) == ((AS_WRITTEN, 1) if path in NEEDED else (FUSED, 0)), path
