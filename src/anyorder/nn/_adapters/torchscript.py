"""Gives TorchScript a module of stock ops for each layer that has one, and refuses the others by name."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from anyorder._bridge.classes import twin_of
from anyorder._functional.fuse import unfuse
from anyorder._functional.tracers import (
    exporting_to_onnx,
    refuse_torchscript,
    script_a_copy,
    set_forward_under_jit_trace,
)
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._revert import STOCK, to_stock_class
from anyorder.nn._sru.scriptable import scriptable_twin
from anyorder.nn._sru.sru import SRU, SRUCell

_STOCK = {**STOCK, LayerNorm: nn.LayerNorm}
_SUPPORTED = (*_STOCK, SRU, SRUCell)


def adapt_to_torchscript(layer_classes: list[type]) -> None:
    for cls in (*layer_classes, LayerNorm):
        cls.__prepare_scriptable__ = _scriptable  # type: ignore[attr-defined]
        set_forward_under_jit_trace(cls, _traced_forward)
    script_a_copy(_copy_for_scripting)


def _scriptable(layer: nn.Module) -> nn.Module:
    name, cls = type(layer).__name__, parametrize.type_before_parametrizations(layer)
    ours: Any = next((base for base in cls.__mro__ if base in _SUPPORTED), None)  # type: ignore[attr-defined]
    if ours is None:
        refuse_torchscript(name)
    if getattr(layer.forward, "__func__", None) is not ours.forward:
        refuse_torchscript(f"{name}, which has its own forward")
    if ours not in _STOCK:
        return scriptable_twin(layer)  # type: ignore[no-any-return]
    twin: nn.Module = twin_of(layer)
    to_stock_class(twin, _STOCK[ours])
    return twin


def _copy_for_scripting(model: nn.Module) -> nn.Module:
    """Scripting puts each layer's twin into the module that holds it, which must not be the user's own."""
    copies: dict[int, nn.Module] = {}

    def copied(module: Any) -> Any:
        if module is None or not any(map(_is_ours, module.modules())):
            return module
        if id(module) not in copies:
            copy = copies[id(module)] = twin_of(module)
            unfuse(copy)
            copy._modules.update({name: copied(child) for name, child in module._modules.items()})
        return copies[id(module)]

    return copied(model)  # type: ignore[no-any-return]


def _is_ours(module: nn.Module) -> bool:
    cls = type(module)
    return getattr(cls, "__prepare_scriptable__", None) is _scriptable or hasattr(cls, "_unfused_class")


def _traced_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The older ONNX exporter traces too, and can have the layers and cells that torch.nn has."""
    if not isinstance(layer, tuple(STOCK) if exporting_to_onnx() else _SUPPORTED):
        refuse_torchscript(type(layer).__name__)
    if not exporting_to_onnx():
        return nn.Module._slow_forward(layer, *args, **kwargs)  # type: ignore[no-untyped-call]
    while len(args) > 2 and args[-1] is None:  # It passes even keyword-only defaults by position.
        args = args[:-1]
    if len(args) > 2:
        refuse_torchscript(f"{type(layer).__name__} with lengths= or reset=")
    return layer.forward(*args, **kwargs)
