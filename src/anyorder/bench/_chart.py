"""The README's chart, drawn from the tables of the `layers` section."""

from collections.abc import Sequence
from pathlib import Path

from anyorder.bench._layers import OVER_FASTEST, OVER_STOCK
from anyorder.bench._tables import Table, geometric_mean

_PANELS = {
    "Layers: penalty": "Gradient-penalty step",
    "Layers: train": "Training step",
    "Layers: infer": "Inference",
}
_BARS = {"anyorder": "#d1495b", "fastest peer": "#30638e", "torch.nn or sru": "#b5b5b5"}


def draw_chart(tables: Sequence[Table], machine: str, path: Path) -> bool:
    """Returns whether the tables held anything to draw."""
    speeds = {table.title: _speeds(table) for table in tables if table.title in _PANELS}
    panels = {name: speeds[title] for title, name in _PANELS.items() if speeds.get(title)}
    if not panels:
        return False

    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7, 3.6 * len(panels)), 3.8), layout="constrained")
    for axes, (title, cells) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for index, (label, colour) in enumerate(_BARS.items()):
            places = [place + 0.28 * (index - 1) for place in range(len(cells))]
            bars = axes.barh(
                places, [bars[index] for bars in cells.values()], 0.26, color=colour, label=label
            )
            axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
        axes.set_yticks(range(len(cells)), list(cells))
        axes.set(title=title, xticks=[])
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(
        f"Speed relative to the stock layer, as a geometric mean over shapes\n{machine}", fontsize=9
    )
    figure.savefig(path, dpi=130)
    return True


def _speeds(table: Table) -> dict[str, tuple[float, float, float]]:
    """For each cell, the lengths of its bars."""
    speeds = {}
    for cell in dict.fromkeys(str(row["Cell"]) for row in table.rows):
        rows = [row for row in table.rows if row["Cell"] == cell and row[OVER_STOCK]]
        over_stock, over_fastest = geometric_mean(rows, OVER_STOCK), geometric_mean(rows, OVER_FASTEST)
        if over_stock and over_fastest:
            speeds[cell] = (over_stock, over_stock / over_fastest, 1.0)
    return speeds
