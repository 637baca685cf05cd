"""`fuse`: makes kernels of the loops of a function or a module, as they are written."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

from anyorder._functional.fused_modules import adopt, needs_adopting, release
from anyorder._functional.wrappers import Fused, fused_callable
from anyorder._loops.wrapped import unwrapped
from anyorder._tracing.trees import describe

T = TypeVar("T")


def fuse(target: T) -> T:
    """Compiles the `for` and `while` loops over time in a function, a method or a module, at every order.

    Loops in the code that it calls are fused too. Results, gradients, random numbers and Python state are
    those of the code as written, up to rounding. A loop that cannot be fused runs as written, with one
    `FallbackWarning` that gives the line and a remedy. One that is too small to gain does so with no warning.
    `explain` lists what became of each loop.

    Args:
        target: A function, a method or another callable, for which a wrapper with the same attributes is
            returned, or a module, which is changed in place and returned. The module keeps its class and
            its `state_dict`, and `revert` undoes the change. Copies and pickles of either are fused too.
    """
    if isinstance(target, torch.jit.ScriptModule):
        raise TypeError("target: expected a module that runs as Python, got a TorchScript one")
    if isinstance(target, torch.nn.Module):
        for module in target.modules():
            if module is target or (
                not isinstance(module, torch.jit.ScriptModule) and needs_adopting(module)
            ):
                adopt(module)
        return target
    if isinstance(target, (staticmethod, classmethod)):
        return cast(T, type(target)(fuse(target.__func__)))
    if isinstance(target, type) or not callable(target):
        got = f"the class {target.__name__}" if isinstance(target, type) else describe(target)
        raise TypeError(f"target: expected a function, a method or an instance of nn.Module, got {got}")
    return target if _is_fused(target) else cast(T, fused_callable(target))


def _is_fused(value: object) -> bool:
    return isinstance(value, (Fused, FunctionType)) and unwrapped(value) is not value


def unfuse(module: torch.nn.Module) -> None:
    release(module)
    for name, value in vars(module).items():
        if _is_fused(value):
            vars(module)[name] = unwrapped(value)
        elif type(value) is functools.partial and value.func is call_fused:
            vars(module)[name] = value.args[0]


def call_fused(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Release 0.1.0 pickled a fused method as a `partial` of this function."""
    return Fused(function)(*args, **kwargs)
