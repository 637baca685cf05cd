"""Gives each callable that fused code calls its rewritten form, which does the same."""

import ast
import builtins
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import fault_in_words
from anyorder._loops import deferred, driving, iterables
from anyorder._loops.reach import has_loop, is_library, may_reach_loop
from anyorder._loops.resting import Rest, note_loop, thread
from anyorder._loops.rewriting import Site, rewritten
from anyorder._loops.source import codes_in, nested_source, source_of
from anyorder._loops.wrapped import Wrapper, is_wrapper, unwrapped
from anyorder._torch import as_defined, calls_only_forward, function_applied_by
from anyorder._tracing.host import Host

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
_PASSES = ("forward", "backward")
# Most callees are of these types, and hold no Python code to rewrite.
_NATIVE = frozenset({BuiltinFunctionType, MethodDescriptorType, type})
_BOUND = frozenset({BuiltinFunctionType, MethodType})


class _Form(NamedTuple):
    """What is known of a function's code. If it has no rewritten `code`, `reason` may say why."""

    code: CodeType | None = None
    reason: str | None = None
    has_loop: bool = False


_AS_WRITTEN, _WRAPPER = _Form(), _Form()
# Both by address, since code from two files can compare equal. An entry goes when its code does.
_FORMS: dict[int, _Form] = {}
# For the code of each function that rewritten code defines, the source that it was compiled from.
_ENCLOSING: dict[int, tuple[Any, ...]] = {}
_rewriting = threading.RLock()


class Entering:
    """Gives what to call in place of `function`, where code that is not fused calls it."""

    _afresh: AbstractContextManager[None] | None
    __slots__ = ("_afresh", "_call", "_function", "_loops_met", "_rest", "_was_resting")

    def __init__(self, function: Callable[..., Any], rest: Rest | None, *call: Any) -> None:
        """`rest` is None unless the user gave `function` to `fuse`. `call` is what `Rest.is_due` takes."""
        self._function, self._rest, self._call = function, rest, call

    def __enter__(self) -> Any:
        function, rest, host = self._function, self._rest, Host.current()
        self._afresh, self._loops_met, self._was_resting = None, thread.loops_met, thread.is_resting
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return function
        if host is not None:  # Within a step, its loops unroll into that one's body.
            return lambda *args, **kwargs: host.watcher.call(function, args, kwargs)
        if rest is not None and rest.is_due(*self._call):
            thread.is_resting = True
            return function
        adapted, thread.is_resting = adapt(function, rest is not None), False
        self._afresh = driving.afresh()
        self._afresh.__enter__()
        return adapted

    def __exit__(self, *error: Any) -> None:
        thread.is_resting = self._was_resting
        if self._rest is not None and thread.loops_met != self._loops_met:
            self._rest.has_met_loop = True
        if self._afresh is not None:
            self._afresh.__exit__(None, None, None)


def adapt(callee: Any, is_asked_for: bool = False) -> Any:
    """Fused code does this at each call, so that it finds a callee that has changed. It must be quick."""
    cls = type(callee)
    if cls in _BOUND and isinstance(callee.__self__, type) and function_applied_by(callee):
        fused = _with_fused_methods(callee.__self__)
        if fused is not callee.__self__ and fused.has_met_loop:
            note_loop()  # That of the backward pass runs after this call has ended.
        return MethodType(callee.__func__, fused) if cls is MethodType else fused.apply
    if cls in _NATIVE:
        return callee
    function = callee.__func__ if cls is MethodType else callee
    if type(function) is not FunctionType:
        if cls is MethodType:
            adapted = adapt(function, is_asked_for)
            return callee if adapted is function else MethodType(adapted, callee.__self__)
        if cls.__call__ is _MODULE_CALL and calls_only_forward(callee):
            return adapt(callee.forward, is_asked_for)
        return _adapt_object(callee, is_asked_for)
    if function in _HIGHER_ORDER and function is callee:
        return functools.partial(_with_fused_function, function)
    code = function.__code__
    form = _FORMS.get(id(code)) or _remembered(function)
    if form is _AS_WRITTEN:
        return callee
    if form is _WRAPPER:
        inner = unwrapped(callee)
        return callee if inner is callee else adapt(inner, is_asked_for)
    changed = form.code
    if changed is None:
        if is_asked_for or form.has_loop:
            note_loop()
            report_plain_loop(f"{form.reason} at {code.co_filename}:{code.co_firstlineno}")
        return callee
    if code.co_flags & inspect.CO_GENERATOR and is_asked_for:
        note_loop()  # Its body runs after this call has ended.
    closure: Any = function.__closure__
    if closure is not None and changed.co_freevars != code.co_freevars:
        cells = dict(zip(code.co_freevars, closure, strict=True))
        closure = tuple([cells[name] for name in changed.co_freevars])
    adapted = FunctionType(changed, function.__globals__, function.__name__, function.__defaults__, closure)
    adapted.__kwdefaults__, adapted.__qualname__ = function.__kwdefaults__, function.__qualname__
    return adapted if function is callee else MethodType(adapted, callee.__self__)


def _adapt_object(callee: Any, is_asked_for: bool) -> Any:
    cls = type(callee)
    if cls is functools.partial:
        return cls(adapt(callee.func, is_asked_for), *callee.args, **callee.keywords)
    if issubclass(cls, Wrapper):
        return adapt(callee.__wrapped__, is_asked_for)
    for base in cls.__mro__:
        call = base.__dict__.get("__call__")
        if call is not None:
            return adapt(MethodType(call, callee), is_asked_for) if type(call) is FunctionType else callee
    return callee


