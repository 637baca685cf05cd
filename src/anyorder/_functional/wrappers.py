"""What stands between a caller and the code that it has given to `fuse`. Each costs one frame.

A step's watcher interprets this module as it does the user's code, whose attributes it reads and sets.
"""

import copy
import functools
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch

from anyorder._bridge.capture import exporting_to_onnx
from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH
from anyorder._loops.reach import has_loop
from anyorder._loops.resting import Rest, thread
from anyorder._loops.wrapped import Wrapper, method_in_class
from anyorder._torch import checkpoint_region
from anyorder._tracing.purity.decoding import UNKNOWN_PYTHON

_UNROLLED_IN_ONNX = (
    "ONNX export gets the loops under fuse as written, so the file holds every step and takes only the "
    "example's length (to keep the length free, write them with scan)"
)
# Special methods that concern the wrapper itself. An object's others are passed on.
_OWN = {
    *("__new__", "__init__", "__init_subclass__", "__class_getitem__", "__del__", "__get__", "__set__"),
    *("__call__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__set_name__"),
    *("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
}


class Fused(Wrapper):
    """A callable whose loops are fused. Its attributes are those of the callable that it wraps."""

    __slots__ = ("_as_method", "_rest")
    __dict__ = property(operator.attrgetter("__wrapped__.__dict__"))

    def __init__(self, target: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", target)
        object.__setattr__(
            self, "_as_method", fused_function(target) if type(target) is FunctionType else None
        )
        object.__setattr__(self, "_rest", Rest())
        for name in ("__module__", "__doc__"):  # This class has its own, so `__getattr__` is never asked.
            object.__setattr__(self, name, getattr(target, name, None))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _runs_as_written():
            return self.__wrapped__(*args, **kwargs)
        with _entering()(self.__wrapped__, self._rest, None, args, kwargs) as callee:
            return callee(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._as_method is None:
            return self
        return self._as_method if instance is None else self._as_method.__get__(instance, owner)

    def __set_name__(self, owner: type, name: str) -> None:
        """Dynamo follows `super()` only to a real function."""
        if self._as_method is not None:
            setattr(owner, name, self._as_method)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # The target's own would give a copy that is not fused.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("__module__", "__doc__"):
            object.__setattr__(self, name, value)
        if name != "__wrapped__":  # `functools.wraps` must not replace the code that runs.
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"anyorder.fuse({self.__wrapped__!r})"

    def __copy__(self) -> Any:
        return fused_callable(copy.copy(self.__wrapped__))

    def __reduce__(self) -> Any:
        """After `f = fuse(f)`, it is itself what a pickle finds by the function's name."""
        if _bearer_of_name(self.__wrapped__) is self:
            return self.__wrapped__.__qualname__
        return fused_callable, (self.__wrapped__,)

    def __prepare_scriptable__(self) -> Any:
        return self.__wrapped__


def fused_callable(target: Callable[..., Any]) -> Any:
    """Some tools take only a real function. One will do where it takes the target's place."""
    cls = type(target)
    if cls is FunctionType:
        is_decorated = "<" not in target.__qualname__ and _bearer_of_name(target) is not target
        if is_decorated or target.__code__.co_varnames[:1] == ("self",):
            return fused_function(target)
    is_object = any(type(vars(base).get("__call__")) is FunctionType for base in cls.__mro__)
    return (_wrapper_class(cls) if is_object else Fused)(target)


def _bearer_of_name(function: Callable[..., Any]) -> object:
    found: object = sys.modules.get(getattr(function, "__module__", ""))
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


def _wrapper_class(cls: type) -> type[Fused]:
    """Python looks for special methods in the class, and `isinstance` asks for `__class__`."""

    def passed_on(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self.__wrapped__, name)(*args)

    names = {name for base in cls.__mro__[:-1] for name, value in vars(base).items() if callable(value)}
    members: dict[str, Any] = {
        name: passed_on(name) for name in names - _OWN if name[:2] == name[-2:] == "__"
    }
    members["__class__"] = property(operator.attrgetter("__wrapped__.__class__"))
    return type(cls.__name__, (Fused,), {**members, "__slots__": (), "__module__": __name__})


def fused_function(function: Callable[..., Any]) -> Any:
    rest = Rest()

    def call_function(*args: Any, **kwargs: Any) -> Any:
        if _runs_as_written():
            return function(*args, **kwargs)
        with _entering()(function, rest, args and args[0], args, kwargs) as callee:
            return callee(*args, **kwargs)

    return _like(function, call_function)


def fused_method(name: str, like: FunctionType) -> Any:
    """It looks in the module's class at each call, since a class can be patched or swapped."""
    rest, loopless = Rest(), None if has_loop(like.__code__) else like

    def call_method(module: object, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(type(module), name)
        if _runs_as_written(function is loopless):
            return function(module, *args, **kwargs)
        with _entering()(method_in_class(module, name), rest, module, args, kwargs) as callee:
            return callee(*args, **kwargs)

    return _like(like, call_method)


def _like(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    wrapper.__code__ = wrapper.__code__.replace()  # Dynamo compiles one code object only a few times.
    return functools.update_wrapper(wrapper, function)


def _runs_as_written(rests_with_caller: bool = False) -> bool:
    """A compiler gets the code as written. So does the watcher of a step, which answers this itself."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if rests_with_caller and thread.is_resting and checkpoint_region()[0] is None:
        return True
    if torch.compiler.is_compiling():
        if exporting_to_onnx():
            report_plain_loop(_UNROLLED_IN_ONNX)
        return True
    if unknown := UNKNOWN_TORCH or UNKNOWN_PYTHON:
        report_plain_loop(unknown)
    return bool(unknown)


@functools.cache
def _entering() -> Callable[..., AbstractContextManager[Any]]:
    """Imported here, so that `import anyorder` does not wait for the front end."""
    from anyorder._loops.adapting import Entering

    return Entering
