"""ATen's operators: their schemas and decompositions, and the private ones that we call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._torch.names import needed, optional

needed("torch.ops.aten.add.Tensor._schema")
_is_composite: Callable[[Any], bool] = needed("torch._ops.OpOverload._can_decompose", lambda _: False)
HigherOrderOperator = needed("torch._ops.HigherOrderOperator")
assert_in_graph: Callable[[Tensor, str], None] = needed("torch._assert_async", lambda *_: None)
is_all_true = needed("torch._is_all_true")
weight_norm = needed("torch._weight_norm")
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = needed("torch._decomp.decomposition_table", {})
_AUTOCAST_KEYS = {
    kind: needed(f"torch._C.DispatchKey.Autocast{kind.upper()}")
    for kind in ("cpu", "cuda", "mps", "xpu", "hpu")
}
_AUTOCAST_OF_A_PLUGIN = needed("torch._C.DispatchKey.AutocastPrivateUse1")
# A tensor of a subclass that has a shape, a dtype and a device, but no memory.
make_shell = needed("torch.Tensor._make_wrapper_subclass")

TO_COPY = needed("torch.ops.aten._to_copy")
IS_ALL_TRUE = needed("torch.ops.aten._is_all_true")
safe_softmax = needed("torch.ops.aten._safe_softmax")
ASSERT = needed("torch.ops.aten._assert_async.msg")
# Reshapes, and does not mark the result as a view.
unsafe_view: Callable[..., Tensor] = optional("torch.ops.aten._unsafe_view.default", lambda x, _: x.clone())

# Where x equals its bound, clamp used to pass x the whole gradient. It now passes half, or none if the bound
# is a number.
CLAMP_PASSES_TIES = torch.__version__ < "2.14"

# The built-in functions of these go to `__torch_function__`.
FUNCTION_NAMESPACES = [
    needed(f"torch._C.{name}")
    for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft", "_sparse")
]
TensorBase: type = needed("torch._C.TensorBase")
# The `__torch_function__` of a subclass that wants no say, such as `nn.Parameter`.
DISABLED_TORCH_FUNCTION = needed("torch._C._disabled_torch_function_impl")


def is_third_party(definition: Any) -> bool:
    """Whether a function, class or operator is neither PyTorch's nor ours, and so may do anything."""
    module = getattr(definition, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module.split(".")[2] not in ("aten", "prim", "prims", "anyorder")
    return module.partition(".")[0] not in ("torch", "anyorder")


def schema_of(op: Any) -> Any:
    return op._schema


def returns_one_tensor(op: Any) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]


def decomposition_of(op: Any, from_table: bool) -> Callable[..., Any] | None:
    """How PyTorch states an op in others. A composite's derivative is that of its parts by definition."""
    if _is_composite(op):
        return op.decompose  # type: ignore[no-any-return]
    return _DECOMPOSITIONS.get(op) if from_table else None


def is_listed_by_autocast(op: Any, kind: str) -> bool:
    """Whether autocast, on this kind of device, has a rule for the op."""
    return bool(op.has_kernel_for_dispatch_key(_AUTOCAST_KEYS.get(kind, _AUTOCAST_OF_A_PLUGIN)))


def is_composite(op: Any) -> bool:
    """Whether PyTorch runs the op by calling others, which autocast then sees."""
    return _is_composite(op)


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Of an op that is marked as random: attention and dropout are so only at a rate above zero."""
    given = _by_name(op, args, kwargs)
    names = [parameter.name for parameter in op._schema.arguments]
    return given.get("dropout_p", 0) != 0 if "dropout_p" in names else given.get("train") is not False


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


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {parameter.name: arg for parameter, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def stride_of_one_stream(fill: Callable[..., Tensor], dtype: torch.dtype, sizes: Sequence[int]) -> int | None:
    """The stride of a CPU tensor in which one call puts the numbers that calls of these sizes give in turn.

    Uniform floats and integers are drawn one by one. So are normal floats, in a tensor that is short or has
    gaps, and otherwise 16 at a time. Other samplers may seed a stream of MKL's at each call, and give None.
    """
    is_wide = dtype in (torch.float32, torch.float64)
    if fill is Tensor.random_ or (fill is Tensor.uniform_ and is_wide):
        return 1
    if fill is Tensor.normal_ and is_wide:
        return 2 if max(sizes) < 16 else None if any(size % 16 for size in sizes) else 1
    return None
