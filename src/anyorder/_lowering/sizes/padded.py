"""Launches a scan as another that has room to spare, and counts what that wastes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.checkpointing import as_first_run
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import VIEWS
from anyorder._lowering.devices import on_device
from anyorder._lowering.sizes.masking import Roomy, padded_to
from anyorder._lowering.sizes.patterns import Match

Launch = Callable[[Scan, Sequence[Tensor | None], int, int, bool], list[Tensor]]

# Work is counted in elementwise ops on one element. These take about as long as that many.
_WORK_TO_COMPILE_AN_OP, _WORK_TO_PAD = 5_000_000, 100_000
_MULTIPLY_ADDS_PER_OP = 8
# A size has settled once it has this many launches, and this share of its step's.
_SETTLED_LAUNCHES, _SETTLED_SHARE = 32, 1 / 4
# So many in a row mean another model, and no changing length. It doubles for each that soon ended after all.
_IN_A_ROW, _LASTING = 4, 16


@dataclass
class Waste:
    launches: int = 0
    work: int = 0
    last: object = None  # The size that was launched last, and how often in a row.
    in_a_row: int = 0
    hasty: int = 0  # Sizes that settled by coming in a row, and have not yet lasted.

    def repays(self, scan: Scan, share: float = 1) -> bool:
        """Whether compiling that scan would have cost less than this share of the work."""
        return self.work * share > _WORK_TO_COMPILE_AN_OP * len(scan.nodes)


def work_of(scan: Scan) -> int:
    """For one row at one step."""
    computed = [node for node in scan.nodes if node.args and node.op not in VIEWS]
    products = [node for node in computed if node.op in (Op.MATMUL, Op.BMM)]
    terms = sum([math.prod(node.shape) * scan.nodes[node.args[0]].shape[-1] for node in products])
    elements = [math.prod(node.shape) for node in computed if node.op not in (Op.WHERE, Op.DETACH)]
    return sum(elements) + terms // _MULTIPLY_ADDS_PER_OP


class Padded:
    """One exact scan's way into a roomy one. `shared` is the waste of all the sizes of its step."""

    def __init__(self, exact: Scan, match: Match, roomy: Roomy, shared: Waste) -> None:
        self._exact, self._roomy, self._sources, self._values = exact, roomy, match.sources, match.values
        self._scan = roomy.scan.borrowing_as(exact, [(source, at) for at, source in enumerate(match.sources)])
        self._shared, self._own, self._has_settled = shared, Waste(), False
        self._to_last = 0
        self._spare_work = max(0, work_of(roomy.scan) - work_of(exact))
        self._extras: dict[torch.device, list[Tensor]] = {}

    def launch(
        self, launch: Launch, operands: Sequence[Tensor | None], steps: int, batch: int, rows_first: bool
    ) -> list[Tensor]:
        exact, scan = self._exact, self._scan
        self._follow_row()
        has_device = any(operands[source] is not None for source in self._sources)
        # Anomaly detection would take a NaN among the spare elements of a gradient for the user's.
        if (
            _torch.is_recording()
            or not has_device
            or as_first_run(self._has_settled or torch.is_anomaly_enabled())
        ):
            return launch(exact, operands, steps, batch, rows_first)
        self._count(self._spare_work * steps * batch)
        padded = [
            None if (x := operands[source]) is None else padded_to(x, port.shape)
            for source, port in zip(self._sources, scan.inputs, strict=False)
        ]
        device = next(x for x in operands if x is not None).device
        results = launch(scan, [*padded, *self._extras_on(device)], steps, batch, rows_first)
        shapes = [exact.nodes[result.node].shape for result in exact.results]
        return list(map(_cut_to, results, shapes))

    def _follow_row(self) -> None:
        shared = self._shared
        shared.last, shared.in_a_row = self._own, shared.in_a_row + 1 if shared.last is self._own else 1
        if not self._has_settled and shared.in_a_row >= _IN_A_ROW << shared.hasty:
            self._has_settled, self._to_last = True, _LASTING
            shared.hasty += 1
        elif self._to_last:
            self._to_last -= 1
            shared.hasty -= not self._to_last

    def _count(self, work: int) -> None:
        own, shared = self._own, self._shared
        own.launches, own.work = own.launches + 1, own.work + work + _WORK_TO_PAD
        shared.launches, shared.work = shared.launches + 1, shared.work + work
        is_usual = own.launches >= max(_SETTLED_LAUNCHES, _SETTLED_SHARE * shared.launches)
        self._has_settled |= is_usual and own.repays(self._exact)

    def _extras_on(self, device: torch.device) -> list[Tensor]:
        if device not in self._extras:
            with _torch.undisturbed():
                self._extras[device] = [on_device(make(self._values), device) for make in self._roomy.makers]
        return self._extras[device]


def _cut_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy, since the plain loop's results are no views. Its axes lie in memory in the same order."""
    cut = x
    for dim, size in enumerate(shape, x.ndim - len(shape)):
        cut = cut if cut.shape[dim] == size else cut.narrow(dim, 0, size)
    return x if cut is x else cut.clone()
