"""Every section runs on a tiny problem. Its contenders share this process, so each kernel compiles once."""

import json
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from anyorder.bench import _costs, _session
from anyorder.bench._chart import draw_charts
from anyorder.bench._command import main
from anyorder.bench._layers import OVER_FASTEST, OVER_STOCK, layers
from anyorder.bench._memory import peak_megabytes
from anyorder.bench._problems import Problem, Shape
from anyorder.bench._recurrences import OVER_JAX, OVER_LOOP
from anyorder.bench._sections import DEFAULT_SECTIONS
from anyorder.bench._session import OURS, Session
from anyorder.bench._share import percent_in_generated_code
from anyorder.bench._tables import Table, column
from anyorder.bench._torch_jobs import loss_step

TINY = ["--shapes", "4,3,5", "--rounds", "1", "--turn", "0"]


class InlineWorker:
    def __init__(self, host):
        pass

    def call(self, function, *args):
        return function(*args)

    def close(self):
        pass


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(_session, "Worker", InlineWorker)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)

    def run(*arguments):
        status = main([*TINY, "--output", str(tmp_path), *arguments])
        results = json.loads((tmp_path / "results.json").read_text())
        assert (status, results["faults"]) == (0, [])
        return results

    return run


# The quickest selection that fills each section's table, where a training step of the LSTM does not.
SELECTIONS = {
    "higher": ["--cells", "RNN"],
    "first-call": ["--cells", "RNN"],
    "memory": ["--cells", "RNN"],
    "growth": ["--cells", "RNN"],
    "scan-cost": [],
    "orders": ["--jobs", "order 1"],
    "cumprod": ["--jobs", "order 1"],
    "models": ["--cells", "CfC", "--jobs", "infer"],
    "fuse-cost": ["--cells", "RNN", "--jobs", "infer"],
    "costs": ["--cells", "three steps"],
    "changing-sizes": ["--cells", "running loss"],
    "dnc": [],
    "recurrences": ["--cells", "crf", "--jobs", "infer"],
    "matrix-states": ["--jobs", "infer"],
    "losses": ["--jobs", "infer"],
}


@pytest.mark.parametrize("section", DEFAULT_SECTIONS)
def test_every_section_measures_or_says_why_not(run, section):
    selection = SELECTIONS.get(section, ["--cells", "LSTM", "--jobs", "train"])
    results = run("--sections", section, "--peers", "torch", "torch-no-onednn", *selection)
    measured = [
        x for table in results["tables"] for row in table["rows"] for x in row.values() if type(x) is float
    ]
    assert measured or results["skipped"]


@pytest.mark.parametrize(
    ("peer", "cells", "job"),
    [
        ("sru", ["SRU"], "train"),
        ("jax", ["SRU", "RNN", "GRU", "LSTM"], "infer"),
        ("jax", ["RNN"], "penalty"),
        ("onnxruntime", ["RNN", "GRU", "LSTM"], "infer"),
    ],
)
def test_peers_compute_the_same_thing(run, peer, cells, job):
    if find_spec(peer) is None:
        pytest.skip(f"{peer} is not installed")
    results = run("--sections", "layers", "--peers", peer, "--cells", *cells, "--jobs", job)
    assert len(column(results["tables"][0]["rows"], peer)) == len(cells)


def test_the_command_prints_and_saves_its_tables_and_draws_the_chart(run, tmp_path, capsys):
    run("--sections", "layers", "--peers", "torch", "--cells", "RNN")
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed
    assert (
        printed.count(
            "| Cell | T, B, H | anyorder | torch | % in generated code | × fastest peer | × stock |"
        )
        == 3
    )
    assert (tmp_path / "results.md").read_text(encoding="utf-8").strip() == printed.strip()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_each_row_of_costs_agrees_and_runs_in_the_way_that_it_is_named(run, monkeypatch):
    monkeypatch.setattr(_costs, "_CALLS", 2)
    results = run("--sections", "costs")
    rows = results["tables"][0]["rows"]
    assert len(column(rows, "× faster")) + len(results["skipped"]) == len(_costs.COSTS)
    assert all(row["added"] == pytest.approx(row["anyorder"] - row["unfused"]) for row in rows)


def test_the_share_of_generated_code():
    layer, x = Problem("RNN", Shape(4, 3, 5, 5), "infer").layer(), torch.zeros(4, 3, 5)
    assert percent_in_generated_code(lambda: x.tanh(), 0) == 0
    layer(x)
    assert 0 < percent_in_generated_code(lambda: layer(x), 0) < 100


def test_the_chart_of_recurrences_needs_both_peers(tmp_path):
    alone = {"Model": "crf", OVER_LOOP: 9.0}
    assert not list(draw_charts([Table("Recurrences: train", "", [alone])], "", tmp_path))
    (path,) = draw_charts([Table("Recurrences: train", "", [{**alone, OVER_JAX: 20.0}])], "", tmp_path)
    assert path.name == "recurrences.png" and path.read_bytes().startswith(b"\x89PNG")


def test_ratios_and_their_geometric_means(monkeypatch):
    session = Session(cells=["GRU", "LSTM"], shapes=[Shape(4, 3, 5, 5)], jobs=["train"])
    times = iter([{"anyorder": 2.0, "torch": 6.0, "jax": 1.0}, {"anyorder": 1.0, "torch": 12.0, "jax": 8.0}])
    monkeypatch.setattr(session, "race", lambda *_, **__: next(times))
    table, summary = layers(session)
    assert column(table.rows, OVER_FASTEST) == [0.5, 8]
    (means,) = summary.rows
    assert (means[OVER_FASTEST], means[OVER_STOCK]) == pytest.approx((2, 6))
    assert means["× fastest peer, worst case"] == 0.5


def test_markdown():
    rows = [{"Cell": "a", "× ratio": 0.012345, "unused": None}, {"Cell": "b", "ms": 12345.6}]
    assert Table("Title", "Caption.", rows).markdown().splitlines()[4:] == [
        "| Cell | ms | × ratio |",
        "| --- | --: | --: |",
        "| a | – | 0.0123 |",
        "| b | 12,346 | – |",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_peak_memory_sees_a_tensor_that_is_already_freed():
    problem = Problem("RNN", Shape(1000, 100, 100, 100), "infer")
    build = partial(loss_step, forward=torch.neg)
    assert Session().in_new_process(problem, OURS, peak_megabytes, build, problem) == pytest.approx(40, abs=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "4,3"], "three or four positive sizes"),
        (["--compile-limit", "-1"], "--compile-limit must be"),
        (["--rounds", "0"], "--rounds must be at least 1"),
    ],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
