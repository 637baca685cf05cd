"""Runs a scan as several launches, so that an operand that is made for it need never be whole."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder._ir.scan import Role, Scan


def launch_in_blocks(
    launch: Callable[[list[Tensor | None], int], list[Tensor]],
    scan: Scan,
    operands: Sequence[Tensor | None],
    steps: int,
    length: int,
) -> list[Tensor]:
    """`launch` takes a block's operands and number of steps, and makes the sequences that are None."""
    operands, order = list(operands), slice(None, None, -1 if scan.reverse else 1)
    found: list[list[Tensor]] = [[] for _ in scan.results]
    for start in range(0, steps, length)[order]:
        own = [
            x[start : start + length] if x is not None and port.role is Role.SEQUENCE else x
            for x, port in zip(operands, scan.inputs, strict=True)
        ]
        results = launch(own, min(length, steps - start))
        for carry, position in scan.carries.items():
            operands[carry] = results[position]
        for parts, result, port in zip(found, results, scan.results, strict=True):
            if port.role is Role.SEQUENCE or not parts:
                parts.append(result)
            else:
                parts[0] = result if port.role is Role.CARRY else parts[0] + result
    return [parts[0] if len(parts) == 1 else torch.cat(parts[order]) for parts in found]