def _with_fused_function(caller: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    note_loop()  # `caller` may return a function, whose loops then run after this call has ended.
    fused = [functools.partial(_call_fused, function) for function in args[:1]]
    return caller(*fused, *args[1:], **kwargs)


@functools.lru_cache(maxsize=256)
def _with_fused_methods(function: Any) -> Any:
    """PyTorch itself calls an `autograd.Function`'s passes, so only a subclass can have their loops fused."""
    if is_library(function.__module__) or not may_reach_loop(function, _PASSES):
        return function

    def fused(name: str) -> Any:
        @functools.wraps(getattr(function, name))
        def run_pass(*args: Any, **kwargs: Any) -> Any:
            before = thread.loops_met
            result = _call_fused(getattr(function, name), *args, **kwargs)
            subclass.has_met_loop |= thread.loops_met != before
            return result

        return staticmethod(run_pass)

    own = [name for name in _PASSES if getattr(function, name) is not getattr(torch.autograd.Function, name)]
    members = {"__module__": function.__module__, **{name: fused(name) for name in own}}
    subclass = type(function)(function.__name__, (function,), members | {"has_met_loop": False})
    return subclass


def _call_fused(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with Entering(function, None) as callee:
        return callee(*args, **kwargs)


def _remembered(function: FunctionType) -> _Form:
    code = function.__code__
    with _rewriting:
        if id(code) not in _FORMS:
            try:
                form = _form_of(function)
            except Exception as error:
                form = _Form(None, f"{code.co_name} {fault_in_words(error)}", True)
            _keep(_FORMS, code, form)
        return _FORMS[id(code)]


def _keep(table: dict[int, Any], code: CodeType, value: object) -> None:
    table[id(code)] = value
    weakref.finalize(code, table.pop, id(code), None).atexit = False


def _form_of(function: FunctionType) -> _Form:
    function = as_defined(function)
    code = function.__code__
    if is_wrapper(function):
        return _WRAPPER
    if _is_passed_by(function):
        return _AS_WRITTEN
    if code.co_flags & _ASYNCHRONOUS:
        reason = f"{code.co_name} is a coroutine (to fuse it, move the loop to a plain function)"
        return _Form(None, reason, has_loop(code))
    enclosing = _ENCLOSING.get(id(code))
    source = source_of(function) if enclosing is None else nested_source(code, enclosing)
    if source is None:
        if is_library(str(function.__globals__.get("__name__"))):
            return _AS_WRITTEN
        reason = f"the source of {code.co_name} cannot be read, or has changed since it was imported"
        return _Form(None, f"{reason} (to fuse it, import it from a file)", has_loop(code))
    calls = {node.func for node in ast.walk(source.path[-1]) if isinstance(node, ast.Call)}
    direct = {callee for callee in calls if _is_direct(callee, function)}
    if calls == direct and not has_loop(code):
        return _AS_WRITTEN
    source = source._replace(direct_callees=frozenset(direct))
    changed = rewritten(source, _Runtime)
    for nested in codes_in(changed):
        _keep(_ENCLOSING, nested, source.path)
    return _Form(changed)


def _is_passed_by(function: FunctionType) -> bool:
    """Whether it is a library's, and stands between no caller and callee."""
    module, name = str(function.__globals__.get("__name__")), function.__code__.co_name
    is_go_between = module in _GO_BETWEENS and name in _CALLING
    is_uncompiled = (module, name) == _WITHOUT_COMPILER and hasattr(function, "_torchdynamo_disable")
    return is_library(module) and not is_go_between and not is_uncompiled


def _is_direct(callee: ast.expr, function: FunctionType) -> bool:
    """Whether it is written like `len` or `torch.tanh`, and so will never be code with a loop to fuse."""
    code = function.__code__
    if isinstance(callee, ast.Name):
        variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *function.__globals__)
        return callee.id not in variables and type(vars(builtins).get(callee.id)) in _NATIVE
    found = _in_library(callee, function)
    if type(found) is FunctionType:
        return found not in _HIGHER_ORDER and _is_passed_by(found)
    return type(found) in _NATIVE


def _in_library(node: ast.expr, function: FunctionType) -> object:
    """The value of a global name, or of a dotted path from there through the modules of libraries."""
    code = function.__code__
    if isinstance(node, ast.Name):
        is_global = node.id not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return function.__globals__.get(node.id) if is_global else None
    owner = _in_library(node.value, function) if isinstance(node, ast.Attribute) else None
    is_in_library = isinstance(owner, ModuleType) and is_library(owner.__name__)
    return vars(owner).get(node.attr) if is_in_library else None  # type: ignore[attr-defined]


class _Runtime:
    """What one function's rewritten code calls."""

    adapt = staticmethod(adapt)

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites

    def drive(self, site: int, iterable: Any, scope: FunctionType) -> Any:
        return driving.drive(self._sites[site], iterable, scope)

    def pass_over(self, site: int, reason: str, remedy: str, scope: FunctionType) -> None:
        driving.pass_over(self._sites[site], reason, remedy, scope)

    def comprehend(self, site: int, iterable: Any) -> Any:
        driving.note_comprehension(self._sites[site], iterable)
        return iterable

    def iterating(self, callee: Any) -> Any:
        return functools.partial(iterables.called, callee, adapt)

    def joining(self, callee: Any) -> Any:
        return functools.partial(deferred.join, adapt(callee))
