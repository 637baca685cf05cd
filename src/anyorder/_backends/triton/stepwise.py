"""A loop that does not fit in one program: library products and fused kernels at each step."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._backends.triton.fused import Sizes, Target, converted, with_dense_rows
from anyorder._backends.triton.plan import Plan
from anyorder._backends.triton.recordings import Recordings
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import ON_MATRICES
from anyorder._transforms.excerpts import one_step
from anyorder._transforms.schedule import schedule

# The steps in one CUDA graph, longest first. Any T is made of these and at most three steps launched singly.
WINDOWS = (16, 4)
# A step that moves more than this takes longer than its launches do, and its buffers would be large.
_MAX_RECORDED_STEP_BYTES = 16 * 2**20
# An estimate of the matrix whose product, at one step, gains more from half precision than two launches cost.
_LEAST_HALF_MATRIX = 2**20
# PyTorch picks among several libraries for these, and does not promise that a CUDA graph can hold the call.
_NOT_RECORDABLE = ON_MATRICES - {Op.BMM}


class Stepwise:
    def __init__(self, scan: Scan, target: Target) -> None:
        self._scan = scan
        self._toolchain = target.toolchain
        self._step = Plan(schedule(one_step(scan)), target._replace(half=None))
        self._rounded = dict.fromkeys(_large_matrices(scan), target.half) if target.half else {}
        self._can_record = _NOT_RECORDABLE.isdisjoint(node.op for node in scan.nodes)
        self.recordings = Recordings(scan, target.toolchain)
        self._lock = threading.Lock()

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        # A row total is written at each step like a sequence, and summed at the end.
        outputs = [
            result.new_empty(sizes + result.shape[len(sizes) :]) if role is Role.ROW else result
            for (role, _), result in zip(self._scan.results, results, strict=True)
        ]
        # Once for all the steps.
        operands = [converted(x, self._rounded.get(index, x.dtype)) for index, x in enumerate(operands)]
        with self._lock:
            self._run_windows(sizes, operands, outputs)
        for output, result in zip(outputs, results, strict=True):
            if output is not result:
                torch.sum(output, 1, keepdim=True, out=result)

    def _run_windows(self, sizes: Sizes, operands: list[Tensor], results: Sequence[Tensor]) -> None:
        scan, queue = self._scan, self._toolchain.queue()
        step_bytes = sum(tensor.nbytes // tensor.shape[1] for tensor in results)
        done = 0
        if self._can_record and queue is not None and step_bytes <= _MAX_RECORDED_STEP_BYTES:
            for length in WINDOWS:
                for repeat in range((sizes.steps - done) // length):
                    window = self._window(sizes, done, length, operands, results)
                    self._replay(queue, sizes._replace(steps=length), *window, is_first=not repeat)
                    for carry, position in scan.carries.items():
                        operands[carry] = results[position]
                    done += length
        if done < sizes.steps:
            rest = sizes._replace(steps=sizes.steps - done)
            self._run_steps(rest, *self._window(sizes, done, rest.steps, operands, results))

    def _window(
        self, sizes: Sizes, done: int, length: int, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The operands and results of the `length` steps that follow the first `done`."""
        scan = self._scan
        start = sizes.steps - done - length if scan.reverse else done
        return (
            [
                x.narrow(1, start, length) if role is Role.SEQUENCE else x
                for (role, _, _), x in zip(scan.inputs, operands, strict=True)
            ],
            [
                x if role is Role.CARRY else x.narrow(1, start, length)
                for (role, _), x in zip(scan.results, results, strict=True)
            ],
        )

    def _run_steps(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        scan, single = self._scan, sizes._replace(steps=1)
        operands = list(map(with_dense_rows, operands))
        for done in range(sizes.steps):
            reads, writes = self._window(sizes, done, 1, operands, results)
            # A step still reads the old state while it writes the new one, so the two never share memory.
            for carry, position in scan.carries.items():
                operands[carry] = writes[position] = torch.empty_like(results[position])
            self._step(single, reads, writes)
        for carry, position in scan.carries.items():
            results[position].copy_(operands[carry])

    def _replay(
        self, queue: int, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor], is_first: bool
    ) -> None:
        recording = self.recordings.get(queue, sizes, self._run_steps, operands, results)
        used = slice(sizes.groups), slice(None), slice(sizes.batch)
        for (role, _, _), buffer, operand in zip(
            self._scan.inputs, recording.operands, operands, strict=True
        ):
            if is_first or role in (Role.SEQUENCE, Role.CARRY):
                buffer[used].copy_(operand)
        recording.replay()
        for result, buffer in zip(results, recording.results, strict=True):
            result.copy_(buffer[used])


def _large_matrices(scan: Scan) -> list[int]:
    """The weights in float32 that are worth rounding, and that nothing reads but as a product's matrix."""
    read_otherwise = {term for result in scan.results for term in result.terms}
    for node in scan.nodes:
        read_otherwise.update(node.args[:1] if node.op is Op.MATMUL else node.args)
    return [
        index
        for index, (role, shape, dtype) in enumerate(scan.inputs)
        if role is Role.INVARIANT
        and dtype is DType.FLOAT32
        and math.prod(shape) >= _LEAST_HALF_MATRIX
        and index not in read_otherwise
    ]
