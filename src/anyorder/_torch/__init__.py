"""Every call into PyTorch's private API, each with a safe answer where that API is missing."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch._decomp
import torch._subclasses.functional_tensor
from torch import Tensor, _guards
from torch._functorch import eager_transforms, pyfunctorch, vmap
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

_functorch = getattr(torch._C, "_functorch", None)

# The safe answers take the slower, general route.
transforms_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
is_legacy_batched: Callable[[Tensor], bool] = getattr(_functorch, "is_legacy_batchedtensor", lambda _: False)
_unwrap_if_dead = getattr(_functorch, "unwrap_if_dead", None)
_will_execute = getattr(torch._C, "_will_engine_execute_node", lambda _: True)


def forward_mode_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def tangent_as(tangent: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """PyTorch gives a float32 scalar a float64 tangent once it has met a Python number.

    Outer forward levels must see the cast. Where they cannot, it is left undone, and the launch refuses it.
    """
    if tangent is None or tangent.dtype is dtype or not hasattr(forward_ad, "_set_fwd_grad_enabled"):
        return tangent
    with forward_ad._set_fwd_grad_enabled(True):
        return tangent.to(dtype)


def has_tangent(tensor: Tensor) -> bool:
    """Within a Function's forward, where tangents are hidden."""
    if not hasattr(forward_ad, "_set_fwd_grad_enabled"):
        return True
    with forward_ad._set_fwd_grad_enabled(True):
        return tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None


_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def checkpoint_region() -> tuple[object | None, object | None]:
    """What stands for the `checkpoint` call that is saving tensors, and for its repeat if this is one.

    The hook of a first run holds that call's frame. Each repeat has a new hook, which holds it weakly.
    """
    hooks = _top_hooks(False)
    if hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        pack = inspect.unwrap(hooks[0])
        held = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
        if "target_frame_ref" in held:
            return held["target_frame_ref"].cell_contents(), hooks[0]
        if "frame" in held:
            return held["frame"].cell_contents, None
    return None, None


def is_zero_tensor(tensor: Tensor) -> bool:
    """Nested forward mode passes these. They have no memory behind them."""
    return bool(getattr(tensor, "_is_zerotensor", bool)())


def input_nodes(ctx: Any, inputs: Sequence[Tensor | None]) -> list[Any]:
    """The node that each input's gradient flows to. A Function has edges only for inputs that are tensors."""
    edges = iter(ctx.next_functions)
    return [None if tensor is None else next(edges)[0] for tensor in inputs]


def will_execute(node: Any) -> bool | None:
    """Whether the running backward reads the gradient that flows to this node.

    None for a leaf that `autograd.grad` was asked about, of which PyTorch will not say.
    """
    try:
        return bool(_will_execute(node))
    except RuntimeError:
        return None


def count_of_hooks(tensor: Tensor) -> int:
    return len(getattr(tensor, "_backward_hooks", None) or ())


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made a node."""
    return node._forward_cls


def zero_cotangent(node: Any, position: int, device: torch.device) -> Tensor | None:
    """What a Function's backward gets for an output that went unused. None if it is not differentiable."""
    try:
        output = node._input_metadata[position]
        return torch.zeros(output.shape, dtype=output.dtype, device=device)
    except (AttributeError, RuntimeError, TypeError):
        return None


def module_of(function: Any) -> str:
    """Where a Function was written. `torch.func` hides it in the closure of one of its own."""
    module: str = function.__module__
    if module.startswith("torch._functorch.autograd_function"):
        inner = inspect.getclosurevars(function.backward).nonlocals.get("autograd_function")
        return "" if inner is None else module_of(inner)
    return module


# A number for each call of the engine. Without it, each question is asked afresh.
running_backward: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", itertools.count().__next__)


