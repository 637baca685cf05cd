"""The kernel that the bridge calls: it chooses how the loop runs, and guards the first use."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._backends.eager import EagerKernel
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._backends.triton.chunked import MIN_STEPS, Chunked, FlagsFirst, in_chunks_if_affine
from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.fused import Fused, Runner, Sizes, Target
from anyorder._backends.triton.guard import check_against_eager
from anyorder._backends.triton.lanes import is_left_to_pytorch, is_small_product, is_thin_product
from anyorder._backends.triton.parted import Parted
from anyorder._backends.triton.plan import Plan
from anyorder._backends.triton.rotation import Rotated, step_by_step
from anyorder._backends.triton.stepwise import WINDOWS, Stepwise
from anyorder._backends.triton.toolchain import Toolchain
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import downstream
from anyorder._transforms.products import expand_products
from anyorder._transforms.schedule import Schedule, schedule

# The smallest input that takes each kind of loop down all of its paths.
_PLAIN_TRIAL = Extent(steps=5, batch=5)
_WINDOWED_TRIAL = Extent(steps=sum(WINDOWS) + min(WINDOWS) + 1, batch=3)
_TRIALS = {
    **dict.fromkeys((Chunked, FlagsFirst), Extent(MIN_STEPS, batch=2)),
    **dict.fromkeys((Stepwise, Rotated), _WINDOWED_TRIAL),
}
_PRODUCTS = (Op.MATMUL, Op.OUTER, Op.BMM)


class TritonKernel:
    def __init__(self, given: Schedule, device: torch.device, toolchain: Toolchain, guarded: bool) -> None:
        self._schedule = given
        self._device = device
        self._toolchain = toolchain
        self._guarded = guarded
        self._may_use_tf32 = any(x.op in _PRODUCTS and x.dtype is DType.FLOAT32 for x in given.scan.nodes)
        self._half = getattr(torch, given.scan.half_products) if given.scan.half_products else None
        # Both are keyed by whether TF32 is allowed.
        self._plans: dict[bool, Plan] = {}
        self._trusted: set[bool] = set()
        self.plan()

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        tf32, plan = self._uses_tf32(), self.plan()
        with self._toolchain.selected(), self._without_autocast():
            if self._guarded and tf32 not in self._trusted:
                if self._toolchain.queue() is None:  # The comparison would break the caller's CUDA graph.
                    return EagerKernel(self._schedule)(operands, extent)
                # Half precision changes no kernel, and its rounding would hide a fault or pass for one.
                tried = _make_plan(self._schedule.scan, Target(self._toolchain, tf32)) if self._half else plan
                trial = _TRIALS.get(type(plan.loop), _PLAIN_TRIAL)
                check_against_eager(
                    functools.partial(self._run, tried), self._schedule, tf32, self._device, trial
                )
                self._trusted.add(tf32)
            if isinstance(plan.loop, (Stepwise, Rotated)):
                plan.loop.recordings.keep_for(operands)
            return self._run(plan, operands, extent)

    def plan(self) -> Plan:
        """Builds every kernel that any number of steps, rows or groups will need."""
        tf32 = self._uses_tf32()
        if tf32 not in self._plans:
            self._plans[tf32] = _make_plan(self._schedule.scan, Target(self._toolchain, tf32, self._half))
        return self._plans[tf32]

    def _uses_tf32(self) -> bool:
        return self._may_use_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def _without_autocast(self) -> contextlib.AbstractContextManager[object]:
        device = self._device.type
        return (
            torch.autocast(device, enabled=False)
            if torch.is_autocast_enabled(device)
            else contextlib.nullcontext()
        )

    def _run(self, plan: Plan, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        scan, sizes = self._schedule.scan, Sizes(extent.groups or 1, extent.steps, extent.batch)
        reads = []
        for (role, shape, dtype), operand in zip(scan.inputs, operands, strict=True):
            if operand is None:
                operand = torch.zeros(
                    sizes.leading_axes(Role.CARRY) + shape, dtype=TORCH_DTYPES[dtype], device=self._device
                )
            reads.append(operand.view(sizes.leading_axes(role) + shape))
        results = [
            torch.empty(extent.group_axis + shape, dtype=TORCH_DTYPES[dtype], device=self._device)
            for shape, dtype in zip(
                scan.result_shapes(extent.steps, extent.batch), scan.result_dtypes, strict=True
            )
        ]
        writes = [
            result.view(sizes.leading_axes(role) + scan.nodes[terms[0]].shape)
            for (role, terms), result in zip(scan.results, results, strict=True)
        ]
        plan(sizes, reads, writes)
        return results


def _make_plan(scan: Scan, target: Target) -> Plan:
    usual = schedule(expand_products(scan, is_small_product))
    nodes = [usual.scan.nodes[index] for index in downstream(usual.scan, usual.scan.carries)]
    has_matrix = any(sum(size > 1 for size in scan.inputs[carry].shape) > 1 for carry in scan.carries)
    if has_matrix and any(is_left_to_pytorch(usual.scan, node) for node in nodes):
        with contextlib.suppress(DoesNotFit):
            return Plan(schedule(expand_products(scan, is_thin_product)), target, Parted, sums_in_loop=True)
    return Plan(usual, target, _make_loop)


def _make_loop(scan: Scan, target: Target) -> Runner:
    try:
        body = Fused(scan, target)
    except DoesNotFit:
        return step_by_step(scan, target)
    with contextlib.suppress(DoesNotFit):
        return in_chunks_if_affine(scan, body, target)
    return body
