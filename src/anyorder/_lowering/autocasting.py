"""Applies a device's autocast to stand-ins, which are on the CPU whatever the step's device.

Each device has its own lists of ops to narrow and to widen, and casts only tensors that are on it. So the op
is called on shells that claim to be there, and what autocast then does to them is done to the stand-ins.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.tape import Autocast, mapped

Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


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
