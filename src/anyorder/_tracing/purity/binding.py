"""Matches a call's arguments to a function's parameters."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import TYPE_CHECKING, Any

from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import throw

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher


def bind(
    watcher: Watcher, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """In the order of the code's variables. `inspect.Signature.bind` would take ten times as long."""
    code = function.__code__
    positional = code.co_argcount
    names = code.co_varnames[: positional + code.co_kwonlyargcount]
    values = [*args[:positional]]
    given = len(values)
    values += [MISSING] * (len(names) - given)
    if code.co_flags & inspect.CO_VARARGS:
        values.append(args[positional:])
    elif len(args) > positional:
        throw(TypeError(f"{code.co_name}() takes {positional} positional arguments but got {len(args)}"))
    others: dict[str, Any] | None = None
    if code.co_flags & inspect.CO_VARKEYWORDS:
        others = watcher.adopt({})
        values.append(others)

    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount :]:
            index = names.index(name)
            if values[index] is not MISSING:
                throw(TypeError(f"{code.co_name}() got multiple values for argument {name!r}"))
            values[index] = value
        elif others is not None:
            others[name] = value
        else:
            throw(TypeError(f"{code.co_name}() got an unexpected keyword argument {name!r}"))

    log = watcher.log
    for index in range(given, len(names)):
        if values[index] is MISSING:
            if index >= positional:
                defaults = log.field(function, "__kwdefaults__")
                values[index] = MISSING if defaults is None else log.item(defaults, names[index])
            else:
                defaults = log.field(function, "__defaults__") or ()
                log.open(defaults)
                if positional - index <= len(defaults):
                    values[index] = defaults[index - positional]
            if values[index] is MISSING:
                throw(TypeError(f"{code.co_name}() is missing the argument {names[index]!r}"))
    return values
