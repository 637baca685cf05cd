"""Decides from a step's earlier calls whether a new size is compiled as it is, padded, or not fused at all.

Only counts and sizes decide, so a program that is run again gets the same kernels.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import REDUCTIONS
from anyorder._lowering.refusal import KeepsChanging
from anyorder._lowering.sizes.masking import Roomy, value_in, with_room
from anyorder._lowering.sizes.padded import Padded
from anyorder._lowering.sizes.patterns import (
    Match,
    Symbol,
    Unpaddable,
    generalised,
    outline,
    symbols_in,
    weight_shapes,
)
from anyorder._lowering.tape import Kind, Leaf, Trace

_LANES = 8  # Room comes in whole vectors.
_MOST_WASTE, _NEGLIGIBLE_ROOM = 4, 32  # A size gets a smaller kernel rather than that many times its room.
_FEW_SIZES, _FEW_NUMBERS = 4, 8  # Kernels that cannot be shared, before a step's new ones are refused.
_RECURRING = 3  # Calls that a refused size needs. Each that is then compiled adds as many for the next.
_MOST_REMEMBERED = 512  # Kernels, and refused sizes, for one step.


class _Seen(NamedTuple):
    """Values are by symbol. `rises` counts the latest scans that were each larger than all before."""

    pattern: Scan
    latest: tuple[Any, ...] = ()
    largest: tuple[Any, ...] = ()
    rises: int = 0
    roomy: tuple[Roomy, ...] = ()


class _Family:
    """Scans that differ only in sizes and numbers."""

    def __init__(self, first: Scan) -> None:
        self._seen, self._exact = _Seen(first), {hash(first)}
        self._launches: Counter[None] = Counter()

    def padded(self, scan: Scan) -> Padded | None:
        seen = self._seen
        match = generalised(seen.pattern, scan)
        before = [value_in(origin, seen.latest) for origin in match.origins]
        records = [value_in(origin, seen.largest) for origin in match.origins]
        largest = tuple(map(max, records, match.values))
        sizes = {size for port in match.pattern.inputs for size in symbols_in(port.shape)}
        has_risen = any(match.values[size.number] > records[size.number] for size in sizes)
        rises, kept = (seen.rises + 1) * has_risen, seen.roomy if match.pattern == seen.pattern else ()

        fitting = [roomy for roomy in kept if _holds(roomy, match)]
        roomy = min(fitting, key=lambda each: _waste(each, match, sizes), default=None)
        if roomy is None or _waste(roomy, match, sizes) > _MOST_WASTE:
            # Each kernel that proved too small argues for more room, and so do sizes in rising order.
            headroom = (1.5 if len(kept) < 2 else 2) * (1.5 if rises > 3 else 1)

            def capacity_of(size: Symbol) -> int:
                now, most = match.values[size.number], largest[size.number]
                wanted: float = max(now * headroom, most * 1.25 if most < 2.5 * now else 0)
                return _LANES * math.ceil(wanted / _LANES)

            roomy = with_room(match.pattern, capacity_of, match.values, before)
            if len(self._exact) < _patience(match.pattern):
                self._exact.add(hash(scan))
                self._seen = _Seen(match.pattern, match.values, largest, rises, kept)
                return None
            kept = (*kept, roomy)
        self._seen = _Seen(match.pattern, match.values, largest, rises, kept)
        return Padded(scan, match, roomy, self._launches)


def _holds(roomy: Roomy, match: Match) -> bool:
    return all(match.values[size.number] <= room for size, room in roomy.capacities.items())


def _waste(roomy: Roomy, match: Match, sizes: set[Symbol]) -> float:
    least = _NEGLIGIBLE_ROOM / _MOST_WASTE
    ratios = [roomy.capacities[size] / max(match.values[size.number], least) for size in sizes]
    return max(ratios, default=1.0)


def _patience(pattern: Scan) -> int:
    """How many scans get kernels of their own. A model may have a few widths, but lengths are many."""
    widths = [len(symbols_in(shape)) for shape in weight_shapes(pattern)]
    if any(widths):
        return 4 if max(widths) > 1 else 2
    for node in pattern.nodes:
        summed = node.attrs if node.op in REDUCTIONS else [-1] if node.op is Op.BMM else []
        if symbols_in([pattern.nodes[node.args[0]].shape[axis] for axis in summed]):
            return 1
    return 2


class History:
    """Of one step. It holds no tensor."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._exact: set[int] = set()  # The hashes of the scans that have their own kernels.
        self._families: dict[Hashable, _Family] = {}
        # For each thing that may change, its values in the kernels that could not be shared.
        self._costly: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._hopeless: set[Hashable] = set()  # Those that have caused a refusal.
        self._refused: Counter[int] = Counter()
        self._relented = 0

    def check(self, trace: Trace) -> None:
        """Refuses a size like those refused before, without the cost of lowering it."""
        if self._hopeless:
            self._refuse_if_new(
                trace, {key: x for key, x in _sizes_in(trace).items() if key in self._hopeless}
            )

    def padded(self, trace: Trace, scan: Scan, may_refuse: bool) -> Padded | None:
        """None if the scan is to have its own kernels."""
        if hash(scan) in self._exact:
            return None
        if len(self._exact) > _MOST_REMEMBERED:
            self._forget()
        # Models of several widths may share the step, and each has its own family if its lengths change.
        shape = outline(scan)
        keys = [(shape, weight_shapes(scan)), shape]
        family = self._families.get(keys[0]) or self._families.get(keys[1])
        try:
            if family is None:
                raise Unpaddable
            found = family.padded(scan)
        except Unpaddable:
            sizes = _sizes_in(trace)
            features = {**sizes, tuple(sizes.values()): hash(scan)}
            if may_refuse:
                self._refuse_if_new(trace, features)
            self._relented += self._refused.pop(hash(trace), None) is not None
            for key, value in features.items():
                self._costly[key].add(value)
            found = None
        if found is None:
            self._exact.add(hash(scan))
            self._families |= {key: _Family(scan) for key in keys if key not in self._families}
        return found

    def _refuse_if_new(self, trace: Trace, features: dict[Any, Any]) -> None:
        changing = [
            key
            for key, value in features.items()
            if value not in (known := self._costly.get(key, ()))
            and len(known) >= (_FEW_SIZES if type(key) is _Axis else _FEW_NUMBERS)
        ]
        if changing and self._refused[hash(trace)] + 1 < _RECURRING * (1 + self._relented):
            if len(self._refused) > _MOST_REMEMBERED:
                self._refused.clear()
            self._refused[hash(trace)] += 1
            self._hopeless.update(changing)
            raise KeepsChanging


class _Axis(NamedTuple):
    tensor: int
    axis: int
    name: str = "axis"  # So that it equals no shape.


def _sizes_in(trace: Trace) -> dict[Any, int]:
    shapes = [entry.spec.shape for entry in trace.tape if isinstance(entry, Leaf) and entry.spec.shape]
    return {_Axis(at, axis): size for at, shape in enumerate(shapes) for axis, size in enumerate(shape)}


def history_of(trace: Trace, *context: Hashable) -> History:
    """A step is known by its context, its arguments' types and the functions that it calls, however often."""
    calls = frozenset([entry.call.name for entry in trace.tape if not isinstance(entry, Leaf)])
    leaves = [entry for entry in trace.tape if isinstance(entry, Leaf) and entry.kind is not Kind.CONSTANT]
    return _history(context, calls, tuple([(x.kind, x.spec.dtype, len(x.spec.shape or ())) for x in leaves]))


@functools.lru_cache(maxsize=256)
def _history(*key: Hashable) -> History:
    return History()


forget_histories = _history.cache_clear
