"""Gives TorchScript a module of stock ops for each layer that has one, and refuses the others by name."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from anyorder import _torch
from anyorder._bridge.capture import exporting_to_onnx, refuse_torchscript
from anyorder._functional.classes import change_class, twin_of
from anyorder._functional.fuse import unfuse
from anyorder._functional.fused_modules import is_fused
from anyorder._torch import script_in_place_of_models, set_forward_under_jit_trace
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._revert import STOCK, to_stock_class
from anyorder.nn._sru.scriptable import scriptable_twin
from anyorder.nn._sru.sru import SRU, SRUCell

_STOCK = {**STOCK, LayerNorm: nn.LayerNorm}
_SUPPORTED = (*_STOCK, SRU, SRUCell)


def adapt_to_torchscript(layer_classes: list[type]) -> None:
    ours = (*layer_classes, LayerNorm)
    for cls in ours:
        set_forward_under_jit_trace(cls, _traced_forward)
    script_in_place_of_models(functools.partial(_with_twins, ours))


def _with_twins(ours: tuple[type, ...], model: nn.Module) -> nn.Module:
    """Copies the modules on the way to each of ours, so that the user's own stay as they are."""
    twins: dict[int, Any] = {}

    def stand_in(module: Any) -> Any:
        is_compiled = isinstance(module, torch.jit.ScriptModule) and module is not model
        if module is None or is_compiled or id(module) in twins:
            return twins.get(id(module), module)
        twin = twins[id(module)] = module
        if isinstance(module, ours) or is_fused(module):
            twin = twin_of(module)
            unfuse(twin)
            twin = _scriptable(twin) if isinstance(twin, ours) else twin
        for name, child in _torch.children_of(module).items():
            if stand_in(child) is not child:
                twin = twin_of(module) if twin is module else twin
                _torch.children_of(twin)[name] = stand_in(child)
        twins[id(module)] = twin
        return twin

    return stand_in(model)  # type: ignore[no-any-return]


def _scriptable(layer: Any) -> Any:
    """It may change `layer`, which is a twin already."""
    name, cls = type(layer).__name__, parametrize.type_before_parametrizations(layer)
    ours: Any = next((base for base in cls.__mro__ if base in _SUPPORTED), None)
    if ours is None:
        refuse_torchscript(name)
    if getattr(layer.forward, "__func__", None) is not ours.forward:
        refuse_torchscript(f"{name}, which has its own forward")
    if ours in _STOCK:
        to_stock_class(layer, _STOCK[ours])
    else:
        layer = scriptable_twin(layer)
    if cls is not ours:
        change_class(layer, _with_additions(parametrize.type_before_parametrizations(layer), cls, ours))
    return layer


def _with_additions(scriptable: type, subclass: type, ours: type) -> type:
    """The model may call a method that a user's subclass has added, such as one that makes a first state."""
    members = {name: value for base in subclass.__mro__[::-1] for name, value in vars(base).items()}
    names = {*members} - {*dir(ours), *dir(scriptable), "_unconverted_class"}
    return type(subclass.__name__, (scriptable,), {name: members[name] for name in names})


def _traced_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The older ONNX exporter traces too, and can have the layers and cells that torch.nn has."""
    if not isinstance(layer, tuple(STOCK) if exporting_to_onnx() else _SUPPORTED):
        refuse_torchscript(type(layer).__name__)
    if not exporting_to_onnx():
        return _torch.stock_forward_under_jit_trace(layer, *args, **kwargs)
    while len(args) > 2 and args[-1] is None:  # It passes even keyword-only defaults by position.
        args = args[:-1]
    if len(args) > 2:
        refuse_torchscript(f"{type(layer).__name__} with lengths= or reset=")
    return layer.forward(*args, **kwargs)
