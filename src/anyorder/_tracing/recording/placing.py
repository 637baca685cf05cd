"""Follows which values of a step on an accelerator the plain loop would have on the host.

A launch computes everything on one device. That does for a value that only passes through the host, such as
`loss.cpu().item()` or `torch.randn(n).to(h.device)`, but not for one that the step leaves there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.noise import is_draw
from anyorder._lowering.operators import choose
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Decomposed, mapped
from anyorder._tracing.recording.freezing import device_named

_GO_TO_THE_SECOND = {Tensor.to, Tensor.type_as}
# Their other arguments may be anywhere.
_STAY_WITH_THE_FIRST = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.copy_}
_TAKE_INDICES = {Tensor.__getitem__, Tensor.__setitem__}


def runs_on_host(function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> bool:
    """Whether the results of a call would be on the host. `device` is the step's, and is not the CPU."""
    if function is Tensor.cpu or (function is Tensor.type and isinstance(args[-1], str)):
        return True
    given = [*args, *kwargs.values()]
    for named in filter(None, map(device_named, given)):
        return named.type == "cpu"
    tensors: list[Tensor] = []
    mapped(given, Tensor, tensors.append)
    if not tensors:
        return torch.get_default_device().type == "cpu"
    if function in _GO_TO_THE_SECOND:
        return tensors[-1].is_cpu
    if function in _STAY_WITH_THE_FIRST or (function in _TAKE_INDICES and not tensors[0].is_cpu):
        return tensors[0].is_cpu
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if function is choose:  # It merges two branches, either of which may be taken.
        return bool(on_host)
    if len(on_host) < len(tensors) and any(tensor.ndim for tensor in on_host):
        raise Unfusable(f"uses a tensor on cpu beside a state on {device}", "move it before the loop")
    return len(on_host) == len(tensors)


def samples_as_the_cpu_does(call: Decomposed) -> bool:
    """Whether it is restated after the CPU's kernel. An accelerator's gives other numbers for a seed."""
    return call.name in ("bernoulli", "multinomial") and any(
        instruction.op is torch.ops.aten.uniform.default for instruction in call.instructions
    )


def check_dtypes(dtypes: set[torch.dtype], device: torch.device) -> None:
    if device.type == "mps" and dtypes & {torch.float64, torch.complex128}:
        raise Unfusable("needs float64, which MPS lacks")


def check_call(call: Decomposed, operands: Sequence[Any], is_on_host: bool, device: torch.device) -> None:
    """Refuses what the step's device would do otherwise than the host, or could not do."""
    if device.type == "mps":
        check_dtypes({spec.dtype for each in call.instructions for spec in each.results}, device)
        # `torch.norm` calls other ops there than for a stand-in, and autocast widens only some.
        if call.name in ("norm", "normalize") and call.autocast in [getattr(x, "dtype", 0) for x in operands]:
            raise Unfusable(f"uses {call.name} under the autocast of MPS", "use torch.linalg.vector_norm")
    draws = any(is_draw(instruction.op) for instruction in call.instructions)
    if is_on_host and draws and not any(isinstance(operand, torch.Generator) for operand in operands):
        raise Unfusable(f"samples on the CPU beside a state on {device}", "sample on the state's device")
