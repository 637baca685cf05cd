"""Runs an affine scan over a few long rows in parallel over time.

Every chunk of time is first summarised as one affine map. A short scan over those maps gives each chunk's
first state, and then all chunks run the real body at once.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._backends.torch_ops import LEADING
from anyorder._backends.triton.fused import Fused, Runner, Sizes, Target, with_dense_rows
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.affine import Chunking, Split, find_chunking, split_off_flags

# Below this, one short loop costs less than the extra launches.
MIN_STEPS = 512
# With more independent recurrences than this, the chip is busy without reading the inputs twice.
_MAX_RECURRENCES = 8192


def in_chunks_if_affine(scan: Scan, body: Fused, target: Target) -> Runner:
    width = max(math.prod(scan.inputs[carry].shape) for carry in scan.carries)
    if 2 * width > _MAX_RECURRENCES:
        return body
    if chunking := find_chunking(scan):
        return Chunked(scan, chunking, body, target)
    split = split_off_flags(scan)
    if split and (first := find_chunking(split.first.scan)) and (rest := find_chunking(split.rest.scan)):
        return FlagsFirst(scan, split, (first, rest), body, target)
    return body


def _gains_from_chunks(scan: Scan, sizes: Sizes, operands: Sequence[Tensor]) -> bool:
    return sizes.steps >= MIN_STEPS and all(operands[i].numel() <= _MAX_RECURRENCES for i in scan.carries)


class Chunked:
    def __init__(self, scan: Scan, chunking: Chunking, body: Fused, target: Target) -> None:
        self._scan = scan
        self._entries = chunking.entries
        self._body = body
        self._summary = Fused(chunking.summary, target)
        self._link = Fused(chunking.link, target)
        self._repair = Fused(scan, target, gated=True)

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if _gains_from_chunks(self._scan, sizes, operands):
            self._run_chunks(sizes, [with_dense_rows(operand) for operand in operands], results)
        else:
            self._body(sizes, operands, results)

    def _run_chunks(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        scan, span = self._scan, math.isqrt(sizes.steps)
        chunks = sizes._replace(steps=math.ceil(sizes.steps / span))
        first = {carry: operands[carry] for carry in scan.carries}

        def for_each_chunk(like: Tensor) -> Tensor:
            return like.new_empty(chunks + like.shape[LEADING:])

        def starting_from(state: dict[int, Tensor]) -> list[Tensor]:
            return [state.get(index, operand) for index, operand in enumerate(operands)]

        zeros = {carry: value.new_zeros(value.shape) for carry, value in first.items()}
        identity = [
            torch.ones_like(zeros[row]) if row == column else zeros[row] for row, column in self._entries
        ]
        maps = [for_each_chunk(like) for like in (*first.values(), *identity)]
        self._summary.in_chunks(span, sizes, starting_from(zeros) + identity, maps)

        starts = {carry: for_each_chunk(value) for carry, value in first.items()}
        finals = [results[position] for position in scan.carries.values()]
        self._link(chunks, [*first.values(), *maps], [*finals, *starts.values()])

        parts = [
            x if role is Role.SEQUENCE else for_each_chunk(x)
            for (role, _), x in zip(scan.results, results, strict=True)
        ]
        self._body.in_chunks(span, sizes, starting_from(starts), parts)
        for (role, _), part, result in zip(scan.results, parts, results, strict=True):
            if role is Role.CARRY:
                result.copy_(part[:, -1:])
            elif role is Role.ROW:
                torch.sum(part, 1, keepdim=True, out=result)

        # A product over a whole chunk can overflow or vanish where no state does. The chunks then fail to
        # meet, and the plain loop runs after all. The device decides, so the host does not wait.
        ends = [parts[position] for position in scan.carries.values()]
        gaps = torch.stack(list(map(_has_gap, ends, starts.values(), maps)))
        self._repair(sizes, operands, [*results, gaps.any().view(1, 1, 1)])


class FlagsFirst:
    """Runs both halves of a `Split` in chunks, where that gains anything."""

    def __init__(
        self, scan: Scan, split: Split, chunkings: Sequence[Chunking], body: Fused, target: Target
    ) -> None:
        self._scan = scan
        self._split = split
        self._body = body
        self._first, self._rest = (
            Chunked(part.scan, chunking, Fused(part.scan, target), target)
            for part, chunking in zip((split.first, split.rest), chunkings, strict=True)
        )

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if not _gains_from_chunks(self._scan, sizes, operands):
            self._body(sizes, operands, results)
            return
        flags, first, rest = self._split
        finals = [self._scan.carries[flag] for flag in flags]
        history = {flag: operands[flag].new_empty(sizes + operands[flag].shape[LEADING:]) for flag in flags}
        self._first(
            sizes, [operands[i] for i in first.reads], [*(results[at] for at in finals), *history.values()]
        )
        others = [result for at, result in enumerate(results) if at not in finals]
        self._rest(sizes, [history.get(i, operands[i]) for i in rest.reads], others)


def _has_gap(ends: Tensor, starts: Tensor, offsets: Tensor) -> Tensor:
    """Whether a chunk starts further from the end of the one before than rounding explains."""
    ends, starts = ends[:, :-1], starts[:, 1:]
    if not ends.is_floating_point():
        return (ends != starts).any()
    limits = torch.finfo(ends.dtype)
    scale = ends.abs() + offsets.abs().nan_to_num(0, 0).amax(1, keepdim=True)
    is_close = (ends - starts).abs() < scale * math.sqrt(limits.eps) + limits.tiny
    return ~(is_close | (ends == starts) | (ends.isnan() & starts.isnan())).all()
