"""Ops whose higher derivatives PyTorch gets wrong, since its backward takes saved statistics for constants.

Where a step runs as ordinary PyTorch, each keeps its own value and takes the derivatives of its definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyorder._bridge import torch_private
from anyorder._frontend.lowering.decompositions import layers
from anyorder._frontend.lowering.operators import with_history
from anyorder._frontend.lowering.tape import mapped


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    shape = [normalized_shape] if isinstance(normalized_shape, int) else normalized_shape
    return layers.layer_norm(input, shape, weight, bias, eps)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return layers.group_norm(input, num_groups, weight, bias, eps)


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    mean, variance = (None, None) if training else (running_mean, running_var)
    return layers.batch_norm(input, weight, bias, mean, variance, training, momentum, eps, False)


def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return layers.group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_DEFINITIONS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((F.layer_norm, torch.layer_norm), _layer_norm),
    F.group_norm: _group_norm,
    torch.group_norm: layers.group_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch_private.weight_norm: _weight_norm,
}


def may_be_differentiated() -> bool:
    """Compiled code has first derivatives only, and those are right."""
    has_derivatives = torch.is_grad_enabled() or torch_private.forward_mode_active()
    return has_derivatives and not torch_private.is_recording()


def corrected(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    definition = _DEFINITIONS.get(function)
    if definition is None or not may_be_differentiated():
        return function(*args, **kwargs)
    constants = {name: mapped(value, Tensor, Tensor.detach) for name, value in kwargs.items()}
    value = function(*mapped(args, Tensor, Tensor.detach), **constants)
    return with_history(value, definition(*args, **kwargs))


class Correcting(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return corrected(function, args, kwargs or {})
