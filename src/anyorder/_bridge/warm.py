"""Launches that need no second look: all was decided for earlier operands that looked the same."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._backends.kernel import Extent
from anyorder._bridge.choice import Choice, choose
from anyorder._bridge.vetting import Operands, check_storage, span
from anyorder._ir.scan import Scan
from anyorder._torch import likeness_test

_MOST_LAUNCHES = 256
_MOST_LOOKS = 4


class _Warm(NamedTuple):
    is_alike: Callable[..., bool]
    spans: list[int]
    device: torch.device
    choice: Choice
    run: Callable[[Operands], list[Tensor]]


known: dict[object, list[_Warm]] = {}


def run_if_warm(scan: Scan, extent: Extent, forced: str | None, operands: Operands) -> list[Tensor] | None:
    tensors = [operand for operand in operands if operand is not None]
    zeros = len(tensors) < len(operands) and _zeros(operands)
    for is_alike, spans, device, choice, run in known.get((scan, extent, zeros), ()):
        if is_alike(*tensors) and choose(scan, device, forced) is choice:
            check_storage(tensors, spans)
            return run(operands)
    return None


def keep_warm(scan: Scan, extent: Extent, choice: Choice, operands: Operands) -> None:
    """For operands that a kernel has just read as they were."""
    tensors = [operand for operand in operands if operand is not None]
    key = (scan, extent, len(tensors) < len(operands) and _zeros(operands))
    run = choice.prepared(operands, extent)
    if len(known) >= _MOST_LAUNCHES:
        known.clear()
    warm = _Warm(likeness_test(tensors), list(map(span, tensors)), tensors[0].device, choice, run)
    known[key] = [warm, *known.get(key, [])[: _MOST_LOOKS - 1]]


def _zeros(operands: Operands) -> tuple[bool, ...]:
    return tuple([operand is None for operand in operands])
