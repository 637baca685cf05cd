"""The allow-list's tables, and the rules that many of its rows share. `allowed/` holds the rows."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from anyorder._tracing.purity.errors import F, throw
from anyorder._tracing.purity.inert import COMPUTING, require_inert

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Makes the call or refuses it. A method comes unbound, with its object first among the arguments.
Rule = Callable[["Watcher", Any, Args, Kwargs], Any]

# Built-in functions and classes, by their address, since not every callable can be hashed harmlessly.
FUNCTIONS: dict[int, Rule] = {}
# Built-in methods, by the class that defines them and their name. None stands for all its other methods.
METHODS: dict[tuple[type, str | None], Rule] = {}
# Python functions that are not interpreted, by their module and their name.
PYTHON_FUNCTIONS: dict[tuple[str, str], Rule] = {}
# Objects that are called, by their exact class.
CALLABLE_OBJECTS: dict[type, Rule] = {}
_KEPT_ALIVE: list[object] = []


def allow(rule: Rule, *functions: object) -> None:
    _KEPT_ALIVE.extend(functions)
    FUNCTIONS.update(dict.fromkeys(map(id, functions), rule))


def allow_from(module: object, names: str, rule: Rule) -> None:
    """Skips the names that this version of the module lacks."""
    allow(rule, *(getattr(module, name) for name in names.split() if hasattr(module, name)))


def allow_methods(classes: tuple[type, ...], names: str, rule: Rule) -> None:
    METHODS.update({(cls, name): rule for cls in classes for name in names.split()})


def as_rule(model: Callable[..., Any]) -> Rule:
    """`model` takes the watcher and then the call's arguments, and does what the callee would."""

    def rule(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return model(watcher, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                throw(error)  # The step passed arguments that do not fit.
            raise

    return rule


def stands_for(*functions: object) -> Callable[[F], F]:
    def register(model: F) -> F:
        allow(as_rule(model), *functions)
        return model

    return register


def stands_for_method(classes: tuple[type, ...], names: str) -> Callable[[F], F]:
    def register(model: F) -> F:
        allow_methods(classes, names, as_rule(model))
        return model

    return register


def unchecked(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """For what changes nothing, and asks nothing of its arguments."""
    return watcher.result_of(function, args, kwargs)


def making(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The same, for what always returns a new object."""
    return watcher.adopt(watcher.result_of(function, args, kwargs))


def asking(asked: frozenset[str]) -> Rule:
    """For what changes nothing, and may call these special methods of its arguments and their items."""

    def rule(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
        require_inert(watcher, function, (*args, *kwargs.values()) if kwargs else args, asked)
        return watcher.result_of(function, args, kwargs)

    return rule


computing = asking(COMPUTING)


def changing(rule: Rule) -> Rule:
    """For a method that changes its object."""

    def guarded_rule(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
        if not watcher.owns(args[0]):
            for value in args[1:]:
                watcher.log.store(value)
            result = watcher.stores.change(args[0], method.__name__, args[1:])
            if method.__name__ == "__setitem__":
                watcher.log.overwritten(*args[:2])
            return result
        return rule(watcher, method, args, kwargs)

    return guarded_rule


def watched(watcher: Watcher, function: Any) -> Any:
    """What native code is given to call, in place of `function`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for arg in args:  # A layer of ours gathers its weights in one.
            if type(arg) is SimpleNamespace and not watcher.log.knows(arg):
                watcher.log.own(arg)
        return watcher.apply(function, args, kwargs)

    return None if function is None else call
