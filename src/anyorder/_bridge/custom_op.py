"""The kernels of the operator `anyorder::scan`. Importing this module registers them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._backends.warning import warn_once
from anyorder._bridge.anchoring import anchor_backward
from anyorder._bridge.capture import LIBRARY
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.execute import Call, execute_directly
from anyorder._bridge.explain import recorders
from anyorder._bridge.launch import run, run_as_asked
from anyorder._bridge.recompute import chunk_steps_in_force
from anyorder._bridge.version_1 import also_for_version_1
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Role, Scan
from anyorder._ir.text import parse

_parse = functools.lru_cache(maxsize=512)(parse)


def _differentiable(
    program: str, operands: Operands, extent: Sequence[int], order: int, saved: int
) -> list[Tensor]:
    """The eager path's Function. A custom op's own autograd would make forward mode silently zero."""
    call = _call(program, operands, extent, order, saved)
    if torch.is_grad_enabled():
        call.visible = len(call.scan.results)  # The caller gets them all, so none may be kept as its own.
    if _torch.is_recording():
        results = list(run(call, operands))
        anchor_backward(results)
        return results
    if saved and chunk_steps_in_force.get() is not None:
        warn_once(
            "anyorder.recompute has no effect on compiled code, whose graph fixes what is saved, so it saves "
            "no memory here"
        )
    return _laid_out(run_as_asked(call, operands), call.scan, operands)


def _plain(program: str, operands: Operands, extent: Sequence[int], order: int, saved: int) -> list[Tensor]:
    call = _call(program, operands, extent, order, saved)
    return _laid_out(execute_directly(call, operands), call.scan, operands)


def _fake(program: str, operands: Operands, extent: Sequence[int], order: int, saved: int) -> list[Tensor]:
    scan, (steps, batch, *groups) = _parse(program), extent
    model = next(operand for operand in operands if operand is not None)
    results = []
    kinds = zip(
        scan.result_shapes(steps, batch), scan.result_dtypes, _transposed(scan, operands), strict=True
    )
    for shape, dtype, transposed in kinds:
        result = model.new_empty((*groups, *shape), dtype=TORCH_DTYPES[dtype])
        results.append(torch.empty_like(result.mT.contiguous().mT) if transposed else result)
    return results


def _call(program: str, operands: Operands, extent: Sequence[int], order: int, saved: int) -> Call:
    scan = _parse(program)
    if len(operands) != len(scan.inputs) or all(operand is None for operand in operands):
        raise RuntimeError(f"operands: expected one for each of the scan's {len(scan.inputs)} inputs")
    if len(extent) not in (2, 3):
        raise RuntimeError(f"extent: expected [steps, batch] or [steps, batch, groups], got {extent}")
    return Call(scan, len(scan.results) - saved, Extent(*extent), order, forced_backend(), recorders.get())


def _transposed(scan: Scan, operands: Operands) -> list[bool]:
    """The results that have time innermost in memory. All others are contiguous.

    Compilers plan around the fake strides, so those may not depend on the backend. This rule is the one under
    which a scan of single numbers along a tensor's last axis copies nothing.
    """
    sequences = [operands[position] for position in scan.positions[Role.SEQUENCE]]
    follows = not any(node.shape for node in scan.nodes) and any(
        x is not None and x.stride(-2) == 1 and x.stride(-1) > 1 for x in sequences
    )
    return [follows and role is Role.SEQUENCE for role, _ in scan.results]


def _laid_out(results: Sequence[Tensor], scan: Scan, operands: Operands) -> list[Tensor]:
    def time_innermost(result: Tensor) -> Tensor:
        return result if result.mT.is_contiguous() else result.mT.contiguous().mT

    pairs = zip(results, _transposed(scan, operands), strict=True)
    return [time_innermost(result) if transposed else result.contiguous() for result, transposed in pairs]


LIBRARY.impl("scan", also_for_version_1(_plain), "CompositeExplicitAutograd")
LIBRARY.impl("scan", also_for_version_1(_differentiable), "Autograd")
# torch.func must meet the Function before it handles the operator, as it does in the eager path.
LIBRARY.impl("scan", also_for_version_1(_differentiable), _torch.TRANSFORMS_KEY)
torch.library.register_fake("anyorder::scan", also_for_version_1(_fake, is_fake=True), lib=LIBRARY)
