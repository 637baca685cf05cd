"""The autograd engine: its graph, its nodes, and the `checkpoint` call that is saving tensors."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor

from anyorder._torch.names import needed, optional

ContextBase: type = needed("torch._C._FunctionBase")  # Of every `ctx`.
_Function = torch.autograd.Function
_APPLY = getattr(_Function.apply, "__func__", None)
_will_execute = optional("torch._C._will_engine_execute_node", lambda _: True)
_top_hooks = needed("torch._C._autograd._top_saved_tensors_default_hooks", lambda _: None)
# A number for each call of the engine. Without it, each question is asked afresh.
running_backward: Callable[[], int] = optional("torch._C._current_graph_task_id", itertools.count().__next__)
_clear_saved = optional("torch.autograd.Function.maybe_clear_saved_tensors", lambda _: None)
_unpack = optional("torch._C._autograd.SavedTensor.unpack", lambda _: None)
_CAN_FORESEE = all(
    optional(f"torch._C.{name}", None) for name in ("_will_engine_execute_node", "_current_graph_task_id")
)
is_profiling: Callable[[], bool] = optional("torch.autograd._profiler_enabled", lambda: True)


def function_applied_by(method: Any) -> type | None:
    """The `autograd.Function` whose stock `apply` this bound method is. From PyTorch 2.14 it is built in."""
    if type(method) is BuiltinMethodType:
        owner = method.__self__
        is_apply = method.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, _Function)
        return owner if is_apply and _APPLY is None else None  # type: ignore[return-value]
    return method.__self__ if type(method) is MethodType and method.__func__ is _APPLY else None  # type: ignore[return-value]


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


def input_nodes(ctx: Any, inputs: Sequence[object]) -> list[Any]:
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


def will_surely_execute(node: Any) -> bool | None:
    """As `will_execute`, but None wherever that would only guess."""
    return will_execute(node) if _CAN_FORESEE else None


def free_saved_unless_retained(ctx: Any) -> None:
    """Does for a Function's node what the running backward does for those that it passes."""
    _clear_saved(ctx)


def changed_since_saved(ctx: Any, count: int) -> list[int]:
    """Which of a Function's first saved tensors, all inputs, are known to have been changed in place."""
    changed = []
    for position in range(count):
        try:
            _unpack(ctx._raw_saved_tensors[position])
        except RuntimeError as error:
            changed += [position] * ("inplace" in str(error))
    return changed


def excuse_change(ctx: Any, position: int) -> None:
    """PyTorch does not check the version of a saved tensor that has hooks."""
    ctx._raw_saved_tensors[position].register_hooks(Tensor.detach, lambda tensor: tensor)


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