def likeness_test(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have the same types, dispatch keys, dtypes, devices, shapes and strides."""
    last = {id(tensor): position for position, tensor in enumerate(tensors)}
    if len(last) < len(tensors):  # Dynamo's guards refuse a tensor that comes twice.
        is_alike, places = likeness_test([tensors[at] for at in last.values()]), list(last.values())
        twins = [(at, last[id(tensor)]) for at, tensor in enumerate(tensors) if at not in places]
        return lambda *xs: all(xs[a] is xs[b] for a, b in twins) and is_alike(*[xs[at] for at in places])
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
    except (AttributeError, TypeError):
        return lambda *_: False
    return guards.check


def alive(tensor: Tensor) -> Tensor:
    """A tensor that outlives its `torch.func` transform keeps a wrapper, which has no storage."""
    return tensor if _unwrap_if_dead is None else _unwrap_if_dead(tensor)


def quick_apply(function: type[torch.autograd.Function], first: object, *tensors: Tensor | None) -> Any:
    """`function.apply`, less the binding of default arguments, which costs more than a small kernel."""
    if _unwrap_if_dead is None or transforms_active():
        return function.apply(first, *tensors)
    unwrapped = [tensor if tensor is None else _unwrap_if_dead(tensor) for tensor in tensors]
    return super(torch.autograd.Function, function).apply(first, *unwrapped)  # type: ignore[misc]


def mapped_size() -> int:
    """The product of the sizes of the calls of `torch.func.vmap` that enclose this one."""
    try:
        stack = torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters()
        return math.prod(level.batch_size() for level in stack if hasattr(level, "batch_size"))
    except AttributeError:
        return 1


def legacy_vmap_depth() -> int:
    """How many calls of the old vmap enclose this one."""
    depth: int = torch._C._vmapmode_increment_nesting()
    torch._C._vmapmode_decrement_nesting()
    return depth - 1


def legacy_unbatch(tensor: Tensor, level: int) -> Tensor:
    """The old vmap's axis of that level comes first, with size 1 if the tensor lacks it."""
    return torch._remove_batch_dim(tensor, level, 1, 0)


def legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


is_forward_grad_enabled: Callable[[], bool] = getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)
# Unlike `as_subclass`, this dispatches no operator that a mode or a transform could see.
make_tensor_subclass: Callable[[type, Tensor], Any] = getattr(
    Tensor, "_make_subclass", lambda subclass, tensor: tensor.as_subclass(subclass)
)


is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)

is_any_autocast_enabled: Callable[[], bool] = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)

# The rest serves tracers. No answer could be guessed safely, and every supported release has these names.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
assert_in_graph: Callable[[Tensor, str], None] = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd
_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_recording() -> bool:
    """Whether ops are being traced or faked, so that values cannot be read and sizes may be symbols."""
    return count_dispatch_modes() > 0 and any(torch._C._get_dispatch_mode(key) for key in _TRACERS)


def arguments_of_jacrev(made: Any) -> list[Any]:
    """The function, `argnums` and `has_aux` that `torch.func.jacrev` made this function from."""
    cells = dict(zip(made.__code__.co_freevars, made.__closure__, strict=True))
    return [cells[name].cell_contents for name in ("func", "argnums", "has_aux")]


def is_compiling() -> bool:
    """In older releases `torch.compiler.is_compiling` is false once Dynamo has handed its graph on."""
    return torch.compiler.is_compiling() or _guards.CompileContext.try_get() is not None


