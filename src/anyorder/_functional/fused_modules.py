"""Fuses a module and leaves its class alone: the fused methods are attributes of the instance.

Those are bound to this one module, so no copy of its attributes may get them. A copy that is made in one of
the ways that Python and PyTorch define gets its own, and any other runs as written.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from anyorder._functional.wrappers import fused_callable, fused_function, fused_method
from anyorder._loops.reach import has_loop, may_reach_loop
from anyorder._loops.wrapped import unwrapped
from anyorder._torch import REPLICATE, is_third_party


class _Attributes(dict[str, Any]):
    """A fused module's `__dict__`. Python finds our entries in it, but they are neither listed nor copied."""

    __slots__ = ("ours",)
    ours: dict[str, Any]

    def __iter__(self) -> Iterator[str]:
        ours = self.ours
        return iter([name for name, value in dict.items(self) if name not in ours or ours[name] is not value])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())

    keys, values, items, __eq__ = Mapping.keys, Mapping.values, Mapping.items, Mapping.__eq__  # type: ignore[assignment]


def is_fused(module: object) -> bool:
    return type(module.__dict__) is _Attributes


def needs_adopting(child: nn.Module) -> bool:
    """Fused code finds any child's loops. This is for a child that other code calls, and it has a price."""
    return any(map(is_third_party, _classes_of(child))) and may_reach_loop(child, _methods_of(child))


def adopt(module: nn.Module, is_replica: bool = False) -> nn.Module:
    """`DataParallel` makes its replicas at each call, so they must not wait for the cycle collector."""
    if is_fused(module):
        return module
    attributes, cls = _Attributes(vars(module)), type(module)
    if "forward" in attributes and unwrapped(attributes["forward"]) is attributes["forward"]:
        attributes["forward"] = fused_callable(attributes["forward"])  # A patch, which hides the class's.
    functions = {name: fused_method(name, method) for name, method in _methods_of(module).items()}
    functions |= {"__reduce_ex__": _reduce, REPLICATE: _replicate}
    functions |= {"__deepcopy__": _deepcopy} if hasattr(cls, "__deepcopy__") else {}
    bind = _bind_weakly if is_replica else MethodType
    attributes.ours = {name: bind(each, module) for name, each in functions.items() if name not in attributes}
    attributes.update(attributes.ours)
    object.__setattr__(module, "__dict__", attributes)
    _open_own_call(module)
    return module


def release(module: nn.Module) -> None:
    if is_fused(module):
        object.__setattr__(module, "__dict__", dict(vars(module)))


def restore_fused(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    return adopt(make(*args))


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced = type(module).__reduce_ex__(module, max(protocol, 2))
    return reduced if isinstance(reduced, str) else (restore_fused, reduced[:2], *reduced[2:])


def _deepcopy(module: Any, memo: dict[int, Any]) -> nn.Module:
    own = getattr(type(module), "__deepcopy__", None)
    if own is None:  # It went with the module's last parametrisation.
        del vars(module)["__deepcopy__"]
        return copy.deepcopy(module, memo)  # type: ignore[no-any-return]
    return adopt(own(module, memo))


def _replicate(module: nn.Module) -> nn.Module:
    return adopt(getattr(type(module), REPLICATE)(module), is_replica=True)


def _bind_weakly(function: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    reference = weakref.ref(module)
    return lambda *args, **kwargs: function(reference(), *args, **kwargs)


def _classes_of(module: nn.Module) -> list[type]:
    return [cls for cls in type(module).__mro__ if issubclass(cls, nn.Module)]


def _methods_of(module: nn.Module) -> dict[str, FunctionType]:
    """`forward`, and the public methods of the classes in its file."""
    bases = type(module).__mro__
    home = next((cls.__module__ for cls in _classes_of(module) if is_third_party(cls)), None)
    members = {name: value for base in bases[::-1] for name, value in vars(base).items()}
    names = {name for base in bases if base.__module__ == home for name in vars(base)}
    names = {name for name in names if not name.startswith("_") and not hasattr(nn.Module, name)}
    return {name: members[name] for name in ("forward", *names) if type(members[name]) is FunctionType}


class _OwnCall:
    """Python takes `__call__` from the class alone. This gives it out unchanged, but to fused modules."""

    def __init__(self, function: FunctionType) -> None:
        self.__func__, self._fused = function, fused_function(function)

    def __get__(self, module: object, owner: type | None = None) -> Any:
        if module is None:
            return self.__func__
        return (self._fused if is_fused(module) else self.__func__).__get__(module, owner)


def _open_own_call(module: nn.Module) -> None:
    """Most classes that define `__call__` only lead on to `forward`, and are left alone."""
    cls = next(base for base in type(module).__mro__ if "__call__" in vars(base))
    call = vars(cls)["__call__"]
    is_users_function = type(call) is FunctionType and is_third_party(cls)
    if is_users_function and (has_loop(call.__code__) or type(module).forward is nn.Module.forward):
        cls.__call__ = _OwnCall(call)  # type: ignore[assignment, method-assign]
