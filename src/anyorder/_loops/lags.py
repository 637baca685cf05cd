"""Which earlier step wrote what a step reads. A read that trails a write by k steps is k carries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyorder._loops.formulas import Columns

Lag = tuple[int, int]  # How many steps ago, and by which of the writes.


def first_lags(reads: Sequence[Sequence[int]], writes: Sequence[Sequence[int]]) -> list[Lag | None]:
    """For each column of reads, that of the first step which reads something that was written."""
    found: list[Lag | None] = [None] * len(reads)
    last: dict[int, tuple[int, int]] = {}
    for step in range(len(writes[0])):
        for at, column in enumerate(reads):
            if found[at] is None and column[step] in last:
                found[at] = step - last[column[step]][0], last[column[step]][1]
        last.update({column[step]: (step, write) for write, column in enumerate(writes)})
    return found


class Dependence(NamedTuple):
    """The formulas of the positions that a table is read and written at, and each read's lag."""

    reads: tuple[tuple[int, Lag | None], ...]
    writes: tuple[int, ...]
    width: int

    def steps_of(self, columns: Columns) -> int:
        """For how many steps that holds."""
        reads, writes = [(columns[at], lag) for at, lag in self.reads], [columns[at] for at in self.writes]
        if not reads and len(writes) == 1 and self.width == 1:
            return columns.steps
        # The first steps read what was there before, as if steps before the first had written it.
        last: dict[int, Lag] = {}
        for column, lag in sorted([read for read in reads if read[1]], key=lambda read: read[1] or ()):
            if lag is None or lag[0] > columns.steps:
                return 0
            earlier = {column[step]: (step - lag[0], lag[1]) for step in range(lag[0])}
            last = {at: by for at, by in last.items() if by not in earlier.values()} | earlier
        every, offset = [*writes, *[column for column, _ in reads]], writes[0][0] % self.width
        for step in range(columns.steps):
            for column, lag in reads:
                if last.get(column[step]) != (lag and (step - lag[0], lag[1])):
                    return step
            if self.width > 1 and any(column[step] % self.width != offset for column in every):
                return step
            for write, column in enumerate(writes):
                last[column[step]] = step, write
        return columns.steps


class Distinct(NamedTuple):
    """The formulas of positions, none of which may come twice."""

    writes: tuple[int, ...]

    def steps_of(self, columns: Columns) -> int:
        seen: set[int] = set()
        for step, row in enumerate(zip(*[columns[at] for at in self.writes], strict=True)):
            if not seen.isdisjoint(row):
                return step
            seen.update(row)
        return columns.steps
