"""Refuses TorchScript as soon as it meets a layer, before it can fail in some obscure way."""

from typing import Any

from torch import nn

from anyorder._functional.tracers import (
    exporting_to_onnx,
    refuse_torchscript,
    set_forward_under_jit_trace,
    unscriptable,
)


def guard_against_torchscript(layer_class: type) -> None:
    if issubclass(layer_class, nn.Module):
        set_forward_under_jit_trace(unscriptable(layer_class), _traced_forward)


def _traced_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The older ONNX exporter traces too, and can have the layers and cells that torch.nn has."""
    if not (exporting_to_onnx() and isinstance(layer, (nn.RNNBase, nn.RNNCellBase))):
        refuse_torchscript()
    while len(args) > 2 and args[-1] is None:  # It passes even keyword-only defaults by position.
        args = args[:-1]
    if len(args) > 2:
        refuse_torchscript()
    return layer.forward(*args, **kwargs)
