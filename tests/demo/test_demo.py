import os
import re
import socket
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import anyorder
from anyorder.demo import _command, _gan
from anyorder.demo._command import main
from anyorder.demo._data import independent_gaussians, italy_power_demand, sliced_wasserstein, split
from anyorder.demo._gan import Gan


@pytest.fixture(scope="module")
def days():
    return split(italy_power_demand())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_data_and_its_known_distances(days):
    training, held_out = days
    assert (training.shape, held_out.shape) == ((800, 24, 1), (296, 24, 1))
    assert sliced_wasserstein(training, held_out) == pytest.approx(0.03, abs=0.01)
    assert sliced_wasserstein(independent_gaussians(training, 2000), held_out) == pytest.approx(
        0.16, abs=0.01
    )


def test_in_one_dimension_the_distance_is_the_shift():
    values = torch.randn(50, 1, 1)
    assert sliced_wasserstein(values, values + 3) == pytest.approx(3)


def test_training_runs_on_kernels_and_beats_the_baseline(days):
    training, held_out = days
    gan = Gan(training, rounds=60, seed=0)
    launches = anyorder.explain(gan.train_round).launches
    assert {launch.backend for launch in launches} == {"cpu"}
    assert max(launch.order for launch in launches) == 2
    for _ in range(59):
        gan.train_round()
    assert sliced_wasserstein(gan.sample(1000), held_out) < 0.15


def test_own_series_beside_the_sru_package(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_command, "_TIMED_STEPS", 1)
    monkeypatch.setattr(_command, "_SAMPLES", 50)
    monkeypatch.setattr(_gan, "_BATCH", 4)
    monkeypatch.setattr(_gan, "_MOST_POSITIONS", 4)
    series = np.random.default_rng(0).integers(1000, 1010, (12, 6, 2))
    series[:, 0] = 7
    np.save("own.npy", series)
    main(["own.npy", "--rounds", "2", "--compare-sru", "1"])
    printed = capsys.readouterr().out
    # Far below the values themselves: the samples are in the data's units, and a constant step gives no NaN.
    assert float(re.search(r"held-out series: (\S+)", printed)[1]) < 10
    assert "on the eager backend" in printed
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"The sru package: 1 rounds in .* for all", printed)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_is_shown_and_never_interpreted(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_command, "_compare_with_eager", lambda training: None)
    monkeypatch.setattr(_command, "_SAMPLES", 50)
    name = "price_$_vs_$ \\frac{ 5% <&> \x01\udce9"
    np.save(f"{name}.npy", np.random.default_rng(0).normal(size=(16, 4)))
    main([f"{name}.npy", "--rounds", "1", "--output", f"{name}.svg"])
    assert r"price_$_vs_$ \frac{ 5% <&> \x01\udce9.npy" in capsys.readouterr().out
    assert ElementTree.parse(tmp_path / f"{name}.svg").getroot().tag.endswith("svg")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_under_torchrun(tmp_path):
    np.save("flat.npy", np.random.default_rng(0).random((12, 3)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    finished = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "anyorder.demo", "flat.npy", "--rounds", "2"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Sliced Wasserstein distance") == 1
    assert "on 2 ranks" in finished.stdout
    assert (tmp_path / "demo.png").exists()


def refusal(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(20), "but has (20,)"),
        (np.zeros((3, 20)), "N ≥ 8"),
        (np.zeros((20, 0)), "but has (20, 0)"),
        (np.full((10, 2), np.nan), "20 of its values are NaN"),
        (np.full((10, 2), 1j), "must hold real numbers"),
        (np.full((10, 2), None), "must be a .npy file of numbers"),
    ],
)
def test_bad_series(array, message, capsys):
    np.save("own.npy", array)
    assert message in refusal(["own.npy"], capsys)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.npy"], "absent.npy"),
        ([__file__], "must be a .npy file of numbers"),
        (["--rounds", "0"], "--rounds must be at least 1"),
        (["--output", "absent/demo.png"], "in a folder that exists"),
        (["--output", "own.npy"], "--output must end in"),
    ],
)
def test_bad_options(arguments, message, capsys):
    assert message in refusal(arguments, capsys)


def test_missing_extras_are_named(monkeypatch, capsys):
    monkeypatch.setattr(_command, "find_spec", lambda module: None)
    assert "run pip install matplotlib tqdm sktime" in refusal([], capsys)
