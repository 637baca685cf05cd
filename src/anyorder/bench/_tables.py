"""Results as tables, and tables as Markdown."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# By column. None, or an absent column, is something that was not measured.
Row = Mapping[str, str | float | None]


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    rows: list[Row]

    def markdown(self) -> str:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        names = [name for name in names if any(row.get(name) is not None for row in self.rows)]
        # Labels, then measurements, then ratios, even where the first rows lack some.
        columns = sorted(names, key=lambda name: (not self._is_label(name), name.startswith("×")))
        lines = [columns, ["---" if self._is_label(name) else "--:" for name in columns]]
        lines += [[_format(row.get(name)) for name in columns] for row in self.rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{self.caption}\n\n{body}\n"

    def _is_label(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def difference(whole: float | None, part: float | None) -> float | None:
    return None if whole is None or part is None else whole - part


def column(rows: Iterable[Row], name: str) -> list[float]:
    """The numbers that were measured in a column."""
    return [value for row in rows if isinstance(value := row.get(name), float)]


def geometric_mean(rows: Iterable[Row], name: str) -> float | None:
    values = column(rows, name)
    return statistics.geometric_mean(values) if values else None


def _format(value: str | float | None) -> str:
    """Numbers get three significant digits, and no exponent."""
    if value is None or isinstance(value, str):
        return "–" if value is None else value
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"
