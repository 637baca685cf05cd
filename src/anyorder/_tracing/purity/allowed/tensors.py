"""PyTorch: what goes to `__torch_function__`, queries, modes, and short cuts through `nn.Module`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules import module as modules

from anyorder import _torch
from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._tracing.purity.attributes import get_attribute, set_on_instance, table_of
from anyorder._tracing.purity.calls import apply, call_torch, program_of
from anyorder._tracing.purity.classes import Classes
from anyorder._tracing.purity.errors import natively, unknown_call
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.inert import COMPUTING, require_inert
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.purity.rules import (
    METHODS,
    PYTHON_FUNCTIONS,
    Args,
    Kwargs,
    allow,
    allow_from,
    allow_methods,
    changing,
    computing,
    stands_for,
    stands_for_method,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_MODULE_MEMBERS = vars(torch.nn.Module)
# These have effects, and do not go to `__torch_function__`.
_UNSEEN = ("from_file", "frombuffer", "_cufft", "_functionalize", "_enable_", "_disable_", "_sync", "_freeze")
# Their answers follow from their arguments and from the modes, which every replay checks.
_QUERIES = """
    is_grad_enabled is_inference_mode_enabled get_default_dtype is_autocast_enabled is_autocast_cpu_enabled
    _is_any_autocast_enabled _is_autocast_available _is_tracing _get_tracing_state
    _are_functorch_transforms_active _is_torch_function_enabled _is_torch_function_mode_enabled
    _is_fwd_grad_enabled _len_torch_dispatch_stack _log_api_usage_once _infer_size finfo iinfo device
    _set_grad_enabled
"""
_SETTINGS = """
    get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cache_enabled
    is_anomaly_enabled get_num_threads _get_default_device _get_deterministic_algorithms _get_cudnn_enabled
    _get_mkldnn_enabled _get_privateuse1_backend_name
