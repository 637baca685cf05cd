"""Decides from a step's earlier calls whether a new size is compiled as it is, padded, or not fused at all.

Only counts and sizes decide, so a program that is run again gets the same kernels.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from anyorder._ir.scan import Scan
from anyorder._lowering.refusal import KeepsChanging
from anyorder._lowering.sizes.family import Family
from anyorder._lowering.sizes.padded import Padded
from anyorder._lowering.sizes.patterns import Unpaddable, outline, weight_shapes
from anyorder._lowering.tape import Kind, Leaf, Trace

_FEW_SIZES, _FEW_NUMBERS = 4, 8  # Kernels that cannot be shared, before a step's new ones are refused.
_RECURRING = 3  # Calls that a refused size needs. Each that is then compiled adds as many for the next.
_MOST_REMEMBERED = 256  # Kernels, and refused sizes, for one step.


class History:
    """Of one step. It holds no tensor."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._exact: set[int] = set()  # The hashes of the scans that have their own kernels.
        self._families: dict[Hashable, Family] = {}
        # For each thing that may change, its values in the kernels that could not be shared.
        self._costly: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._hopeless: set[Hashable] = set()  # Those that have caused a refusal.
        self._refused: Counter[int] = Counter()
        self._relented = self._shared = 0

    def check(self, trace: Trace) -> None:
        """Refuses a size like those refused before, without the cost of lowering it."""
        if self._hopeless and not self._shared:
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
            self._shared += found is not None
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
            self._families |= {key: Family(scan) for key in keys if key not in self._families}
        return found

    def _refuse_if_new(self, trace: Trace, features: dict[Any, Any]) -> None:
        changing = [
            key
            for key, value in features.items()
            if value not in (known := self._costly.get(key, ()))
            # A step whose sizes mostly share a kernel may still need others for a few, such as 1 and 2.
            and len(known) - self._shared >= (_FEW_SIZES if type(key) is _Axis else _FEW_NUMBERS)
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
