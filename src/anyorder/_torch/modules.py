"""What an `nn.Module` keeps to itself: its tables, its hooks, and the weight lists of `nn.RNNBase`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from anyorder._torch.names import needed, optional
from anyorder._torch.torchscript import tracing_state

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_shared = torch.nn.modules.module
for _kind in (*_HOOKS, "_buffer_registration_hooks", "_parameter_registration_hooks"):
    needed(f"torch.nn.modules.module._global{_kind}")
_CALL_IMPL = needed("torch.nn.Module._call_impl")
needed("torch.nn.Module._compiled_call_impl")

# The method that makes a replica for `DataParallel`.
REPLICATE = "_replicate_for_data_parallel"
# The live table of a module's own parameters, or else a copy.
parameters_of: Callable[[nn.Module], dict[str, Any]] = (
    operator.attrgetter("_parameters")
    if hasattr(nn.Module(), "_parameters")
    else lambda module: dict(module.named_parameters(recurse=False))
)
# Makes a torch.nn layer's list of weights anew.
relist_weights: Callable[[nn.RNNBase], None] = optional("torch.nn.RNNBase._init_flat_weights", lambda _: None)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    return any(getattr(module, kind, True) or getattr(_shared, f"_global{kind}", True) for kind in _HOOKS)


def calls_more_than_forward(module: nn.Module, members: Mapping[str, Any]) -> Any:
    """Like `has_hooks`, but runs none of the user's code. `members` are the attributes of its class."""
    state = object.__getattribute__(module, "__dict__")
    return (
        state.get("_forward_hooks", True)
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or _shared._global_forward_hooks
        or _shared._global_forward_pre_hooks
        or _shared._global_backward_hooks
        or _shared._global_backward_pre_hooks
        or state.get("_compiled_call_impl", members["_compiled_call_impl"]) is not None
        or "_call_impl" in state
        or getattr(members["_call_impl"], "__globals__", None) is not _shared.__dict__
        or tracing_state()
    )


def calls_only_forward(module: Any) -> bool:
    """The opposite, for fused code, which asks at every call. It is quicker, as it reads plain attributes."""
    try:
        return not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _shared._global_forward_hooks
            or _shared._global_forward_pre_hooks
            or _shared._global_backward_hooks
            or _shared._global_backward_pre_hooks
            or module._compiled_call_impl is not None
            or module._call_impl.__func__ is not _CALL_IMPL
            or tracing_state()
        )
    except AttributeError:
        return False


def has_registration_hooks() -> bool:
    """Whether anyone is told of each new parameter or buffer."""
    return bool(_shared._global_buffer_registration_hooks or _shared._global_parameter_registration_hooks)


def pre_hooks_of(module: nn.Module) -> list[Any]:
    return list(getattr(module, "_forward_pre_hooks", {}).values())


def weight_names_of(layer: nn.RNNBase) -> list[str]:
    return getattr(layer, "_flat_weights_names", None) or usual_weight_names(layer)


def usual_weight_names(layer: nn.RNNBase) -> list[str]:
    kinds = ["weight_ih", "weight_hh"]
    kinds += ["bias_ih", "bias_hh"] * bool(layer.bias) + ["weight_hr"] * bool(layer.proj_size)
    ends = ("", "_reverse") if layer.bidirectional else ("",)
    return [f"{kind}_l{depth}{end}" for depth in range(layer.num_layers) for end in ends for kind in kinds]


def listed_weights(layer: nn.RNNBase) -> list[tuple[str, Any, Any]]:
    """Each weight that torch.nn computes with, between its name and a weak reference to the last seen."""
    weights, references = getattr(layer, "_flat_weights", ()), getattr(layer, "_flat_weight_refs", ())
    return list(zip(weight_names_of(layer), weights, references, strict=False))


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live table of its submodules."""
    return module._modules


def shallow_copy(module: nn.Module) -> nn.Module:
    """It shares all but its attributes and its table of submodules."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin
