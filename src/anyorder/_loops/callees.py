"""Finds, without running any code, what a dotted name calls, and whether that only computes on a tensor."""

import builtins
import inspect
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from anyorder._torch import calls_only_forward, children_of


def named(path: Sequence[str], variables: Mapping[str, Any], names: Mapping[str, Any]) -> Any:
    """None if only running code could tell. `names` are the globals."""
    first = path[0]
    found = variables[first] if first in variables else names.get(first, vars(builtins).get(first))
    for name in path[1:]:
        found = vars(found).get(name) if type(found) is ModuleType else _attribute(found, name)
    return found


def _attribute(owner: Any, name: str) -> Any:
    cls: Any = type(owner)
    if cls.__getattribute__ is not object.__getattribute__:
        return None
    member = inspect.getattr_static(owner, name, None)
    if member is None:
        has_children = issubclass(cls, nn.Module) and cls.__getattr__ is nn.Module.__getattr__
        return children_of(owner).get(name) if has_children else None
    if type(member) is staticmethod:
        return member.__func__
    if type(member) is FunctionType and name not in getattr(owner, "__dict__", ()):
        return MethodType(member, owner)
    return None if hasattr(type(member), "__get__") and type(member) is not FunctionType else member


def is_operator(name: str) -> bool:
    """Whether `torch` has a function of this name that changes no tensor."""
    is_public = not name.startswith("_") and not name.endswith("_")
    return is_public and type(vars(torch).get(name)) is BuiltinFunctionType


def is_einops(callee: Any) -> bool:
    """These take a tensor, or stack a list of them."""
    is_theirs = type(callee) is FunctionType and callee.__globals__.get("__name__") == "einops.einops"
    return is_theirs and callee.__name__ in ("rearrange", "reduce", "repeat")


def only_computes(callee: Any, arguments: int) -> bool:
    """Whether a call with so many positional arguments is PyTorch's own, and only reads them."""
    if type(callee) is FunctionType:
        code = callee.__code__
        is_functional = callee.__globals__ is vars(nn.functional) and not code.co_name.endswith("_")
        return (is_functional and "inplace" not in code.co_varnames[:arguments]) or is_einops(callee)
    if type(callee) is BuiltinFunctionType:
        name = callee.__name__
        return not name.endswith("_") and callee in (vars(torch).get(name), vars(nn.functional).get(name))
    return issubclass(type(callee), nn.Module) and _is_stock(callee)


def _is_stock(module: Any) -> bool:
    return module is None or (
        type(module).__module__.startswith("torch.nn.modules.")
        and calls_only_forward(module)
        and not getattr(module, "inplace", False)
        and not any(type(each) in (FunctionType, MethodType) for each in vars(module).values())
        and all(map(_is_stock, children_of(module).values()))
    )
