"""Sees through the wrappers that `fuse` makes, so that fused code pays nothing to call other fused code."""

from types import FunctionType, MethodType
from typing import Any

WRAPPERS = "anyorder._functional.wrappers"


class Wrapper:
    __slots__ = ("__dict__", "__weakref__", "__wrapped__")
    __wrapped__: Any


def is_wrapper(function: FunctionType) -> bool:
    """Each closes over the `function` that it calls, or the `name` of the method."""
    is_ours = function.__globals__.get("__name__") == WRAPPERS
    return is_ours and function.__code__.co_name in ("call_function", "call_method")


def unwrapped(callee: Any) -> Any:
    """What a wrapper calls. Anything else is returned as it is."""
    if issubclass(type(callee), Wrapper):
        return callee.__wrapped__
    function: Any = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType or not is_wrapper(function):
        return callee
    code = function.__code__
    variable = "name" if code.co_name == "call_method" else "function"
    held = function.__closure__[code.co_freevars.index(variable)].cell_contents  # type: ignore[index]
    if variable == "name":
        return callee if function is callee else method_in_class(callee.__self__, held)
    return held if function is callee else MethodType(held, callee.__self__)


def method_in_class(module: object, name: str) -> Any:
    """What the attribute would be, if the instance had none of that name."""
    cls = type(module)
    for base in cls.__mro__:
        member = base.__dict__.get(name)
        if member is not None:
            bind = getattr(type(member), "__get__", None)
            return member if bind is None else bind(member, module, cls)
    raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
