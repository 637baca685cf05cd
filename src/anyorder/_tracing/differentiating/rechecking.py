"""PyTorch runs a Function's backward late. So what a fused one read must not have changed by then."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyorder import _torch
from anyorder._tracing.differentiating.comparing import are_equal
from anyorder._tracing.log import Replay
from anyorder._tracing.replaying.kinds import are_same


def has_changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"anyorder: {name}.backward reads something that has changed since the scan ran, which fused it as "
        "it then was. Make the change before the scan or after the backward, or pass the value to apply and "
        "keep it on ctx."
    )


def recheck(name: str, replay: Replay, roots: tuple[Any, ...], operands: list[Any]) -> Callable[[], None]:
    """For a launch with no recording. `replay` is the backward's own, and has just given `operands`."""
    versions = [_torch.version_of(x) if isinstance(x, Tensor) else None for x in operands]

    def is_unchanged(old: Any, version: int | None, new: Any) -> bool:
        if version is None:
            return are_same(old, new)
        return _torch.version_of(old) == version and (old is new or are_equal(old, new))

    def check() -> None:
        with _torch.without_autocast():
            now = replay(*roots)
        if now is None or not all(map(is_unchanged, operands, versions, now)):
            raise has_changed(name)

    return check
