"""Ops whose higher derivatives PyTorch gets wrong, since it takes saved statistics or factors for constants.

Where a step runs as ordinary PyTorch, each keeps its own value and takes the derivatives of its definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.decompositions import layers
from anyorder._lowering.operators import with_history
from anyorder._lowering.tape import mapped


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    shape = [normalized_shape] if isinstance(normalized_shape, int) else normalized_shape
    return layers.layer_norm(input, shape, weight, bias, eps)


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


def _weights_first(definition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The order of arguments in `torch`, as against `torch.nn.functional`."""

    def reordered(
        input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        kwargs.pop("cudnn_enabled", None)
        return definition(input, running_mean, running_var, weight, bias, *args[:3], **kwargs)

    return reordered


def _pivots(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A sign and the numbers whose product is the determinant."""
    permutation, _, upper = torch.linalg.lu(matrix)
    return permutation.detach().det(), upper.diagonal(dim1=-2, dim2=-1)


def _det(input: Any = None, A: Any = None) -> Tensor:
    sign, pivots = _pivots(A if input is None else input)
    return sign * pivots.prod(-1)


def _logdet(input: Tensor) -> Tensor:
    pivots = _pivots(input)[1]
    return (pivots if input.is_complex() else pivots.abs()).log().sum(-1)


def _slogdet(input: Any = None, A: Any = None) -> tuple[Tensor, Tensor]:
    sign, pivots = _pivots(A if input is None else input)
    return sign * pivots.sgn().prod(-1), pivots.abs().log().sum(-1)


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    factors, pivots = torch.linalg.lu_factor(A)
    solution: Tensor = torch.linalg.lu_solve(factors, pivots, B[..., None] if is_vector else B, left=left)
    return solution[..., 0] if is_vector else solution


def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    return torch.cholesky_solve(identity, input, upper)


def _spelled(definition: Callable[..., Any], *spellings: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(spellings, definition)


_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    **_spelled(_layer_norm, F.layer_norm, torch.layer_norm),
    F.batch_norm: _batch_norm,
    torch.batch_norm: _weights_first(_batch_norm),
    F.instance_norm: _instance_norm,
    torch.instance_norm: _weights_first(_instance_norm),
    _torch.weight_norm: _weight_norm,
}
# These are right as long as all derivatives are taken in reverse mode.
_IN_FORWARD_MODE: dict[Any, Callable[..., Any]] = {
    **_spelled(_det, torch.linalg.det, torch.det, Tensor.det),
    **_spelled(_logdet, torch.logdet, Tensor.logdet),
    **_spelled(_slogdet, torch.linalg.slogdet, torch.slogdet, Tensor.slogdet),
    **_spelled(_cholesky_inverse, torch.cholesky_inverse, Tensor.cholesky_inverse),
    torch.linalg.solve: _solve,
}


def may_be_differentiated() -> bool:
    """Compiled code has first derivatives only, and those are right."""
    has_derivatives = torch.is_grad_enabled() or _torch.forward_mode_active()
    return has_derivatives and not _torch.is_recording()


def corrected(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    definition = _DEFINITIONS.get(function)
    if definition is None and _torch.forward_mode_active():
        definition = _IN_FORWARD_MODE.get(function)
    if definition is None or "out" in kwargs or not may_be_differentiated():
        return function(*args, **kwargs)
    if _torch.checkpoint_region()[0] is not None:
        # The repeat may come after the loop, with no correction, and must find the same tensors saved.
        value = function(*args, **kwargs)
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return _joined(value, definition(*args, **kwargs))
    constants = {name: mapped(value, Tensor, Tensor.detach) for name, value in kwargs.items()}
    value = function(*mapped(args, Tensor, Tensor.detach), **constants)
    return _joined(value, definition(*args, **kwargs))


def _joined(value: Any, history: Any) -> Any:
    if isinstance(value, Tensor):
        # Gradients pass through a NaN, as they do in PyTorch's own op.
        return torch.where(
            value.isnan() & history.isnan(), history.to(value.dtype), with_history(value, history)
        )
    return type(value)(list(map(_joined, value, history)))


def _kernel(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: corrected(function, args, kwargs)


# Every spelling comes to one of these ops.
correcting = _torch.Overrides(
    {
        "layer_norm": _kernel(torch.layer_norm),
        "batch_norm": _kernel(torch.batch_norm),
        "instance_norm": _kernel(torch.instance_norm),
        "_weight_norm": _kernel(_torch.weight_norm),
        "linalg_det": _kernel(torch.linalg.det),
        "logdet": _kernel(torch.logdet),
        "linalg_slogdet": _kernel(torch.linalg.slogdet),
        "cholesky_inverse": _kernel(torch.cholesky_inverse),
        "linalg_solve": _kernel(torch.linalg.solve),
    }
).active
