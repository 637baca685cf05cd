from contextlib import closing

import pytest
import torch

from anyorder.bench._gpu import gpu, rows_on
from anyorder.bench._problems import Shape
from anyorder.bench._session import Session


@pytest.mark.cpu_only
def test_the_contenders_agree_and_each_gets_its_ratio():
    session = Session(["LSTM"], [Shape(2, 2, 3, 3)], ["train"], rounds=1, turn_seconds=0)
    with closing(session):
        (row,) = rows_on("cpu", session)
    assert session.faults == session.skipped == []
    assert row["Aim"] == "1 × cudnn"
    assert [row[f"× {peer}"] * row["anyorder"] for peer in ("cudnn", "cudnn-off")] == pytest.approx(
        [row["cudnn"], row["cudnn-off"]]
    )


def test_without_a_gpu_the_section_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    session = Session()
    assert not list(gpu(session))
    assert session.skipped == ["gpu: PyTorch finds no CUDA device"]
