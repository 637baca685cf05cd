"""What the layers need to run by PyTorch's own op: when they may, and the means."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from anyorder import _torch
from anyorder._bridge.checkpointing import as_first_run
from anyorder._bridge.choice import NATIVE, chosen_backend
from anyorder._bridge.native import Routes, needs_backward, run_natively
from anyorder._bridge.promotion import common_dtype
from anyorder._bridge.recompute import chunk_steps_in_force
from anyorder._torch import copy_each, flatten_for_cudnn, runs_cudnn_rnn, undisturbed

__all__ = [
    "Routes",
    "are_plain",
    "common_dtype",
    "copy_each",
    "flatten_for_cudnn",
    "is_native",
    "may_be_native",
    "run_natively",
    "runs_cudnn_rnn",
    "undisturbed",
]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def may_be_native(x: Tensor) -> bool:
    """A quick no for the CPU. A checkpoint may be repeating a call that was made under `backend`."""
    return not torch.compiler.is_dynamo_compiling() and (
        not x.is_cpu or chosen_backend() == NATIVE or _torch.checkpoint_region()[0] is not None
    )


def is_native(tensors: Sequence[Tensor], op_can_run: Callable[[], bool]) -> bool:
    """Decides one call's route. The first tensor is its input."""
    return as_first_run(_is_asked_for(tensors[0]) and not _needs_scans(tensors) and op_can_run())


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Real tensors of a dtype that the op has. Tracers and subclasses are shown a scan."""
    is_traced = _torch.is_recording() or torch.compiler.is_compiling()
    return not is_traced and all(type(x) in (Tensor, nn.Parameter) and x.dtype in _DTYPES for x in tensors)


def _is_asked_for(x: Tensor) -> bool:
    chosen = chosen_backend()
    return not x.is_meta and (chosen == NATIVE or (chosen is None and not x.is_cpu))


def _needs_scans(tensors: Sequence[Tensor]) -> bool:
    if _torch.transforms_active() or _torch.forward_mode_active() or not are_plain(tensors):
        return True
    return chunk_steps_in_force.get() is not None and needs_backward(tensors)
