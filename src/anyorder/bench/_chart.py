"""The manual's charts, drawn from the tables of the `layers` and `recurrences` sections."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anyorder.bench._layers import OVER_FASTEST, OVER_STOCK
from anyorder.bench._recurrences import OVER_JAX, OVER_LOOP
from anyorder.bench._tables import Table, geometric_mean

# For each group of bars, our speed and the peer's, relative to plain PyTorch.
Speeds = dict[str, tuple[float, float]]

_COLOURS = ("#d1495b", "#30638e")


class _Chart(NamedTuple):
    panels: dict[str, str]  # Headings, by the title of a table.
    speeds: Callable[[Table], Speeds]
    peer: str
    caption: str


def draw_charts(tables: Sequence[Table], machine: str, folder: Path) -> Iterator[Path]:
    """Draws each chart for which the tables hold anything."""
    titled = {table.title: table for table in tables}
    for name, chart in _CHARTS.items():
        panels = {
            heading: speeds
            for title, heading in chart.panels.items()
            if title in titled and (speeds := chart.speeds(titled[title]))
        }
        if panels:
            _draw(chart, panels, machine, folder / name)
            yield folder / name


def _draw(chart: _Chart, panels: dict[str, Speeds], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    height = 1.6 + 0.36 * max(map(len, panels.values()))
    figure = Figure(figsize=(max(7, 3.6 * len(panels)), height), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (heading, groups) in zip(row, panels.items(), strict=True):
        for index, label in enumerate(("anyorder", chart.peer)):
            places = [place + 0.4 * (index - 0.5) for place in range(len(groups))]
            # Bars start at plain PyTorch's speed, so a loss points to the left.
            speeds = [pair[index] for pair in groups.values()]
            bars = axes.barh(places, [x - 1 for x in speeds], 0.38, 1, color=_COLOURS[index], label=label)
            labels = [f"{x:.{(x < 10) + (x < 1)}f}×" for x in speeds]
            axes.bar_label(bars, labels, padding=2, fontsize=8)
        every = [1, *(speed for pair in groups.values() for speed in pair)]
        margin = (max(every) / min(every)) ** 0.27 * 1.1
        axes.set(title=heading, xscale="log")
        axes.set_xlim(min(every) / margin if min(every) < 1 else 1, max(every) * margin)
        axes.set_yticks(range(len(groups)), list(groups))
        axes.xaxis.set_visible(False)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel(f"{chart.caption}, on a logarithmic scale\n{machine}", fontsize=9)
    figure.savefig(path, dpi=110)


def _of_cells(table: Table) -> Speeds:
    speeds = {}
    for cell in dict.fromkeys(str(row["Cell"]) for row in table.rows):
        rows = [row for row in table.rows if row["Cell"] == cell and row[OVER_STOCK]]
        over_stock, over_fastest = geometric_mean(rows, OVER_STOCK), geometric_mean(rows, OVER_FASTEST)
        if over_stock and over_fastest:
            speeds[cell] = (over_stock, over_stock / over_fastest)
    return speeds


def _of_models(table: Table) -> Speeds:
    return {
        str(row["Model"]): (over_loop, over_loop / over_jax)
        for row in table.rows
        if isinstance(over_loop := row.get(OVER_LOOP), float)
        and isinstance(over_jax := row.get(OVER_JAX), float)
    }


_CHARTS = {
    "chart.png": _Chart(
        {"Layers: infer": "Inference", "Layers: train": "Training", "Layers: penalty": "Gradient penalty"},
        _of_cells,
        "fastest peer",
        "Speed relative to torch.nn or sru, as a geometric mean over shapes",
    ),
    "recurrences.png": _Chart(
        {
            "Recurrences: infer": "Inference",
            "Recurrences: train": "Training",
            "Recurrences: hvp": "Hessian-vector product",
        },
        _of_models,
        "jitted JAX scan",
        "Speed relative to the plain PyTorch loop",
    ),
}
