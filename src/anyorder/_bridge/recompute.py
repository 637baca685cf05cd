"""Runs a long scan in chunks, and keeps only the carries between them. Derivatives repeat a chunk's work.

That happens on request, and wherever it costs about as little time as writing the saved values to memory.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge import derivatives
from anyorder._bridge.branching import with_own_copies
from anyorder._bridge.chained import run_without_saving
from anyorder._bridge.execute import Call
from anyorder._bridge.settings import setting
from anyorder._bridge.vetting import HALF, Operands
from anyorder._ir.scan import Role
from anyorder._transforms import saving

# A launch that saves less finds memory that was used before, which is quicker than recomputing.
_MOST_SAVED_BYTES = 80 << 20
# What a chunk saves should stay in the last cache, yet its work should dwarf the cost of its launches.
_CHUNK_BYTES_PER_THREAD = 8 << 20
_ACCELERATOR_CHUNK_BYTES = 256 << 20  # There, launches cost more and memory less.
_FEWEST_STEPS = 16  # Each chunk keeps its carries, so shorter ones would gain little.

_footprint = functools.lru_cache(maxsize=512)(saving.footprint)

chunk_steps_in_force: ContextVar[int | None] = ContextVar("chunk_steps", default=None)


class Chunk(NamedTuple):
    steps: int
    rows: int


def recompute(chunk_steps: int = 256) -> contextlib.AbstractContextManager[None]:
    """Layers and scans that run within this `with` block save almost nothing for their derivatives.

    They keep their state once every `chunk_steps` steps, and each derivative, of any order, repeats the work
    of one chunk at a time. Only the forward call need be inside the block. Scans with large matrix states
    do this unasked.
    """
    if isinstance(chunk_steps, bool) or not hasattr(chunk_steps, "__index__"):
        raise TypeError(f"chunk_steps must be an int, got {type(chunk_steps).__name__}")
    if chunk_steps < 1:
        raise ValueError(f"chunk_steps must be at least 1, got {chunk_steps}")
    return setting(chunk_steps_in_force, operator.index(chunk_steps))


def chunk_for(call: Call, operands: Operands, asked_steps: int | None) -> Chunk | None:
    """None if the launch should save as usual."""
    steps, batch, groups = call.extent
    if steps <= (asked_steps or _FEWEST_STEPS) or not torch.is_grad_enabled():
        return None
    if asked_steps is None and not _footprint(call.scan).is_better_recomputed:
        return None
    # Under a transform, an operand can need a gradient without saying so.
    is_transformed = _torch.transforms_active()
    if not is_transformed and not any(x is not None and x.requires_grad for x in operands):
        return None
    if asked_steps is not None:
        return Chunk(asked_steps, batch)
    footprint, is_cpu = _footprint(call.scan), next(x for x in operands if x is not None).is_cpu
    row_bytes = footprint.saved * (groups or 1) * _torch.mapped_size()
    threads = torch.get_num_threads()
    budget = _CHUNK_BYTES_PER_THREAD * min(max(threads, 2), 8) if is_cpu else _ACCELERATOR_CHUNK_BYTES
    # Each chunk reads the weights anew, and has its own gradients for them.
    budget = max(budget, 8 * footprint.weights)
    if steps * batch * row_bytes < max(_MOST_SAVED_BYTES, 2 * budget):
        return None
    length = _even(steps, max(_FEWEST_STEPS, math.isqrt(steps), budget // (batch * row_bytes)))
    rows = max(budget // (length * row_bytes), 8 * footprint.weights // footprint.saved, 1)
    return Chunk(length, -(-_even(batch, rows) // threads) * threads if is_cpu else batch)


def _even(total: int, most: int) -> int:
    """The size of some pieces. If all are equal, each can use the memory of the one before."""
    fewest = -(-total // most)
    return -(-total // next((n for n in range(fewest, fewest * 3 // 2 + 1) if total % n == 0), fewest))


def run_in_chunks(call: Call, operands: Operands, chunk: Chunk) -> Sequence[Tensor]:
    wanted, count = tuple([x is not None and x.requires_grad for x in operands]), len(call.scan.results)
    scan, operands = with_own_copies(call.scan, operands, wanted)
    if scan.tracks_absence and not scan.input_witnesses:  # A row may end in any chunk.
        scan = derivatives.with_carry_witnesses(scan)
    # The chunks' gradients for a tensor that they share are added at full precision.
    widened = [
        x.float() if x is not None and x.dtype in HALF and port.role is not Role.SEQUENCE else x
        for x, port in zip(operands, scan.inputs, strict=False)
    ]
    widened += [None] * (len(scan.inputs) - len(operands))
    call = call.of(scan, len(scan.results))
    return _by_rows(call, widened, chunk.rows, functools.partial(_by_steps, most=chunk.steps))[:count]


def _by_rows(
    call: Call, operands: Operands, most: int, run: Callable[[Call, Operands], list[Tensor]]
) -> list[Tensor]:
    scan, batch, first = call.scan, call.extent.batch, len(call.extent.group_axis)
    if batch <= most:
        return run(call, operands)
    axes = {Role.ROW: first, Role.CARRY: first, Role.SEQUENCE: first + 1}
    pieces = _pieces(call, operands, most, axes)
    found = [
        run(replace(call, extent=call.extent._replace(batch=min(most, batch - start))), own)
        for start, own in zip(range(0, batch, most), pieces, strict=False)
    ]
    return [
        _joined(parts, axes.get(role))
        for (role, _), parts in zip(scan.results, zip(*found, strict=True), strict=True)
    ]


def _by_steps(call: Call, operands: Operands, most: int) -> list[Tensor]:
    scan, steps, axes = call.scan, call.extent.steps, {Role.SEQUENCE: len(call.extent.group_axis)}
    order = slice(None, None, -1 if scan.reverse else 1)
    found: list[Sequence[Tensor]] = []
    for start, own in list(zip(range(0, steps, most), _pieces(call, operands, most, axes), strict=False))[
        order
    ]:
        for carry, position in scan.carries.items() if found else ():
            own[carry] = found[-1][position]
        extent = call.extent._replace(steps=min(most, steps - start))
        found.append(run_without_saving(replace(call, extent=extent), own))
    return [
        parts[-1] if role is Role.CARRY else _joined(parts[order], axes.get(role))
        for (role, _), parts in zip(scan.results, zip(*found, strict=True), strict=True)
    ]


def _pieces(
    call: Call, operands: Operands, most: int, axes: dict[Role, int]
) -> Iterator[list[Tensor | None]]:
    """The operands of each piece. A role with no axis is not cut."""
    columns = [
        itertools.repeat(x) if x is None or port.role not in axes else x.split(most, axes[port.role])
        for x, port in zip(operands, call.scan.inputs, strict=True)
    ]
    return map(list, zip(*columns, strict=False))


def _joined(parts: Sequence[Tensor], axis: int | None) -> Tensor:
    return sum(parts[1:], parts[0]) if axis is None else torch.cat(list(parts), axis)
