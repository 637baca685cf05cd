"""The kernels of scans that differ only in sizes and numbers: how many to make, and with how much room."""

import functools
import math
from typing import Any, NamedTuple

from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import REDUCTIONS
from anyorder._lowering.sizes.masking import Roomy, value_in, with_room
from anyorder._lowering.sizes.padded import Padded, Waste, work_of
from anyorder._lowering.sizes.patterns import Match, Symbol, generalised, symbols_in, weight_shapes

_LANES = 8  # Room comes in whole vectors.
# By the number of kernels so far, each of which argues for more room. Sizes in rising order argue for most.
_HEADROOM, _RISING_HEADROOM = (1.25, 1.5, 2), (1.25, 2, 3)
_TIGHT_HEADROOM, _TOLERATED_WASTE = 1.15, 1.5
_SHARE_SPARED = 1 / 4  # Of the waste, by one more kernel, which suits only some of the sizes.
# The first twenty sizes may take four kernels, one of which is kept in case a larger size comes.
_FIRST_KERNELS, _FIRST_SIZES, _SIZES_FOR_ANOTHER = 3, 20, 5


class _Seen(NamedTuple):
    """Values are by symbol. It is replaced whole, so that threads need no lock."""

    pattern: Scan
    latest: tuple[Any, ...] = ()
    largest: tuple[Any, ...] = ()
    rises: int = 0  # How many of the latest scans were each larger than all before.
    roomy: tuple[Roomy, ...] = ()


class Family:
    def __init__(self, first: Scan) -> None:
        self._seen, self._waste = _Seen(first), Waste()
        self._scans = self._exact = self._kernels = 1

    def padded(self, scan: Scan) -> Padded | None:
        """None if the scan is to have its own kernels. If this raises `Unpaddable`, nothing has changed."""
        old = self._seen
        match = generalised(old.pattern, scan)
        before, records = [
            [value_in(x, values) for x in match.origins] for values in (old.latest, old.largest)
        ]
        sizes = [size.number for port in match.pattern.inputs for size in symbols_in(port.shape)]
        rises = old.rises + 1 if any(match.values[at] > records[at] for at in sizes) else 0
        kept = old.roomy if match.pattern == old.pattern else ()
        seen = _Seen(match.pattern, match.values, tuple(map(max, records, match.values)), rises, kept)

        fitting = [each for each in kept if _holds(each, match)]
        roomy = min(fitting, key=lambda each: work_of(each.scan), default=None)
        if roomy is None or self._is_worth_replacing(roomy, scan):
            outgrown = len(kept) + (self._exact == 2)
            headroom = (_RISING_HEADROOM if rises > 1 else _HEADROOM)[min(outgrown, 2)]
            capacity_of = (
                functools.partial(_tight, seen) if fitting else functools.partial(_grown, seen, headroom)
            )
            roomy = with_room(match.pattern, capacity_of, match.values, before)
            self._kernels, self._waste.work = self._kernels + 1, 0
            if self._exact < _patience(match.pattern):
                self._exact, roomy = self._exact + 1, None
            else:
                seen = seen._replace(roomy=(*kept, roomy))
        self._seen, self._scans = seen, self._scans + 1
        return None if roomy is None else Padded(scan, match, roomy, self._waste)

    def _is_worth_replacing(self, roomy: Roomy, scan: Scan) -> bool:
        allowed = _FIRST_KERNELS + max(0, self._scans - _FIRST_SIZES) // _SIZES_FOR_ANOTHER
        is_due = self._kernels < allowed and self._waste.repays(roomy.scan, _SHARE_SPARED)
        return is_due and work_of(roomy.scan) > _TOLERATED_WASTE * work_of(scan)


def _holds(roomy: Roomy, match: Match) -> bool:
    return all(match.values[size.number] <= room for size, room in roomy.capacities.items())


def _grown(seen: _Seen, headroom: float, size: Symbol) -> int:
    now, most = seen.latest[size.number], seen.largest[size.number]
    return _rounded_up(max(now * headroom, min(most * _HEADROOM[0], 4 * now)))


def _tight(seen: _Seen, size: Symbol) -> int:
    return _rounded_up(seen.latest[size.number] * _TIGHT_HEADROOM)


def _rounded_up(room: float) -> int:
    return _LANES * math.ceil(room / _LANES)


def _patience(pattern: Scan) -> int:
    """How many scans get kernels of their own. A model may have a few widths, but lengths are many."""
    widths = [len(symbols_in(shape[-2:])) for shape in weight_shapes(pattern)]
    if any(widths):
        return 4 if max(widths) > 1 else 2
    for node in pattern.nodes:
        summed = node.attrs if node.op in REDUCTIONS else [-1] if node.op is Op.BMM else []
        if symbols_in([pattern.nodes[node.args[0]].shape[axis] for axis in summed]):
            return 1
    return 2
