"""Runs a wide loop with the end of each step moved to the start of the next, where that saves a kernel."""

from collections.abc import Sequence

from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._backends.triton.fused import Runner, Sizes, Target
from anyorder._backends.triton.plan import Plan, needs_library
from anyorder._backends.triton.stepwise import Stepwise
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.rotation import Rotation, find_rotation
from anyorder._transforms.schedule import schedule


def step_by_step(scan: Scan, target: Target) -> Runner:
    calls = {index for index, node in enumerate(scan.nodes) if needs_library(scan, node)}
    rotation = find_rotation(scan, calls)
    return Stepwise(scan, target) if rotation is None else Rotated(rotation, target)


class Rotated:
    def __init__(self, rotation: Rotation, target: Target) -> None:
        self._rotation = rotation
        self._loop = Stepwise(rotation.loop, target)
        self.recordings = self._loop.recordings
        self._finish = Plan(schedule(rotation.tail.scan), target)

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        loop, tail, carried, delayed = self._rotation
        first = [
            results[0].new_zeros(sizes.leading_axes(Role.CARRY) + shape, dtype=TORCH_DTYPES[dtype])
            for _, shape, dtype in loop.inputs[len(operands) :]
        ]
        last = [tensor.new_empty(tensor.shape) for tensor in first]
        prompt = [result for at, result in enumerate(results) if at not in delayed]
        self._loop(sizes, [*operands, *first], [*prompt, *last])
        known = dict(enumerate(operands)) | dict(zip(carried, last[:-1], strict=True))
        self._finish(sizes._replace(steps=1), [known[i] for i in tail.reads], [results[at] for at in delayed])
