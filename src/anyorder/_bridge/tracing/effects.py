"""Notices a step's draws and in-place changes where tensors have no values for `Surroundings` to compare."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge import torch_private
from anyorder._bridge.tracing.symbols import Unfusable


class EffectWatch(torch_private.DispatchMode):
    """Sees only the ops that involve no proxy. A trace would keep one run of those for every step."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        changed = torch_private.changed_by(func, args, kwargs or {})
        if not all(any(tensor is own for own in self._made) for tensor in changed):
            if torch.compiler.is_exporting():  # The op is in the exported graph already.
                raise CannotUndo(
                    "the step changes a tensor outside itself in place, so it cannot be exported"
                )
            raise Unfusable("changes something outside itself each time it runs")
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unfusable("draws random numbers of its own each time it runs")
        if isinstance(result, Tensor) and not changed and not func.is_view:
            self._made.append(result)
        return result


class CannotUndo(RuntimeError):
    """Tracing has left a mark that would make the plain loop wrong too."""
