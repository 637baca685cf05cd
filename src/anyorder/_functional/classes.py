"""Gives a module another class, and nothing else."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from anyorder import _torch


def change_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):
        # Parametrisations are properties of a class made for this module, whose base must be the real one.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def twin_of(module: nn.Module, cls: type | None = None) -> Any:
    """Shares the module's tensors, hooks and submodules, but none of the changes to its attributes."""
    twin = _torch.shallow_copy(module)
    if cls is not None:
        change_class(twin, cls)
    return twin
