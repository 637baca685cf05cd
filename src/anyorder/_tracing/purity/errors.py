"""Tells the step's own exceptions from the interpreter's faults.

An exception is the step's if it came through a function that acts on its behalf, which its traceback shows.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any, NoReturn, TypeVar

from anyorder._bridge.faults import Fault
from anyorder._lowering.refusal import HasEffect, Unfusable

F = TypeVar("F", bound=Callable[..., Any])
_DEPUTIES: set[int] = set()


def on_the_steps_behalf(function: F) -> F:
    _DEPUTIES.add(id(function.__code__))
    return function


@on_the_steps_behalf
def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Does what a guard has let through."""
    return function(*args, **kwargs)


@on_the_steps_behalf
def throw(error: BaseException) -> NoReturn:
    """Raises what Python would raise at this point of the step."""
    raise error


def check_is_the_steps(error: BaseException) -> None:
    """Returns if the step may handle `error`, and otherwise raises what must leave the step instead."""
    if isinstance(error, (Unfusable, Fault)) or not isinstance(error, (Exception, GeneratorExit)):
        raise error
    if isinstance(error, RecursionError):
        raise too_deep() from None
    entry = error.__traceback__
    while entry is not None:
        if id(entry.tb_frame.f_code) in _DEPUTIES:
            return
        entry = entry.tb_next
    raise Fault(f"anyorder failed while it watched a step: {error!r}") from error


def too_deep() -> Unfusable:
    return Unfusable("nests its calls too deeply to be watched", "replace the recursion by a loop")


def unknown_call(function: Any) -> HasEffect:
    return HasEffect(
        f"calls {name_of(function)}, which may have an effect or give another result at each step",
        "make that call outside the loop, and pass what it gives in xs",
    )


def name_of(function: Any) -> str:
    cls = type(function)
    if not issubclass(cls, type) and not any("__name__" in vars(base) for base in cls.__mro__):
        return f"a {cls.__name__}"
    owner = function.__self__ if cls is BuiltinFunctionType else None
    if type(owner).__module__ == "pybind11_builtins":  # Its name means nothing to users.
        return f"{function.__module__}.{function.__name__}"
    if owner is not None and not isinstance(owner, (ModuleType, type)):
        module, name = type(owner).__module__, f"{type(owner).__name__}.{function.__name__}"
        if module == "random":
            name = function.__name__
    else:
        module = getattr(function, "__module__", None) or "builtins"
        name = getattr(function, "__qualname__", function.__name__)
    return name if module == "builtins" else f"{module.lstrip('_')}.{name}"


def with_article(value: object) -> str:
    name = type(value).__name__
    name = {"ndarray": "NumPy array"}.get(name, name)
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"