HigherOrderOperator = torch._ops.HigherOrderOperator
TRACER_TENSORS = (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
weight_norm = torch._weight_norm
vmap_impl, outside_transforms = vmap.vmap_impl, pyfunctorch.temporarily_clear_interpreter_stack
without_functions = torch._C.DisableTorchFunction
grad_impl, grad_and_value_impl = eager_transforms.grad_impl, eager_transforms.grad_and_value_impl
without_torch_function = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
_Key = torch._C.DispatchKey
_USUAL_KEYS = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_NO_KEYS = torch._C.DispatchKeySet(_Key.Undefined)


class QuickDispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that does not import Dynamo, which takes seconds, only to tell it to stay out."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """As on a new thread: no mode, transform, tracer or autocast sees the ops in this block."""
    with (
        _without_function_modes(),
        torch._C._EnableTorchFunction(),
        _python_dispatch._disable_current_modes() if _has_dispatch_modes() else contextlib.nullcontext(),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        torch._C._ForceDispatchKeyGuard(_USUAL_KEYS, _NO_KEYS),
        without_autocast(),
    ):
        yield


copy_each = torch._foreach_copy_


def runs_cudnn_rnn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.lstm` and its kin call cuDNN for such tensors. ROCm's devices are named "cuda" too."""
    if device.type != "cuda" or not torch.backends.cudnn.enabled or not torch._use_cudnn_rnn_flatten_weight():
        return False
    if dtype is not torch.bfloat16:
        return True
    version = torch.backends.cudnn.version()
    return bool(version >= 91300) and torch.cuda.get_device_capability(device)[0] >= 8


def flatten_for_cudnn(
    weights: list[Tensor], mode: str, inputs: int, hidden: int, projected: int, layers: int, two_ways: bool
) -> Tensor:
    """Moves the weights into one new block, and returns it."""
    from torch.backends.cudnn.rnn import get_cudnn_mode

    each, code = len(weights) // (layers * (1 + two_ways)), get_cudnn_mode(mode)
    with torch.cuda.device_of(weights[0]):
        return torch._cudnn_rnn_flatten_weight(
            weights, each, inputs, code, hidden, projected, layers, False, two_ways
        )


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def running_transforms() -> set[str]:
    """The kinds of `torch.func` transform that enclose this call: Grad, Jvp, Vmap or Functionalize."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Switching them off would also silence a mode that is entered within the block."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


def is_third_party(definition: Any) -> bool:
    """Whether a function, class or operator is neither PyTorch's nor ours, and so may do anything."""
    module = getattr(definition, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module.split(".")[2] not in ("aten", "prim", "prims", "anyorder")
    return module.partition(".")[0] not in ("torch", "anyorder")


def share_memory(x: Tensor, y: Tensor) -> bool:
    return x is y or (x.layout is y.layout is torch.strided and torch._C._is_alias_of(x, y))  # type: ignore[attr-defined]


def _has_dispatch_modes() -> bool:
    return bool(count_dispatch_modes() or torch._ops._len_torch_dispatch_stack_pre_dispatch())


def fake_tensors() -> contextlib.AbstractContextManager[object]:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def constant_of(tensor: Tensor) -> Tensor:
    """A real tensor, for one that was made of Python numbers, perhaps among fake ones."""
    constant: Tensor | None = getattr(tensor, "constant", None)
    return tensor if constant is None else constant


def schema_of(op: Any) -> Any:
    return op._schema


def decomposition_of(op: Any, from_table: bool) -> Callable[..., Any] | None:
    """How PyTorch states an op in others. A composite's derivative is that of its parts by definition."""
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    return torch._decomp.decomposition_table.get(op) if from_table else None


def lets_autocast_in(op: Any) -> bool:
    """Whether autocast passes the op by, and then meets the ops that it is made of."""
    return op._can_decompose() and not op.has_kernel_for_dispatch_key(_Key.AutocastCPU)


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Of an op that is marked as random: attention and dropout are so only at a rate above zero."""
    given = _by_name(op, args, kwargs)
    names = [parameter.name for parameter in op._schema.arguments]
    return given.get("dropout_p", 0) != 0 if "dropout_p" in names else given.get("train") is not False


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is a NumPy array's or a buffer's, which others may read."""
    return type(tensor) is Tensor and not tensor.is_sparse and not tensor.untyped_storage().resizable()


def any_in_any_sample(tensor: Tensor) -> bool:
    """Whether any element is not zero, in any of the samples that `vmap` hides."""
    with undisturbed():
        return bool(torch.func.debug_unwrap(tensor).any())


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {parameter.name: arg for parameter, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def example_of(size: torch.SymInt) -> int | None:
    """The size's value in the example that is being traced. Unlike `int`, this leaves the size free."""
    return size.node.hint  # type: ignore[no-any-return]


def fixed_symbols(tensors: Sequence[Tensor]) -> dict[str, int]:
    """The sizes that were free when the trace began, and that it has since had to fix."""
    shapes = getattr(torch._guards.detect_fake_mode(tensors), "shape_env", None)
    ranges = {} if shapes is None else shapes.var_to_range
    return {str(symbol): int(span.lower) for symbol, span in ranges.items() if span.is_singleton()}


def changed_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call writes to. Batch norm's schema does not own up to its statistics."""
    is_batch_norm = "batch_norm" in op.__name__ or "instance_norm" in op.__name__
    if not op._schema.is_mutable and not is_batch_norm:
        return []
    given = _by_name(op, args, kwargs)
    names = [p.name for p in op._schema.arguments if p.alias_info is not None and p.alias_info.is_write]
    names += ["running_mean", "running_var"] * bool(given.get("training") or given.get("use_input_stats"))
    written = [given.get(name) for name in names]
    tensors = [x for value in written for x in (value if isinstance(value, (list, tuple)) else [value])]
    return [x for x in tensors if x is not None]


@contextlib.contextmanager
def at_dual_level(is_open: bool) -> Iterator[None]:
    """A graph opens `dual_level` without telling Python, so a scan would not look for tangents."""
    if not is_open or forward_mode_active():
        yield
        return
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


def is_transforming(target: object) -> bool:
    """Whether a node of Dynamo's graph belongs to a `torch.func` transform, or takes a gradient."""
    return target is torch.autograd.grad or "_functorch" in (getattr(target, "__module__", None) or "")


def restores_mode(target: object) -> bool:
    """Whether a node of Dynamo's graph may stand for the end of a `no_grad` or `autocast` block."""
    return target in (torch._C._set_grad_enabled, torch.amp.autocast_mode._exit_autocast)


def subgraph_operator() -> Callable[..., Any]:
    """`operator(wrap, body)` has Dynamo trace `body` into a graph, and later runs `wrap(graph)` instead."""
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return dynamo_bypassing_wrapper


def draws_that_dynamo_defers() -> int:
    """Calls of Python's `random` so far in the trace, which compiled code makes before its graph runs."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return len(InstructionTranslator.current_tx().output.random_calls)


def offer_onnx_translations(makers: dict[tuple[Any, bool], Callable[[Any], Callable[..., Any]]]) -> None:
    """Adds a translation to an export's registry when that is asked for one that it lacks.

    A key is an operator, and whether it is given complex tensors. A maker gets the real translation, or None.
    The exporter fills its registry before it runs the model, so what it fills it from is already too late to
    change, short of importing onnxscript with anyorder.
    """
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        look_up, register = ONNXRegistry.get_decomps, ONNXRegistry.register_op
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"anyorder cannot add its scans to the ONNX exporter of PyTorch {torch.__version__}"
        ) from error

    def get_decomps(registry: Any, target: Any) -> Any:
        known = {each.is_complex: each.onnx_function for each in reversed(look_up(registry, target))}
        for is_complex in {False, True} - known.keys():
            if (target, is_complex) in makers:
                register(registry, target, makers[target, is_complex](known.get(False)), is_complex)
        return look_up(registry, target)

    ONNXRegistry.get_decomps = get_decomps  # type: ignore[method-assign, assignment]


def add_onnx_nodes(nodes: Sequence[Any]) -> None:
    """Within a translation. The public way, onnxscript's operators, cannot give a Loop its many results."""
    from torch.onnx._internal.exporter import _core

    assert _core.current_tracer is not None
    _core.current_tracer.nodes.extend(nodes)


def graph_breaker() -> Callable[[str], None]:
    return torch._dynamo.graph_break  # type: ignore[no-any-return]


def never_compile_alone(function: Function) -> Function:
    """When uncompiled code calls the function, Dynamo leaves it and all that it calls alone.

    Unlike `torch.compiler.disable`, this lets Dynamo inline it, imports nothing and adds no time to a call.
    """
    with contextlib.suppress(AttributeError):  # Without it, the graph merely breaks many more times.
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def set_forward_under_jit_trace(module_class: type, forward: Callable[..., Any]) -> None:
    """Where PyTorch no longer calls this, the scans inside still refuse to be traced."""
    module_class._slow_forward = forward  # type: ignore[attr-defined]


def script_if_tracing(function: Function) -> Function:
    return torch.jit.script_if_tracing(function)  # type: ignore[no-any-return]


def script_in_place_of_models(stand_in: Callable[[torch.nn.Module], torch.nn.Module]) -> None:
    """`__prepare_scriptable__` would change the user's model, and only `torch.jit.script` asks for it.

    TorchScript also compiles the children of a `ScriptModule`, and of a traced module with exported methods.
    """
    home: Any = getattr(torch.jit, "_recursive", None)
    create = getattr(home, "create_script_module", None)
    if create is not None:

        @functools.wraps(create)
        def create_script_module(nn_module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            return create(stand_in(nn_module), *args, **kwargs)

        home.create_script_module = create_script_module


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Traces cannot be nested."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is running."""
    counters: list[Any] = [
        getattr(mode, "counter", None) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    ]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = torch.nn.modules.module
    return any(getattr(module, kind, True) or getattr(shared, f"_global{kind}", True) for kind in kinds)
