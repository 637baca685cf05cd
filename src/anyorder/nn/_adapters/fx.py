"""Makes our layers leaves to `torch.fx`, as torch.nn's are."""

import functools

import torch.fx
from torch import nn


def make_leaves(layer_classes: list[type]) -> None:
    """A module has no way to say this itself: the tracer goes by the name of its package."""
    is_stock_leaf, leaves = torch.fx.Tracer.is_leaf_module, tuple(layer_classes)

    @functools.wraps(is_stock_leaf)
    def is_leaf_module(self: torch.fx.Tracer, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, leaves) or is_stock_leaf(self, m, module_qualified_name)

    torch.fx.Tracer.is_leaf_module = is_leaf_module  # type: ignore[method-assign]
