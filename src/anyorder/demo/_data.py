"""The series to imitate, as tensors of shape (N, T, F), and the distance between two sets of them."""

from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CREDIT = "ItalyPowerDemand, from the UCR Time Series Classification Archive (Dau et al., 2018)"

_TRAINING_SHARE = 800 / 1096
_FEWEST_SERIES = 8


def italy_power_demand() -> Tensor:
    """1,096 days of 24 hourly readings. The files ship in `sktime`, which is slow to import."""
    folder = Path(str(metadata.distribution("sktime").locate_file("sktime/datasets/data/ItalyPowerDemand")))
    days = []
    for part in ("TRAIN", "TEST"):
        _, _, table = (folder / f"ItalyPowerDemand_{part}.ts").read_text(encoding="utf-8").partition("@data")
        days += [[float(value) for value in line.partition(":")[0].split(",")] for line in table.split()]
    return torch.tensor(days, dtype=torch.float64).unsqueeze(-1)


def read_series(path: Path) -> Tensor:
    """A `.npy` file of shape (N, T) or (N, T, F)."""
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} must be a .npy file of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold real numbers, but its dtype is {array.dtype}")
    if array.ndim not in (2, 3) or array.size == 0 or len(array) < _FEWEST_SERIES:
        raise ValueError(
            f"{path} must have shape (N, T) or (N, T, F), with N ≥ {_FEWEST_SERIES}, but has {array.shape}"
        )
    series = torch.from_numpy(array.astype(np.float64)).reshape(*array.shape[:2], -1)
    if bad := int(series.isfinite().logical_not().sum()):
        raise ValueError(f"{path} must be finite, but {bad} of its values are NaN or infinite")
    return series


def split(series: Tensor) -> tuple[Tensor, Tensor]:
    """Training and held-out series. The split is random, and the same in every run."""
    shuffled = series[torch.randperm(len(series), generator=torch.Generator().manual_seed(0))]
    count = round(len(series) * _TRAINING_SHARE)
    return shuffled[:count], shuffled[count:]


def sliced_wasserstein(first: Tensor, second: Tensor) -> float:
    """The mean gap between the sets' quantiles, from 2% to 98%, along 256 fixed random unit directions."""
    directions = torch.randn(256, first[0].numel(), generator=torch.Generator().manual_seed(0)).double()
    directions /= directions.norm(dim=1, keepdim=True)
    levels = np.linspace(0.02, 0.98, 49)
    a, b = (
        np.quantile((directions @ x.double().flatten(1).T).numpy(), levels, axis=1) for x in (first, second)
    )
    return float(np.abs(a - b).mean())


def independent_gaussians(series: Tensor, count: int) -> Tensor:
    """A baseline that has each step's mean and spread, and none of the dependence between steps."""
    noise = torch.randn(count, *series.shape[1:], generator=torch.Generator().manual_seed(0))
    return series.mean(0) + series.std(0) * noise
