"""Compares a kernel with the eager backend on a small input, before it is trusted with real ones."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anyorder._backends.eager import EagerKernel
from anyorder._backends.kernel import TORCH_DTYPES, Extent, Kernel, Unsupported
from anyorder._backends.triton.toolchain import describe
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.schedule import Schedule
from anyorder._transforms.widening import widened

# Relative to a result's largest element: far above rounding, and far below what a wrong index or mask does.
_FLOAT64_TOLERANCE, _FLOAT32_TOLERANCE, _TF32_TOLERANCE = 1e-8, 2e-4, 2e-2
# An ill-conditioned body may be this many times further from float64 than the eager backend is.
_EAGER_ERRORS = 16
# Scales of the sample, tried in turn, and whether it has both signs. A root may need positive numbers, and a
# state that grows needs small ones.
_SAMPLES = ((1.0, True), (1.0, False), (0.5, True), (0.25, False), (0.02, False))
# A larger result has blown up. Near it float32 overflows or not, depending on the order of a sum.
_LARGEST = 1e12


def check_against_eager(
    kernel: Kernel, schedule: Schedule, tf32: bool, device: torch.device, extent: Extent
) -> None:
    """Raises Unsupported if the kernel fails or disagrees. The caller's random state is not touched."""
    generator = np.random.default_rng(0)  # PyTorch refuses to draw numbers under some of its transforms.
    scan = schedule.scan
    eager, in_float64 = EagerKernel(schedule), EagerKernel(dataclasses.replace(schedule, scan=widened(scan)))
    is_narrow = any(node.dtype is DType.FLOAT32 for node in scan.nodes)
    tolerance = _TF32_TOLERANCE if tf32 else _FLOAT32_TOLERANCE if is_narrow else _FLOAT64_TOLERANCE
    # Rounding can put a value on the other side of a kink, but hardly on two inputs running.
    for _ in range(2):
        for scale, signed in _SAMPLES:
            operands = [x.to(device) for x in _sample(scan, extent, generator, scale, signed)]
            exact = in_float64([x.double() if x.is_floating_point() else x for x in operands], extent)
            if all((result.abs() < _LARGEST).all() for result in exact if result.is_floating_point()):
                break
        try:
            results = kernel(operands, extent)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"a Triton kernel failed on its first use ({describe(error)})") from error
        if _agree(results, eager(operands, extent), exact, tolerance):
            return
    raise Unsupported("a Triton kernel disagreed with the eager backend on its first use; please report this")


def _sample(
    scan: Scan, extent: Extent, generator: np.random.Generator, scale: float, signed: bool
) -> list[Tensor]:
    """Small numbers and contracting matrices, so errors do not grow. What may be a mask gets a zero."""
    matrices = {node.args[1] for node in scan.nodes if node.op is Op.MATMUL}
    needs_definite = any(node.op in (Op.SOLVE, Op.CHOLESKY, Op.LOGDET) for node in scan.nodes)
    operands = []
    for index, (role, shape, dtype) in enumerate(scan.inputs):
        draws = torch.from_numpy(generator.random((2, *role.leading_axes(*extent[:2]), *shape)))
        values = 0.1 + 0.8 * draws[0]
        if signed:
            values = values.copysign(draws[1] - 0.5)
        if dtype is DType.BOOL:
            values = draws[0] < 0.7
        elif dtype is DType.INT64:
            values = values * 5  # So few that some are equal, and some zero.
        elif needs_definite and len(shape) > 1 and shape[-2] == shape[-1] > 1:
            values = values / shape[-1] + torch.eye(shape[-1], device=values.device)
        else:
            values = values * scale
        if role is Role.SEQUENCE and math.prod(shape) == 1:
            values[1, 0] = 0
        if index in matrices:
            values = values / max(shape[-2:]) ** (0.5 if signed else 1)
        operands.append(values.to(TORCH_DTYPES[dtype]))
    return operands


def _agree(
    results: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor], tolerance: float
) -> bool:
    for ours, theirs, truth in zip(results, eager, exact, strict=True):
        if not ours.is_floating_point():
            if ((ours != theirs) & (ours != truth)).any():
                return False
            continue
        finite = theirs.isfinite() & (truth.abs() < _LARGEST)
        error, eager_error, size = (
            x.where(finite, 0).abs().max() for x in (ours - truth, theirs - truth, truth)
        )
        # A result that is zero but for rounding has no size of its own to be judged by.
        if not error <= tolerance * size.clamp(min=0.1) + _EAGER_ERRORS * eager_error:
            return False
    return True
