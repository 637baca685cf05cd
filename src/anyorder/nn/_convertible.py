"""Whether a module would compute the same with our class as with its own. If not, a check raises."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from anyorder import _torch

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


def check_methods(module: nn.Module, original: type, may_extend_forward: bool = False) -> None:
    """No method that ours would skip is overridden, or patched on the module or on the original class."""
    cls = parametrize.type_before_parametrizations(module)
    own = dict(vars(module))  # Without the methods that `fuse` has put there.
    owners = [base for base in original.__mro__ if base.__module__ == original.__module__]
    methods = {name for owner in owners for name, value in vars(owner).items() if inspect.isfunction(value)}
    for name in sorted({"forward", *methods} - _STILL_CALLED, key=lambda name: (name != "forward", name)):
        stock = getattr(original, name)
        found = own.get(name, getattr(cls, name))
        if name == "forward" and may_extend_forward and name not in own and found is not stock:
            _check_extends_forward(cls, original)
            found = stock
        if found is stock and getattr(stock, "__globals__", {}).get("__name__") == original.__module__:
            continue
        if name == "flatten_parameters" and _does_nothing(found):  # As weight dropout commonly has it.
            continue
        is_patched = name in own or found is stock
        raise Unsafe(f"its {name} has been replaced" if is_patched else f"it has its own {name}")


def _check_extends_forward(cls: type, original: type) -> None:
    """Our class comes just before the original, so `super().forward` is the one way that leads to it."""
    for base in cls.__mro__[: cls.__mro__.index(original)]:
        members = {
            name: [*_functions_of(member)] for name, member in vars(base).items() if name != "__init__"
        }
        calls_super = [f for group in members.values() for f in group if "super" in _names_in(f.__code__)]
        if "forward" in members and not any("forward" in _names_in(f.__code__) for f in calls_super):
            raise Unsafe("it has its own forward, which does not call super().forward")
        for function in calls_super:
            if _asks_for_a_class(function.__code__):  # `super(type(self), self)` would start one class early.
                raise Unsafe(f"{function.__qualname__} may give super() the module's exact class")


def _asks_for_a_class(code: CodeType) -> bool:
    return any(
        (step.opname, step.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"))
        for step in dis.get_instructions(code)
    ) or any(_asks_for_a_class(inner) for inner in code.co_consts if isinstance(inner, CodeType))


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
    if _torch.weight_names_of(layer) != _torch.usual_weight_names(layer):
        raise Unsafe("its _flat_weights_names are not the usual ones")
    if hasattr(type(layer), "_flat_weights") or not _list_mirrors_attributes(layer):
        raise Unsafe("its _flat_weights are not its parameters")
    for holder in holders:
        for function in _users_functions(holder):
            if "_flat_weights" in _names_in(function.__code__):
                raise Unsafe(f"{function.__qualname__} may change its _flat_weights")


def _list_mirrors_attributes(layer: Any) -> bool:
    if parametrize.is_parametrized(layer):  # Such a weight is new at each call, so the list is rebuilt.
        return True
    # An entry that is merely stale is still the tensor that torch.nn last saw, and it would be refreshed.
    return all(
        weight is getattr(layer, name, None) or (last_seen is not None and weight is last_seen())
        for name, weight, last_seen in _torch.listed_weights(layer)
    )


def _users_functions(module: nn.Module) -> Iterator[Any]:
    """Its methods, patches and pre-hooks, the methods of those that are objects, and their helpers."""
    hooks = _torch.pre_hooks_of(module)
    classes = [cls for owner in (module, *hooks) for cls in type(owner).__mro__]
    members = [member for cls in classes if _is_users(cls) for member in vars(cls).values()]
    pending = [f for member in (*members, *vars(module).values(), *hooks) for f in _functions_of(member)]
    seen = set()
    while pending:
        function = pending.pop(0)
        if function not in seen:
            seen.add(function)
            yield function
            named = [function.__globals__.get(name) for name in _names_in(function.__code__)]
            pending += [helper for value in named for helper in _functions_of(value) if _is_users(helper)]


def _is_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in ("torch", "anyorder")


def _functions_of(member: Any) -> Iterator[Any]:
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
