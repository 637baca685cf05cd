"""`convert`: makes an existing model's recurrent modules ours, by changing nothing but their classes."""

import contextlib
import functools
import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from anyorder._functional.classes import change_class
from anyorder.nn._cells import GRUCell, LSTMCell, RNNCell
from anyorder.nn._convertible import Unsafe, check_methods, check_names, check_weights
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._layers import GRU, LSTM, RNN, mode_of
from anyorder.nn._native.route import move_into_blocks
from anyorder.nn._sru.sru import SRU, SRUCell
from anyorder.nn._sru.srupp import SRUpp, SRUppCell

Model = TypeVar("Model", bound=nn.Module)

FOR_TORCH: dict[type, type] = {
    nn.RNN: RNN,
    nn.GRU: GRU,
    nn.LSTM: LSTM,
    nn.RNNCell: RNNCell,
    nn.GRUCell: GRUCell,
    nn.LSTMCell: LSTMCell,
}
# The `sru` package's classes are known by name, since importing it needs a compiler.
SRU_MODULE = "sru.modules"
FOR_SRU: dict[str, type] = {ours.__name__: ours for ours in (SRU, SRUCell, SRUpp, SRUppCell)}
_OURS = (*FOR_TORCH.values(), *FOR_SRU.values())


def convert(model: Model) -> Model:
    """Swaps every stock recurrent layer and cell in `model` for anyorder's, in place, and returns `model`.

    It covers torch.nn's RNN, GRU, LSTM and their cells, and the `sru` package's modules. Every module and
    Parameter stays the same object, so optimisers, tied weights, hooks, parametrisations and modes are kept.
    A subclass keeps its own methods, and its `super().forward` becomes ours. A module that cannot be swapped
    safely is left as it is and named in a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    left = []
    holders = defaultdict(list)  # For each module: itself, and every module that contains it.
    for holder in model.modules():
        for module in holder.modules():
            holders[id(module)].append(holder)
    for name, module in model.named_modules():
        try:
            _convert_module(module, holders[id(module)])
        except Unsafe as reason:
            left.append(f"{name or 'the model'} ({type(module).__name__}), since {reason}")
    if left:
        warnings.warn("anyorder.convert left unchanged: " + "; ".join(left), stacklevel=2)
    return model


def _convert_module(module: nn.Module, holders: list[nn.Module]) -> None:
    if isinstance(module, _OURS):
        return
    replacement = _replacement(module, holders)
    if replacement is not None:
        change_class(module, replacement)
        vars(module).pop("_flat_weights", None)
        if isinstance(module, nn.RNNBase):
            move_into_blocks(module, mode_of(module), only_from_block=True)
    if replacement in (SRUCell, SRUppCell) or type(module).__module__ == SRU_MODULE:
        norm: Any = getattr(module, "layer_norm", None)
        is_stock = norm is not None and parametrize.type_before_parametrizations(norm) is nn.LayerNorm
        if is_stock and len(norm.normalized_shape) == 1:
            change_class(norm, LayerNorm)


def _replacement(module: nn.Module, holders: list[nn.Module]) -> type | None:
    """The class for a recurrent module, or None for any other module."""
    if isinstance(module, torch.jit.ScriptModule):
        if getattr(module, "original_name", None) in [ours.__name__ for ours in _OURS]:
            raise Unsafe("it is compiled TorchScript")
        return None
    cls: Any = parametrize.type_before_parametrizations(module)
    for base in cls.__mro__:
        if base in FOR_TORCH:
            check_methods(module, base, may_extend_forward=True)
            check_names(module, base, FOR_TORCH[base])
            if isinstance(module, nn.RNNBase):
                check_weights(module, holders)
            return FOR_TORCH[base] if cls is base else _fused_subclass(cls, FOR_TORCH[base])
        if base.__module__ == SRU_MODULE and base.__name__ in FOR_SRU:
            if cls is not base:
                raise Unsafe(f"it is a subclass of sru.{base.__name__}: derive it from anyorder.nn's instead")
            _check_sru_version(module, base.__name__)
            check_methods(module, base)
            check_names(module, base, FOR_SRU[base.__name__])
            if base.__name__ in ("SRU", "SRUpp"):
                _check_cells(module)
            return FOR_SRU[base.__name__]
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        raise Unsafe("it is none of the stock layers and cells")
    return None


def _check_cells(stack: nn.Module) -> None:
    """Our stack passes None for a state of zeros, which only our cells are known to take."""
    for cell in stack.get_submodule("rnn_lst").children():
        with contextlib.suppress(Unsafe):
            if isinstance(cell, _OURS) or _replacement(cell, []) is not None:
                continue
        raise Unsafe("one of its cells cannot be converted")


def _check_sru_version(module: nn.Module, name: str) -> None:
    if name in ("SRU", "SRUCell"):
        cells = module.get_submodule("rnn_lst").children() if name == "SRU" else [module]
        if not all(hasattr(cell, "custom_m") and hasattr(cell, "normalize_after") for cell in cells):
            raise Unsafe("its layout is not that of sru 2.6")


@functools.cache
def _fused_subclass(subclass: type, ours: type) -> type:
    """A user's subclass, with our class slipped in between it and torch's."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one is in no module.
        return restore_converted, (subclass, ours), module.__getstate__()

    # It still runs the user's code, which is trusted less than ours, and known by its module.
    members = {name: getattr(subclass, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "_unconverted_class": subclass}
    try:
        return type(subclass.__name__, (subclass, ours), members)
    except Exception as error:  # From its metaclass or `__init_subclass__`, which may raise anything.
        raise Unsafe(f"its class cannot be derived from ({error})") from error


def restore_converted(subclass: type, ours: type) -> nn.Module:
    return object.__new__(_fused_subclass(subclass, ours))
