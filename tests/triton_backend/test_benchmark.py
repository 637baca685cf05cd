import multiprocessing
from contextlib import closing

import pytest
import torch

from anyorder.bench._gpu import KERNELS, gpu, gpu_recurrences, layers_on, recurrences_on
from anyorder.bench._problems import Shape
from anyorder.bench._session import Session

pytestmark = pytest.mark.cpu_only


def test_the_contenders_agree_and_each_gets_its_ratio(monkeypatch):
    # A fork server that an earlier test started would not have this test's environment.
    monkeypatch.setattr(
        "multiprocessing.get_context", lambda _, get=multiprocessing.get_context: get("spawn")
    )
    session = Session(["GRU", "crf"], [Shape(2, 2, 3, 3)], ["train"], rounds=1, turn_seconds=0)
    with closing(session):
        (layers,), (recurrences,) = layers_on("cpu", session), recurrences_on("cpu", session)
    assert session.faults == session.skipped == []
    assert [row["Precision"] for row in layers.rows] == ["float32", "autocast"]
    for row in layers.rows:
        assert row["× cudnn"] * row["anyorder"] == pytest.approx(row["cudnn"]) and row[KERNELS] > 0
    (row,) = recurrences.rows
    assert row["× the loop"] * row["anyorder"] == pytest.approx(row["torch"])


@pytest.mark.parametrize("section", [gpu, gpu_recurrences])
def test_without_a_gpu_the_section_says_so(section, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    session = Session()
    assert not list(section(session))
    assert session.skipped == ["gpu: PyTorch finds no CUDA device"]
