"""Whether a module would compute the same with our class as with its own. If not, a check raises."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

# Ours calls these whenever the original does. Any other method of the original's may be one that it skips.
_STILL_CALLED = {
    "__init__",
    "__getstate__",
    "__repr__",
    "__setattr__",
    "__setstate__",
    "_apply",
    "_replicate_for_data_parallel",
    "extra_repr",
    "reset_parameters",
}


class Unsafe(Exception):
    """Why a recurrent module is left as it is."""


def check_methods(module: nn.Module, original: type) -> None:
    """No method that ours would skip is overridden, or patched on the module or on the original class."""
    cls = parametrize.type_before_parametrizations(module)
    owners = [base for base in original.__mro__ if base.__module__ == original.__module__]
    methods = {name for owner in owners for name, value in vars(owner).items() if inspect.isfunction(value)}
    for name in sorted({"forward", *methods} - _STILL_CALLED, key=lambda name: (name != "forward", name)):
        stock = getattr(original, name)
        found = vars(module).get(name, getattr(cls, name))
        if found is stock and getattr(stock, "__globals__", {}).get("__name__") == original.__module__:
            continue
        if name == "flatten_parameters" and _does_nothing(found):  # As weight dropout commonly has it.
            continue
        is_patched = name in vars(module) or found is stock
        raise Unsafe(f"its {name} has been replaced" if is_patched else f"it has its own {name}")


def check_names(module: nn.Module, original: type, ours: type) -> None:
    """The module uses none of the names that our class adds to the original's."""
    added = {name for name in set(dir(ours)) - set(dir(original)) if not name.startswith("__")}
    clashes = added.intersection(dir(module)) - {"_flat_weights"}
    if clashes:
        raise Unsafe(f"its attribute {min(clashes)} clashes with one of anyorder's")


def check_weights(layer: Any, holders: Iterable[nn.Module]) -> None:
    """torch.nn computes with the list `_flat_weights`, and ours with the attributes that it should mirror.

    `holders` are the layer and the modules around it, whose methods and hooks might put others in the list.
    """
    if layer._flat_weights_names != _usual_weight_names(layer):
        raise Unsafe("its _flat_weights_names are not the usual ones")
    if hasattr(type(layer), "_flat_weights") or not _list_mirrors_attributes(layer):
        raise Unsafe("its _flat_weights are not its parameters")
    for holder in holders:
        for function in _users_functions(holder):
            if "_flat_weights" in _names_in(function.__code__):
                raise Unsafe(f"{function.__qualname__} may change its _flat_weights")


def _usual_weight_names(layer: nn.RNNBase) -> list[str]:
    kinds = ["weight_ih", "weight_hh"]
    kinds += ["bias_ih", "bias_hh"] * bool(layer.bias) + ["weight_hr"] * bool(layer.proj_size)
    ends = ("", "_reverse") if layer.bidirectional else ("",)
    return [f"{kind}_l{depth}{end}" for depth in range(layer.num_layers) for end in ends for kind in kinds]


def _list_mirrors_attributes(layer: Any) -> bool:
    if parametrize.is_parametrized(layer):  # Such a weight is new at each call, so the list is rebuilt.
        return True
    # An entry that is merely stale is still the tensor that torch.nn last saw, and it would be refreshed.
    entries = zip(layer._flat_weights_names, layer._flat_weights, layer._flat_weight_refs, strict=False)
    return all(
        weight is getattr(layer, name, None) or (last_seen is not None and weight is last_seen())
        for name, weight, last_seen in entries
    )


def _users_functions(module: nn.Module) -> Iterator[Any]:
    """Its methods, patches and pre-hooks, and the methods of those that are objects."""
    hooks = list(module._forward_pre_hooks.values())
    classes = [cls for owner in (module, *hooks) for cls in type(owner).__mro__]
    members = [
        member
        for cls in classes
        if cls.__module__.partition(".")[0] not in ("torch", "anyorder")
        for member in vars(cls).values()
    ]
    for member in (*members, *vars(module).values(), *hooks):
        if isinstance(member, property):
            member = member.fset or member.fget
        elif isinstance(member, functools.partial):
            member = member.func
        if inspect.ismethod(member) or isinstance(member, (staticmethod, classmethod)):
            member = member.__func__
        while inspect.isfunction(member):
            yield member
            member = getattr(member, "__wrapped__", None)


def _names_in(code: CodeType) -> set[object]:
    """With its strings, which `setattr` takes, and the names in nested functions."""
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return {*code.co_names, *[text for text in code.co_consts if isinstance(text, str)]}.union(*nested)


def _does_nothing(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and not code.co_names and not code.co_freevars
