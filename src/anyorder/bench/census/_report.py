"""The census's tables and its chart."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from anyorder.bench._tables import Row, Table
from anyorder.bench.census._measuring import Outcome

_COLOURS = {"inference": "#30638e", "training": "#d1495b"}


def each_loop(title: str, heading: str, outcomes: Sequence[Outcome]) -> Table:
    rows: list[Row] = [
        {
            heading: each.source,
            "Loop": each.loop,
            "Agrees": _agreement(each),
            "Loops fused": f"{len(each.fused)} of {len(each.fused + each.as_written)}"
            if each.times
            else None,
            **{f"Unfused {job}": times[0] for job, times in each.times.items()},
            **{f"× in {job}": each.gain(job) for job in each.times},
        }
        for each in outcomes
    ]
    caption = (
        "Milliseconds for the whole call in float32, and how many times faster it is under `fuse`. "
        "Agreement is in float64, up to the second order if the unfused code has it."
    )
    return Table(title, caption, rows)


def _agreement(outcome: Outcome) -> str | None:
    if outcome.fault:
        return "FAULT"
    how = "" if outcome.checked_launches else ", with no kernel"
    return f"to order {len(outcome.errors) - 1}{how}" if outcome.errors else None


def summary(packages: Sequence[Outcome], idioms: Sequence[Outcome]) -> Table:
    inference, training = (_gains(packages, job) for job in _COLOURS)
    figures = {
        "% at least twice as fast in training": _of([100.0 * (x >= 2) for x in training], statistics.mean),
        "geometric mean in inference": _of(inference, statistics.geometric_mean),
        "geometric mean in training": _of(training, statistics.geometric_mean),
        "the worst": min(inference + training, default=None),
        "the idioms: geometric mean in training": _of(_gains(idioms, "training"), statistics.geometric_mean),
    }
    caption = (
        f"{len(packages)} loops from {len({each.source for each in packages})} packages, of which "
        f"{len(inference)} were timed in inference and {len(training)} in training."
    )
    rows: list[Row] = [
        {"Against the unfused code": name, "Result": x} for name, x in figures.items() if x is not None
    ]
    return Table("Summary", caption, rows)


def _gains(outcomes: Sequence[Outcome], job: str) -> list[float]:
    return [gain for each in outcomes if (gain := each.gain(job)) is not None]


def _of(values: list[float], average: Callable[[list[float]], float]) -> float | None:
    return average(values) if values else None


def draw(outcomes: Sequence[Outcome], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ranked = sorted(outcomes, key=lambda each: each.gain("training") or each.gain("inference") or 0)
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    for offset, (job, colour) in zip((0.2, -0.2), _COLOURS.items(), strict=True):
        gains = {at + offset: gain for at, each in enumerate(ranked) if (gain := each.gain(job))}
        # Bars start at the unfused speed, so a loss points to the left.
        bars = axes.barh(list(gains), [x - 1 for x in gains.values()], 0.38, 1, color=colour, label=job)
        axes.bar_label(bars, [f"{x:.{(x < 10) + (x < 1)}f}×" for x in gains.values()], padding=2, fontsize=7)
    every = [1, *[gain for job in _COLOURS for gain in _gains(ranked, job)]]
    axes.set(xscale="log", xlim=(min(every) / 1.5, max(every) * 1.5), ylim=(-0.6, len(ranked) - 0.4))
    axes.set_yticks(range(len(ranked)), [f"{each.source}: {each.loop}" for each in ranked], fontsize=8)
    axes.xaxis.set_visible(False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel(
        f"Speed under fuse relative to the unfused code, on a logarithmic scale\n{machine}", fontsize=9
    )
    figure.savefig(path, dpi=110)
