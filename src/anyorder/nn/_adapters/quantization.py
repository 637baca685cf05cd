"""`torch.ao.quantization` takes only torch.nn's exact classes, and would pass over ours in silence."""

import warnings
from typing import Any

from torch import nn


def warn_when_passed_over(*classes: type[nn.Module]) -> None:
    for cls in classes:
        _warn_when_passed_over(cls)


def _warn_when_passed_over(cls: Any) -> None:
    """Quantisation begins by giving every module a `qconfig`."""

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if name == "qconfig":
            warnings.warn(
                f"anyorder.nn.{cls.__name__} is not quantised, since PyTorch takes only its own "
                f"{cls.__name__} (to quantise it, call anyorder.revert on the model first)",
                stacklevel=1,
            )
        super(cls, module).__setattr__(name, value)

    cls.__setattr__ = __setattr__
