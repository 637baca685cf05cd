"""Keeps the CUDA graphs of a loop, and their buffers, for as long as a model that uses them lives."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.torch_ops import LEADING
from anyorder._backends.triton.fused import Runner, Sizes
from anyorder._backends.triton.toolchain import Toolchain, Work
from anyorder._ir.scan import Role, Scan

# `weight.data = ...` gives a parameter new memory at each update, which must not cost a recording each time.
_BRIEF_USES = 16


class Recording(NamedTuple):
    """A graph, and the buffers whose addresses it holds."""

    replay: Work
    operands: list[Tensor]
    results: list[Tensor]


class Recordings:
    """One graph serves a range of batch sizes. Rows never mix, so the spare ones may hold anything."""

    def __init__(self, scan: Scan, toolchain: Toolchain) -> None:
        self._scan = scan
        self._toolchain = toolchain
        self._graphs: dict[tuple[int, Sizes], Recording] = {}
        # By stream, groups and input. All batch sizes share them, as they are most of a wide loop's buffers.
        self._weights: dict[tuple[int, int, int], Tensor] = {}
        self._uses: Counter[int] = Counter()  # By the memory of each parameter that is still alive.
        self._last_was_brief = False

    def get(
        self, queue: int, sizes: Sizes, run: Runner, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> Recording:
        """Its buffers are like the tensors given, but may have more groups and rows."""
        sizes = Sizes(_rounded_up(sizes.groups), sizes.steps, _rounded_up(sizes.batch))
        if recording := self._graphs.get((queue, sizes)):
            return recording

        def buffer(like: Tensor, role: Role) -> Tensor:
            return like.new_zeros(sizes.leading_axes(role) + like.shape[LEADING:])

        with torch.inference_mode(False):  # Later calls write to what is made here, in any mode.
            reads = [buffer(x, port.role) for x, port in zip(operands, self._scan.inputs, strict=True)]
            for index, port in enumerate(self._scan.inputs):
                if port.role is Role.INVARIANT:
                    reads[index] = self._weights.setdefault((queue, sizes.groups, index), reads[index])
            writes = [
                buffer(x, Role.CARRY if role is Role.CARRY else Role.SEQUENCE)
                for x, (role, _) in zip(results, self._scan.results, strict=True)
            ]
            replay = self._toolchain.record(functools.partial(run, sizes, reads, writes))
        recording = self._graphs[queue, sizes] = Recording(replay, reads, writes)
        return recording

    def keep_for(self, operands: Iterable[Tensor | None]) -> None:
        """Everything goes with the last parameter that was ever among these.

        It is the memory that is watched, which also goes when a model leaves the device. A weak reference to
        the tensor would make `torch.utils.swap_tensors` refuse it.
        """
        for operand in operands:
            base = operand if operand is None or _torch.base_of(operand) is None else _torch.base_of(operand)
            if isinstance(base, torch.nn.Parameter):
                storage = base.untyped_storage()
                self._uses[id(storage)] += 1
                if self._uses[id(storage)] == 1:
                    weakref.finalize(storage, _disown, weakref.ref(self), id(storage)).atexit = False

    def disown(self, owner: int) -> None:
        """The collector may call this anywhere. Destroying a graph would spoil a capture in progress."""
        is_brief = self._uses.pop(owner, 0) < _BRIEF_USES
        if self._uses:
            return
        keeps_changing, self._last_was_brief = is_brief and self._last_was_brief, is_brief
        if not keeps_changing and self._toolchain.queue() is not None:
            self._graphs, self._weights = {}, {}


def _disown(reference: "weakref.ref[Recordings]", owner: int) -> None:
    if recordings := reference():
        recordings.disown(owner)


def _rounded_up(size: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16...: few enough sizes to keep all, with under a third of rows spare."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit
