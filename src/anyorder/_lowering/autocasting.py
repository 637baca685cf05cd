"""Applies a device's autocast to stand-ins, which are on the CPU whatever the step's device.

Each device has its own lists of ops to narrow and to widen, and casts only tensors that are on it. So the op
is called on shells that claim to be there, and what autocast then does to them is done to the stand-ins.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Autocast, mapped

Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_LAYERS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def under_autocast(autocast: Autocast, run: Run, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives `run` each call that autocast makes in place of this one: its casts, and then the op."""

    def enclose(stand_in: Tensor) -> Tensor:
        shell: _Shell = _torch.make_shell(_Shell, stand_in.shape, dtype=stand_in.dtype, device=autocast.kind)
        shell.stand_in = stand_in
        shell.run = lambda op, args, kwargs: _each(enclose, run(op, *_all(_opened, args, kwargs)))
        return shell

    args, kwargs = _all(enclose, args, kwargs)
    with torch.autocast(autocast.kind, autocast.dtype, cache_enabled=False):
        return _each(_opened, op(*args, **kwargs))


def dtype_within(autocast: Autocast, op: Any) -> torch.dtype | None:
    """For a composite that hands its tensors to an op which autocast lists, but our decomposition omits."""
    name, aten = op.overloadpacket.__name__, torch.ops.aten
    if name == "nll_loss_nd" or name.lstrip("_").startswith("upsample_"):
        inner = aten.nll_loss.default if name == "nll_loss_nd" else op.overloadpacket.default
        return torch.float32 if _torch.is_listed_by_autocast(inner, autocast.kind) else None
    if autocast.kind != "cuda" or name not in _LAYERS:
        return None
    # It is a loop of fused cells, or cuDNN's op, which is given float16 whatever autocast's dtype.
    if autocast.dtype is not torch.float16 and _torch.runs_cudnn_rnn(torch.device("cuda"), torch.float16):
        raise Unfusable(f"uses a layer of torch.nn under autocast to {autocast.dtype}", "use its cell")
    return autocast.dtype


def cast_all(args: Sequence[Any], dtype: torch.dtype) -> Any:
    return _each(lambda x: x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x, args)


class _Shell(Tensor):
    stand_in: Tensor
    run: Run
    __torch_function__ = _torch.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        shells: list[_Shell] = []
        mapped([args, *(kwargs or {}).values()], _Shell, shells.append)
        return shells[0].run(op, args, kwargs or {})


def _opened(tensor: Tensor) -> Tensor:
    return tensor.stand_in if isinstance(tensor, _Shell) else tensor


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    changed = mapped(value, Tensor, change)
    return tuple(changed) if type(value) is tuple else changed


def _all(change: Callable[[Tensor], Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return _each(change, args), {name: _each(change, value) for name, value in kwargs.items()}