"""


def _refuse(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise unknown_call(function)


def _call_operator(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    # One that is written in Python would run before any mode could stop it.
    if _torch.is_third_party(args[0]):
        raise HasEffect(
            f"calls the operator {args[0]}, which may have an effect",
            "use plain tensors and PyTorch's own ops",
        )
    watcher.log.pin(args[0])
    return call_torch(watcher, args[0], args[1:], kwargs)


def _ask_setting(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    require_inert(watcher, function, (*args, *kwargs.values()), COMPUTING)
    return natively(watcher.log.read, functools.partial(function, **kwargs) if kwargs else function, *args)


def _find_operator(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """It caches what it finds."""
    return natively(watcher.log.look, method, *args)


def _find_registered(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    table_of(watcher, *args)
    return natively(method, *args)


def _register_hook(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    raise HasEffect("registers a hook on a tensor", "change the gradient in an autograd.Function")


def _retain_grad(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    raise HasEffect("calls retain_grad", "add zeros[t] to it, and read the gradient of those zeros")


def _gauss(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    raise HasEffect("calls random.gauss, which draws only at every other call", "use torch.randn")


def _backward(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    raise HasEffect("calls backward", "use torch.func.grad, and keep what it updates in the carry")


def _compare_version(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    return computing(watcher, functools.partial(method, args[0]), args[1:], kwargs)


for _namespace in _torch.FUNCTION_NAMESPACES:
    for _name in dir(_namespace):
        if not _name.startswith(("__", *_UNSEEN)):
            # The public name can be another object than the one in the namespace.
            _functions = getattr(_namespace, _name), vars(torch).get(_name)
            allow(call_torch, *(each for each in _functions if type(each) is type(len)))
METHODS[_torch.TensorBase, None] = call_torch
allow_methods(
    (_torch.TensorBase,), "set_ as_subclass _fix_weakref _clear_non_serializable_cached_data", _refuse
)
PYTHON_FUNCTIONS["torch._ops", "OpOverload.__call__"] = _call_operator
PYTHON_FUNCTIONS["torch._ops", "OpOverloadPacket.__call__"] = _call_operator
PYTHON_FUNCTIONS["torch._ops", "__getattr__"] = _find_operator
PYTHON_FUNCTIONS["torch._tensor", "Tensor.register_hook"] = _register_hook
PYTHON_FUNCTIONS["torch._tensor", "Tensor.backward"] = _backward
PYTHON_FUNCTIONS["random", "Random.gauss"] = _gauss
METHODS[_torch.TensorBase, "retain_grad"] = _retain_grad
allow(computing, *_torch.built_in(_QUERIES))
allow(
    unchecked, *_torch.built_in("_has_torch_function _has_torch_function_unary _has_torch_function_variadic")
)
PYTHON_FUNCTIONS["torch.cuda", "is_available"] = _ask_setting
PYTHON_FUNCTIONS["torch", "get_default_device"] = _ask_setting
allow(_ask_setting, *_torch.built_in(_SETTINGS))
PYTHON_FUNCTIONS["torch.torch_version", "_cmp_wrapper"] = _compare_version
# They call nothing but methods of their tensors, and fill caches that change no result.
for _name in ("rearrange", "reduce", "repeat", "einsum", "parse_shape"):
    PYTHON_FUNCTIONS["einops.einops", _name] = call_torch
PYTHON_FUNCTIONS["einops.packing", "pack"] = PYTHON_FUNCTIONS["einops.packing", "unpack"] = call_torch
PYTHON_FUNCTIONS["einops._torch_specific", "apply_for_scriptable_torch"] = unchecked


@stands_for(torch.Size)
def _size(watcher: Watcher, sizes: Any = (), /) -> Any:
    return computing(watcher, torch.Size, (items_of(watcher, sizes),), {})


def _holds_traced(watcher: Watcher, value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_holds_traced(watcher, item) for item in value)
    return watcher.host.is_traced(value)


def _legacy_constructor(watcher: Watcher, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    """The host does not see these, so they may only make constants."""
    if _holds_traced(watcher, (*args, *kwargs.values())):
        raise unknown_call(cls)
    sizes = args[0] if len(args) == 1 and type(args[0]) is torch.Size else args
    if not kwargs and set(map(type, sizes)) == {int} and cls is not torch.autograd.Variable:
        # It is about to be filled, so the host must know it for the step's own.
        return call_torch(watcher, cls().new_empty, (sizes,), {})
    return call_torch(watcher, cls, args, kwargs)


def _variable(watcher: Watcher, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    is_plain = len(args) == 1 and all(item == ("requires_grad", False) for item in kwargs.items())
    if is_plain and watcher.host.is_traced(args[0]):
        return call_torch(watcher, torch.Tensor.detach, args, {})
    return _legacy_constructor(watcher, cls, args, kwargs)


@stands_for_method((type(torch.FloatTensor),), "__instancecheck__")
def _has_type(watcher: Watcher, cls: Any, value: Any, /) -> bool:
    if watcher.host.is_traced(value):
        value = torch.empty(0, dtype=value.dtype, device=value.device)
    return isinstance(value, cls)


allow_from(torch, "Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor", _legacy_constructor)
allow(_variable, torch.autograd.Variable)


def _enter_autocast(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    watcher.log.examine([watcher.log.state_of(args[0])])
    result = unchecked(watcher, method, args, kwargs)
    watcher.contexts.append(args[0])
    return result


def _exit_autocast(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if not watcher.contexts or watcher.contexts[-1] is not args[0]:
        raise unknown_call(method)
    watcher.contexts.pop()
    return unchecked(watcher, method, args, kwargs)


PYTHON_FUNCTIONS["torch.amp.autocast_mode", "autocast.__init__"] = changing(unchecked)
PYTHON_FUNCTIONS["torch.amp.autocast_mode", "autocast.__enter__"] = _enter_autocast
PYTHON_FUNCTIONS["torch.amp.autocast_mode", "autocast.__exit__"] = _exit_autocast


def _call_module(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if issubclass(type(args[0]), torch.jit.ScriptModule):
        raise Unfusable("calls a TorchScript module", "call the module that it was made from")
    log = watcher.log
    log.pin(watcher.classes[type(args[0])]["_call_impl"])
    log.read(_has_hooks, *filter(log.follows, args[:1]))
    if does_more_than_forward(watcher.classes, args[0]):
        return interpret(watcher, method, program_of(method), args, kwargs)
    return apply(watcher, get_attribute(watcher, args[0], "forward"), args[1:], kwargs)


def _set_up_backward_hook(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if torch.is_grad_enabled():
        raise Unfusable("calls a module that has a backward hook", "remove the hook")
    return args[2], None


def does_more_than_forward(classes: Classes, module: Any) -> Any:
    return _torch.calls_more_than_forward(module, classes[type(module)])


def _has_hooks(module: Any = torch.nn.Module()) -> bool:  # noqa: B008
    """What `does_more_than_forward` finds apart from the module's class. By default, only global hooks."""
    return bool(_torch.calls_more_than_forward(module, _MODULE_MEMBERS))


def _set_on_module(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    module, name, value = args
    if watcher.owns(module):
        return interpret(watcher, method, program_of(method), args, kwargs)
    table, is_observed = table_of(watcher, module, name), watcher.log.same(_torch.has_registration_hooks)
    if table is not None and table[name] is value and isinstance(value, torch.Tensor) and not is_observed:
        return None
    register = watcher.classes[type(module)]["register_buffer"]
    watcher.log.pin(register)
    is_stock = register is torch.nn.Module.register_buffer
    is_buffer = table is object.__getattribute__(module, "__dict__").get("_buffers", ())
    is_plain = isinstance(value, torch.Tensor) and not isinstance(
        value, (torch.nn.Parameter, torch.nn.Buffer)
    )
    if is_buffer and is_plain and is_stock and not is_observed:
        watcher.stores.write_buffer(module, table, name, value)
        return watcher.log.overwritten(table, name)
    if table is not None or isinstance(value, (torch.nn.Parameter, torch.nn.Buffer, torch.nn.Module)):
        raise watcher.stores.refusal_to_set(module, name)
    return set_on_instance(watcher, module, name, value)


PYTHON_FUNCTIONS[modules.__name__, "Module._wrapped_call_impl"] = _call_module
PYTHON_FUNCTIONS["torch.utils.hooks", "BackwardHook._apply_on_tensors"] = _set_up_backward_hook
PYTHON_FUNCTIONS[modules.__name__, "Module.__getattr__"] = _find_registered
PYTHON_FUNCTIONS[modules.__name__, "Module.__setattr__"] = _set_on_module
