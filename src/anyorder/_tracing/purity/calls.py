"""Decides how each callable runs: interpreted, by a rule of the allow-list, or not at all."""

from __future__ import annotations

import inspect
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.classes import MISSING, is_ours
from anyorder._tracing.purity.decoding import Program
from anyorder._tracing.purity.errors import throw, unknown_call
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.inert import LEAVES
from anyorder._tracing.purity.looks import note_call_of_ours
from anyorder._tracing.purity.rules import (
    CALLABLE_OBJECTS,
    METHODS,
    PYTHON_FUNCTIONS,
    Args,
    Kwargs,
    Rule,
    computing,
    watched,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

NO_KEYWORDS: Kwargs = {}
_UNBOUND = (MethodDescriptorType, WrapperDescriptorType)
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# A function here that can go to `__torch_function__` always does under a mode. Elsewhere in PyTorch, not so.
_OVERRIDABLE = {"torch", "torch._tensor", "torch.autograd", "torch.functional", "torch.nn.functional"}

# By address, since code from two files can compare equal. An entry keeps its code alive.
_VERDICTS: dict[int, tuple[CodeType, Program | Rule]] = {}
_MOST_VERDICTS = 4096


def apply(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs = NO_KEYWORDS) -> Any:
    cls = type(function)
    if cls is MethodType:
        replacement = watcher.intercept(function)
        if replacement is not None:
            watcher.log.pin(function.__func__)
            return watcher.result_of(replacement, args, kwargs)
        function, args = function.__func__, (function.__self__, *args)
        cls = type(function)
    if cls is FunctionType:
        replacement = watcher.intercept(function)
        if replacement is not None:
            watcher.log.enter(function)
            return watcher.result_of(replacement, args, kwargs)
        verdict = (_VERDICTS.get(id(function.__code__)) or _judge(function))[1]
        if isinstance(verdict, Program):
            return interpret(watcher, function, verdict, args, kwargs)
        if verdict is not _call_ours:
            watcher.log.pin(function)
        return verdict(watcher, function, args, kwargs)

    rule = watcher.functions.get(id(function))
    if rule is not None:
        watcher.log.pin(function)
        return rule(watcher, function, args, kwargs)
    if issubclass(cls, BuiltinFunctionType) or cls is MethodWrapperType:
        return _call_bound(watcher, function, args, kwargs)
    if cls in _UNBOUND:
        if not args or not issubclass(type(args[0]), function.__objclass__):
            throw(TypeError(f"{function.__qualname__} needs a {function.__objclass__.__name__}"))
        rule = _rule_of(watcher, function.__objclass__, function.__name__)
        if rule is None:
            raise unknown_call(args[0] if function.__name__ == "__call__" else function)
        return rule(watcher, function, args, kwargs)
    if cls is MethodType:
        return apply(watcher, function, args, kwargs)
    for known, rule in CALLABLE_OBJECTS.items():
        if cls is known:
            return rule(watcher, function, args, kwargs)
    method = watcher.classes[cls]["__call__"]
    if method is MISSING:
        throw(TypeError(f"{cls.__name__!r} object is not callable"))
    return call_member(watcher, method, function, args, kwargs)


def call_member(
    watcher: Watcher, member: Any, owner: Any, args: Args = (), kwargs: Kwargs = NO_KEYWORDS
) -> Any:
    """Calls what was found on the class of `owner`, as Python calls a special method."""
    if type(member) is FunctionType or type(member) in _UNBOUND:
        return apply(watcher, member, (owner, *args), kwargs)
    return apply(watcher, bind_member(watcher, member, owner, type(owner)), args, kwargs)


def call_special(watcher: Watcher, owner: Any, name: str, *args: Any) -> Any:
    member = watcher.classes[type(owner)][name]
    if member is MISSING or member is None:
        throw(TypeError(f"{type(owner).__name__!r} object has no {name}"))
    return call_member(watcher, member, owner, args)


def bind_member(watcher: Watcher, member: Any, owner: Any, cls: type) -> Any:
    getter = watcher.classes[type(member)]["__get__"]
    return member if getter is MISSING else apply(watcher, getter, (member, owner, cls))


def _rule_of(watcher: Watcher, cls: type, name: str) -> Rule | None:
    return watcher.methods.get((cls, name)) or watcher.methods.get((cls, None))


def _call_bound(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    owner, name = method.__self__, method.__name__
    for base in type(owner).__mro__:
        member: Any = base.__dict__.get(name)
        if type(member) in _UNBOUND and member.__get__(owner, base) == method:
            rule = _rule_of(watcher, member.__objclass__, name)
            if rule is not None:
                return rule(watcher, member, (owner, *args), kwargs)
    if issubclass(type(owner), type):  # A class method, or `__new__`.
        replacement = watcher.intercept(method)
        if replacement is not None:
            return watcher.result_of(replacement, args, kwargs)
        rule = METHODS.get((owner, name)) or METHODS.get((type, name))
        if rule is not None:
            return rule(watcher, method, args, kwargs)
    raise unknown_call(method)


def program_of(function: FunctionType) -> Program:
    """For a rule that interprets its function after all. Its verdict is kept under another address."""
    code = function.__code__
    kept = _VERDICTS.get(-id(code))
    if kept is None:
        kept = _VERDICTS[-id(code)] = code, Program(code, _module_of(function))
    assert isinstance(kept[1], Program)
    return kept[1]


def _module_of(function: FunctionType) -> str:
    """Not its `__module__`, which a wrapper copies from what it wraps."""
    return str(function.__globals__.get("__name__"))


def _judge(function: FunctionType) -> tuple[CodeType, Program | Rule]:
    code, module = function.__code__, _module_of(function)
    verdict: Program | Rule | None
    if is_ours(module):
        verdict = _call_ours
    elif module in _OVERRIDABLE and "handle_torch_function" in code.co_names:
        verdict = PYTHON_FUNCTIONS.get((module, function.__qualname__), call_torch)
    elif code.co_flags & _ASYNCHRONOUS:
        raise Unfusable(f"calls the asynchronous function {code.co_name}", "make that call outside the loop")
    else:
        verdict = PYTHON_FUNCTIONS.get((module, function.__qualname__))
        verdict = verdict or PYTHON_FUNCTIONS.get((module, code.co_name)) or Program(code, module)
    if len(_VERDICTS) >= _MOST_VERDICTS:
        _VERDICTS.clear()
    _VERDICTS[id(code)] = kept = code, verdict
    return kept


def call_torch(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """For what goes to `__torch_function__`, where the host judges it."""
    if watcher.has_arrays:
        watcher.give_up_arrays((*args, *kwargs.values()))
    log, calls = watcher.log, watcher.log.torch_calls
    if kwargs or not LEAVES.issuperset(map(type, args)):
        result = computing(watcher, function, args, kwargs)
    else:
        result = watcher.result_of(function, args, kwargs)
    if log.torch_calls == calls and not any(map(watcher.host.is_traced, args)):  # As with `from_numpy`.
        log.work(function, args, kwargs, result)
    return result


def _call_ours(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    def guard(value: Any) -> Any:
        return watched(watcher, value) if type(value) in (FunctionType, MethodType, partial) else value

    if watcher.has_arrays:
        watcher.give_up_arrays((*args, *kwargs.values()))
    if watcher.log.spoilt is None:
        note_call_of_ours(watcher.log, function, (*args, *kwargs.values()))
    if kwargs:
        kwargs = {name: guard(value) for name, value in kwargs.items()}
    return watcher.result_of(function, tuple(map(guard, args)), kwargs)
