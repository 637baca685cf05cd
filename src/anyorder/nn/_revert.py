"""`revert`: undoes `convert` and `fuse`, and leaves every module and tensor the same object."""

import importlib
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from anyorder import _torch
from anyorder._functional.classes import change_class
from anyorder._functional.fuse import unfuse
from anyorder.nn._convert import FOR_SRU, FOR_TORCH, SRU_MODULE, Model
from anyorder.nn._convertible import Unsafe
from anyorder.nn._dnc import DNC
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._recurrent import Recurrent

_LAYERS = (*FOR_TORCH.values(), *FOR_SRU.values(), Recurrent, DNC)
STOCK: dict[type, type] = {ours: stock for stock, ours in FOR_TORCH.items()}


def revert(model: Model) -> Model:
    """Undoes `convert` and `fuse` in place, and returns `model`. It is for tools that match classes exactly.

    An RNN, GRU, LSTM or cell that was built from `anyorder.nn` becomes torch.nn's too, and so no longer takes
    `lengths=` or `reset=`. Modules and Parameters stay the same objects. A layer that has no stock class to
    return to is left as it is and named in a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    left: dict[str, str] = {}
    for name, module in model.named_modules():
        unfuse(module)
        try:
            _revert_module(module)
        except Unsafe as reason:
            if not any(not outer or name.startswith(f"{outer}.") for outer in left):
                left[name] = f"{name or 'the model'} ({type(module).__name__}), since {reason}"
    if left:
        warnings.warn("anyorder.revert left unchanged: " + "; ".join(left.values()), stacklevel=2)
    return model


def to_stock_class(module: nn.Module, cls: type) -> None:
    change_class(module, cls)
    if isinstance(module, nn.RNNBase):
        with torch.no_grad():  # A parametrised weight that held a graph could not be copied.
            _torch.relist_weights(module)


def _revert_module(module: Any) -> None:
    cls: Any = parametrize.type_before_parametrizations(module)
    if cls in STOCK or "_unconverted_class" in vars(cls):
        if module._opacus is not None and (module._opacus.forward or module._opacus.backward):
            raise Unsafe("Opacus has hooks on it")
        to_stock_class(module, STOCK.get(cls) or cls._unconverted_class)
        vars(module).pop("_opacus", None)
    elif cls in FOR_SRU.values() and "batch_first" not in vars(module):  # Ours are all built with one.
        try:
            change_class(module, getattr(importlib.import_module(SRU_MODULE), cls.__name__))
        except (ImportError, AttributeError) as error:
            raise Unsafe(f"the sru package has no such class here ({error})") from error
    elif issubclass(cls, _LAYERS):
        raise Unsafe(
            "it has no stock class"
            if cls.__module__ == "anyorder.nn"
            else "its class is derived from anyorder's"
        )
    if parametrize.type_before_parametrizations(module).__module__ == SRU_MODULE:
        norm: Any = getattr(module, "layer_norm", None)
        if isinstance(norm, LayerNorm):
            change_class(norm, nn.LayerNorm)
