"""Runs the scans in programs that release 0.1.0 exported, as scans of the current format."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder._backends.eager import EagerKernel
from anyorder._backends.kernel import Extent
from anyorder._bridge.choice import forced_backend, report_fallback
from anyorder._bridge.vetting import Operands
from anyorder._ir.ops import DType
from anyorder._ir.text import parse, to_text
from anyorder._ir.text_v1 import is_version_1, parse_version_1
from anyorder._transforms.hazards import tracking_absence
from anyorder._transforms.schedule import schedule

OperatorKernel = Callable[[str, Operands, Sequence[int], int, int], list[Tensor]]


def also_for_version_1(kernel: OperatorKernel, is_fake: bool = False) -> Callable[..., list[Tensor]]:
    def run(
        program: str, operands: Operands, extent: Sequence[int], order: int = 0, saved: int = 0
    ) -> list[Tensor]:
        if not is_version_1(program):
            return kernel(program, operands, extent, order, saved)
        dtypes = {operand.dtype for operand in operands if operand is not None}
        dtype = next(iter(dtypes), torch.bool)
        if len(dtypes) != 1 or not (dtype.is_floating_point or dtype.is_complex):
            raise RuntimeError(f"operands: expected one floating-point dtype, got {sorted(map(str, dtypes))}")
        program, mask = _migrated(program, dtype in (torch.float64, torch.complex128))
        if mask is not None and mask < len(operands) and (live := operands[mask]) is not None:
            operands = [*operands, live != 0]
        if dtype.is_complex and not is_fake:
            return _with_operators(program, operands, Extent(*extent), dtype)
        return [result.to(dtype) for result in kernel(program, operands, extent, order, saved)]

    return run


@functools.lru_cache(maxsize=512)
def _migrated(program: str, is_double: bool) -> tuple[str, int | None]:
    scan, mask = parse_version_1(program, DType.FLOAT64 if is_double else DType.FLOAT32)
    return to_text(tracking_absence(scan)), mask


def _with_operators(program: str, operands: Operands, extent: Extent, dtype: torch.dtype) -> list[Tensor]:
    """That release gave complex layers to the eager backend too. Autograd follows its operators."""
    report_fallback(
        f"this program stores a scan of {dtype}: export it again",
        "the eager backend",
        None if forced_backend() == "eager" else forced_backend(),
    )
    scan, model = parse(program), next(operand for operand in operands if operand is not None)
    filled = [
        model.new_zeros((*extent.group_axis, extent.batch, *port.shape)) if operand is None else operand
        for operand, port in zip(operands, scan.inputs, strict=True)
    ]
    return [result.to(dtype) for result in EagerKernel(schedule(scan))(filled, extent)]
