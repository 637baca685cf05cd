"""The picture: real series, generated ones, and the learning curve."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

_SERIES_SHOWN = 60
_SUFFIXES = (".png", ".jpg", ".svg", ".pdf")


def check_picture_path(path: Path) -> None:
    if path.suffix not in _SUFFIXES:
        raise ValueError(f"--output must end in one of {', '.join(_SUFFIXES)}, but got {path}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(
            f"--output must name a file in a folder that exists and can be written, but got {path}"
        )


def draw(
    path: Path,
    title: str,
    real: Tensor,
    fake: Tensor,
    curve: Mapping[int, float],
    baselines: Mapping[str, float],
) -> None:
    """The curve is the distance by round. Of several features, the first is shown."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False, usetex=False)  # It may be a file's name.
    left, middle, right = figure.subplots(1, 3)
    middle.sharey(left)
    for axes, name, series, colour in (
        (left, "Real, held out", real, "#30638e"),
        (middle, "Generated", fake, "#d1495b"),
    ):
        axes.plot(series[:_SERIES_SHOWN, :, 0].T.numpy(), color=colour, alpha=0.3, linewidth=0.9)
        axes.set(title=name, xlabel="step")
    left.set_ylabel("value" if real.shape[-1] == 1 else "first feature")

    right.plot(list(curve), list(curve.values()), color="#d1495b", label="generated")
    for (name, distance), style in zip(baselines.items(), (":", "--"), strict=True):
        right.axhline(distance, color="grey", linestyle=style, label=name)
    right.set(title="Distance to the held-out series", xlabel="round", ylim=(0, None))
    right.set_ylabel("sliced Wasserstein distance")
    right.legend(loc="upper right", framealpha=1)
    figure.savefig(path, dpi=110)
