"""Launches a scan as another that has room to spare."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.checkpointing import as_first_run
from anyorder._ir.scan import Scan
from anyorder._lowering.devices import on_device
from anyorder._lowering.sizes.masking import Roomy, padded_to
from anyorder._lowering.sizes.patterns import Match

Launch = Callable[[Scan, Sequence[Tensor | None], int, int], list[Tensor]]

# A size with this many launches, and this share of its step's, has settled, and repays a kernel of its own.
_SETTLED_LAUNCHES, _SETTLED_SHARE = 256, 1 / 4


class Padded:
    """One exact scan's way into a roomy one. `launches` is shared by all the sizes of its step."""

    def __init__(self, exact: Scan, match: Match, roomy: Roomy, launches: Counter[None]) -> None:
        self._exact, self._roomy, self._sources, self._values = exact, roomy, match.sources, match.values
        self._scan = roomy.scan.borrowing_as(exact, [(source, at) for at, source in enumerate(match.sources)])
        self._all_launches, self._launches, self._has_settled = launches, 0, False
        self._extras: dict[torch.device, list[Tensor]] = {}

    def launch(
        self, launch: Launch, operands: Sequence[Tensor | None], steps: int, batch: int
    ) -> list[Tensor]:
        exact, scan = self._exact, self._scan
        # Anomaly detection would take a NaN among the spare elements of a gradient for the user's.
        if as_first_run(self._counted() or torch.is_anomaly_enabled()) or _torch.is_recording():
            return launch(exact, operands, steps, batch)
        padded = [
            None if (x := operands[source]) is None else padded_to(x, port.shape)
            for source, port in zip(self._sources, scan.inputs, strict=False)
        ]
        device = next(x for x in operands if x is not None).device
        results = launch(scan, [*padded, *self._extras_on(device)], steps, batch)
        return [
            _cut_to(x, exact.nodes[port.node].shape) for x, port in zip(results, exact.results, strict=True)
        ]

    def _counted(self) -> bool:
        """Counts a launch, and tells whether the size has settled."""
        self._launches += 1
        self._all_launches[None] += 1
        self._has_settled |= self._launches >= max(
            _SETTLED_LAUNCHES, _SETTLED_SHARE * self._all_launches[None]
        )
        return self._has_settled

    def _extras_on(self, device: torch.device) -> list[Tensor]:
        if device not in self._extras:
            with _torch.undisturbed():
                self._extras[device] = [on_device(make(self._values), device) for make in self._roomy.makers]
        return self._extras[device]


def _cut_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy, since the plain loop's results are no views."""
    cut = x
    for dim, size in enumerate(shape, x.ndim - len(shape)):
        cut = cut if cut.shape[dim] == size else cut.narrow(dim, 0, size)
    return x if cut is x else cut.clone(memory_format=torch.contiguous_format)
