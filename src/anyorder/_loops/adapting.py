"""Gives each callable that fused code calls its rewritten form, which does the same."""

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
import torch.utils.checkpoint

from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import fault_in_words
from anyorder._loops import deferred, driving, iterables
from anyorder._loops.rewriting import Site, rewritten
from anyorder._loops.source import codes_in, source_of
from anyorder._tracing.host import Host
from anyorder._tracing.purity.allowed.tensors import does_more_than_forward
from anyorder._tracing.purity.classes import Classes

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "einops"}
# Their code stands between a caller and its callee.
_GO_BETWEENS = {
    *("contextlib", "torch.amp.autocast_mode", "torch.utils._contextlib"),
    *("torch.nn.modules.container", "torch.nn.modules.module"),
    *("torch._functorch.functional_call", "torch.nn.utils.stateless"),
}
_CALLING = {
    *("forward", "inner", "decorate_autocast", "decorate_context", "_call_impl", "_wrapped_call_impl"),
    *("functional_call", "_functional_call"),
}
_WITHOUT_COMPILER = ("torch._dynamo.eval_frame", "_fn")  # What torch.compiler.disable returns.
# Each takes a function first, and calls it. A checkpoint does so again in the backward pass.
_HIGHER_ORDER = {
    torch.utils.checkpoint.checkpoint,
    *[getattr(torch.func, name) for name in ("grad", "grad_and_value", "vjp", "jvp", "vmap")],
    *[getattr(torch.func, name) for name in ("jacrev", "jacfwd", "hessian")],
    *[
        getattr(torch.autograd.functional, name)
        for name in ("vjp", "jvp", "jacobian", "hessian", "vhp", "hvp")
    ],
}
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MODULE_CALL = torch.nn.Module.__call__
_FOR_ITER = dis.opmap["FOR_ITER"]

# By address, since code from two files can compare equal. A string says why there is no rewritten form.
_FORMS: dict[int, tuple[weakref.ref[CodeType], CodeType | str | None]] = {}
# The code of functions that rewritten code defines, which no file gives exactly.
_NESTED: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def call_fused(function: Callable[..., Any], is_asked_for: bool, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return function(*args, **kwargs)
    host = Host.current()
    if host is not None:  # Within a step, its loops unroll into that one's body.
        return host.watcher.call(function, args, kwargs)
    with driving.afresh():
        return adapt(function, is_asked_for)(*args, **kwargs)


def adapt(callee: Any, is_asked_for: bool = False) -> Any:
    cls = type(callee)
    if cls is FunctionType:
        return _adapt_function(callee, is_asked_for)
    if cls is MethodType:
        function = adapt(callee.__func__, is_asked_for)
        return callee if function is callee.__func__ else MethodType(function, callee.__self__)
    if cls is functools.partial:
        return cls(adapt(callee.func, is_asked_for), *callee.args, **callee.keywords)
    call = next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
    if call is _MODULE_CALL and not does_more_than_forward(Classes(), callee):
        return adapt(callee.forward)
    return MethodType(adapt(call), callee) if type(call) is FunctionType else callee


def _adapt_function(function: Any, is_asked_for: bool) -> Any:
    if function in _HIGHER_ORDER:
        return functools.partial(_with_fused_function, function)
    code = function.__code__
    known = _FORMS.get(id(code))
    if known is None:
        forget = functools.partial(_FORMS.pop, id(code))
        known = _FORMS[id(code)] = weakref.ref(code, forget), _form_of(function)
    form = known[1]
    if not isinstance(form, CodeType):
        is_excused = not is_asked_for and _FOR_ITER not in code.co_code[::2]
        if form is not None and not is_excused:
            report_plain_loop(f"{form} at {code.co_filename}:{code.co_firstlineno}")
        return function
    closure = function.__closure__
    if form.co_freevars != code.co_freevars:
        cells = dict(zip(code.co_freevars, closure, strict=True))
        closure = tuple([cells[name] for name in form.co_freevars])
    adapted = FunctionType(form, function.__globals__, function.__name__, function.__defaults__, closure)
    adapted.__kwdefaults__, adapted.__qualname__ = function.__kwdefaults__, function.__qualname__
    return adapted


def _with_fused_function(caller: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    fused = [functools.partial(call_fused, function, False) for function in args[:1]]
    return caller(*fused, *args[1:], **kwargs)


def _form_of(function: FunctionType) -> CodeType | str | None:
    code, module = function.__code__, str(function.__globals__.get("__name__"))
    is_library = module.partition(".")[0] in _LIBRARIES or module.startswith(("anyorder._", "anyorder.nn"))
    is_go_between = module in _GO_BETWEENS and code.co_name in _CALLING
    is_uncompiled = (module, code.co_name) == _WITHOUT_COMPILER and hasattr(function, "_torchdynamo_disable")
    if is_library and not is_go_between and not is_uncompiled:
        return None
    if code.co_flags & _ASYNCHRONOUS:
        return f"{code.co_name} is a coroutine (to fuse it, move the loop to a plain function)"
    source = source_of(function, is_trusted=_NESTED.get(id(code)) is code)
    if source is None:
        reason = f"the source of {code.co_name} cannot be read, or has changed since it was imported"
        return (
            None
            if is_library or code.co_name == "<lambda>"
            else f"{reason} (to fuse it, import it from a file)"
        )
    try:
        form = rewritten(source, _Runtime)
    except Exception as error:
        return f"{code.co_name} {fault_in_words(error)}"
    _NESTED.update({id(nested): nested for nested in codes_in(form)})
    return form


class _Runtime:
    """What one function's rewritten code calls."""

    adapt, made, window = staticmethod(adapt), staticmethod(deferred.made), staticmethod(deferred.window)

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites

    def drive(self, site: int, iterable: Any, scope: FunctionType) -> Any:
        return driving.drive(self._sites[site], iterable, scope)

    def pass_over(self, site: int, reason: str, remedy: str, scope: FunctionType) -> None:
        driving.pass_over(self._sites[site], reason, remedy, scope)

    def iterating(self, callee: Any) -> Any:
        return functools.partial(iterables.called, callee, adapt)

    def joining(self, callee: Any) -> Any:
        return functools.partial(deferred.join, adapt(callee))
