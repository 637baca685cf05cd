"""`fuse`: makes kernels of the loops of a function or a module, as they are written."""

import dis
import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
from torch.nn.utils import parametrize

from anyorder._bridge.capture import exporting_to_onnx
from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH
from anyorder._functional.classes import change_class
from anyorder._tracing.purity.decoding import UNKNOWN_PYTHON
from anyorder._tracing.trees import describe

T = TypeVar("T")

_WRAPPERS: weakref.WeakSet[Any] = weakref.WeakSet()
_UNROLLED_IN_ONNX = (
    "ONNX export gets the loops under fuse as written, so the file holds every step and takes only the "
    "example's length (to keep the length free, write them with scan)"
)


def fuse(target: T) -> T:
    """Makes each `for` loop over time in a function, a method or a module one kernel, at every order.

    The loops in the functions and modules that it calls are fused too. Arguments, results, gradients and
    Python state are those of the code as written. A loop that cannot be proved equal runs as written, with
    one `FallbackWarning` that gives the line and a remedy. `explain` lists what became of each loop.

    Args:
        target: A function or a method, for which a wrapper is returned, or a module, which is changed in
            place and returned. The module keeps its `state_dict`, and can be copied and pickled.
    """
    if isinstance(target, torch.nn.Module):
        for module in target.modules():
            if module is target or _has_loops(_class_of(module)):
                _adopt(module)
        return target
    if isinstance(target, MethodType) or _is_patch(target):
        return cast(T, _as_patch(target))
    if isinstance(target, (staticmethod, classmethod)):
        return cast(T, type(target)(fuse(target.__func__)))
    if isinstance(target, type) or not callable(target):
        got = f"the class {target.__name__}" if isinstance(target, type) else describe(target)
        raise TypeError(f"target: expected a function, a method or an instance of nn.Module, got {got}")
    return cast(T, _wrapped(target))


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    if type(function) is FunctionType and function in _WRAPPERS:
        return function

    def fused(*args: Any, **kwargs: Any) -> Any:
        return _call(function, *args, **kwargs)

    _WRAPPERS.add(functools.update_wrapper(fused, function))
    return fused


def _as_patch(method: Any) -> Any:
    """It is copied and pickled with its object. A bound method would be pickled by name, and load unfused."""
    if _is_patch(method):
        return method
    names = ("__module__", "__name__", "__qualname__", "__doc__")
    return functools.update_wrapper(functools.partial(_call, method), method, names)


def _is_patch(value: Any) -> bool:
    return type(value) is functools.partial and value.func is _call and len(value.args) == 1


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function."""
    if torch.compiler.is_compiling():  # A compiler gets the code as written.
        if not torch.compiler.is_dynamo_compiling() and exporting_to_onnx():
            report_plain_loop(_UNROLLED_IN_ONNX)
        return function(*args, **kwargs)
    if unknown := UNKNOWN_TORCH or UNKNOWN_PYTHON:
        report_plain_loop(unknown)
        return function(*args, **kwargs)
    # Imported here, so that `import anyorder` does not wait for it.
    from anyorder._loops.adapting import call_fused

    return call_fused(function, True, *args, **kwargs)


def _own_methods(cls: type) -> dict[str, FunctionType]:
    """`forward`, a `__call__` of its own, and the public methods of the classes in its file."""
    names = {name for base in cls.__mro__ if base.__module__ == cls.__module__ for name in vars(base)}
    members = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    names = {name for name in names if not name.startswith("_") and not hasattr(torch.nn.Module, name)}
    names |= {"__call__"} if members["__call__"] is not vars(torch.nn.Module)["__call__"] else set()
    return {name: members[name] for name in ("forward", *names) if type(members[name]) is FunctionType}


def _has_loops(cls: type) -> bool:
    is_stock = cls.__module__.partition(".")[0] in ("torch", "anyorder")
    codes = [method.__code__.co_code[::2] for method in _own_methods(cls).values()]
    return not is_stock and any(dis.opmap["FOR_ITER"] in code for code in codes)


def _adopt(module: torch.nn.Module) -> None:
    """A subclass, and no attribute that holds the module: a copy must run on its own parameters."""
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("target: expected a module that runs as Python, got a TorchScript one")
    if "_unfused_class" not in vars(_class_of(module)):
        change_class(module, _fused_class(_class_of(module)))
        if "forward" in vars(module):  # A patch, which hides the class's.
            module.forward = _as_patch(module.forward)


def unfuse(module: torch.nn.Module) -> None:
    if "_unfused_class" in vars(_class_of(module)):
        change_class(module, vars(_class_of(module))["_unfused_class"])
    patches = {name: value.args[0] for name, value in vars(module).items() if _is_patch(value)}
    vars(module).update(patches)


def _class_of(module: torch.nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


class _Unannounced(torch.nn.Module):
    """Comes first among the bases, so that no registry of the model's subclasses hears of ours."""

    def __init_subclass__(cls) -> None:
        pass


@functools.cache
def _fused_class(cls: type) -> type[torch.nn.Module]:
    def __reduce_ex__(module: Any, protocol: Any) -> Any:
        make, args, *rest = super(fused, module).__reduce_ex__(max(protocol, 2))
        return _restored, (make, tuple([cls if arg is fused else arg for arg in args])), *rest

    def inherited(name: str, method: FunctionType) -> Callable[..., Any]:
        """It is looked up at each call, since a class can be patched."""
        return functools.wraps(method)(lambda *args, **kwargs: _call(getattr(cls, name), *args, **kwargs))

    members = {name: inherited(name, method) for name, method in _own_methods(cls).items()}
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    bases = (cls,) if cls is torch.nn.Module else (_Unannounced, cls)
    fused: Any = type(cls)(
        cls.__name__, bases, members | names | {"__reduce_ex__": __reduce_ex__, "_unfused_class": cls}
    )
    return cast(type[torch.nn.Module], fused)


def _restored(make: Callable[..., torch.nn.Module], args: tuple[Any, ...]) -> torch.nn.Module:
    """Pickles name this function."""
    module = make(*args)
    _adopt(module)
    return module
