"""TorchScript functions. One whose graph only computes is a single call of PyTorch, as any operator is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from anyorder import _torch
from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.calls import call_torch
from anyorder._tracing.purity.rules import CALLABLE_OBJECTS, Args, Kwargs

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

# These give the same on stand-ins as on real tensors, or else read a value in a way that the recorder sees.
_HARMLESS = {
    *[f"prim::{name}" for name in ("If", "Loop", "NumToTensor", "dtype", "unchecked_cast", "Uninitialized")],
    *[f"prim::{kind}{action}" for kind in ("List", "Tuple") for action in ("Construct", "Unpack")],
    *("prim::TupleIndex", "prim::ConstantChunk", "prim::RaiseException"),
    *[f"aten::{name}" for name in ("size", "dim", "numel", "len", "__getitem__", "Float", "Int", "Bool")],
    *[
        f"aten::{name}"
        for name in ("add", "sub", "mul", "div", "floordiv", "remainder", "neg", "pow", "sqrt")
    ],
    *[f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "__not__", "__is__", "__isnot__")],
}
_REMEDY = "call the Python function that it was made from"


@functools.lru_cache(maxsize=256)
def _as_operator(script: Any) -> tuple[Callable[..., Any], bool]:
    """Also tells whether it passes `out=`."""
    nodes = _torch.nodes_of_script(script)
    for kind, gives_tensors, _ in nodes:
        is_operator = kind.startswith("aten::") and gives_tensors and kind != "aten::requires_grad_"
        if not (is_operator or kind in _HARMLESS or (kind == "prim::Constant" and not gives_tensors)):
            raise Unfusable(f"calls {script.name}, a TorchScript function that uses {kind}", _REMEDY)

    def operator(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if has_torch_function(tensors):
            return handle_torch_function(operator, tensors, *args, **kwargs)
        with _torch.scripts_unoptimized():
            return script(*args, **kwargs)

    operator.__name__ = f"TorchScript's {script.name}"  # It must not pass for an op of that name.
    return operator, any(has_out for *_, has_out in nodes)


def _fixed(value: Any) -> Any:
    """A stand-in for a number that may change gives its present value, and sees to it that this holds."""
    is_stand_in = type(value).__module__.startswith("anyorder.") and value.__class__ in (bool, int, float)
    return value.__class__(value) if is_stand_in else value


def _call_script(watcher: Watcher, script: Any, args: Args, kwargs: Kwargs) -> Any:
    watcher.log.pin(script)
    operator, has_out = _as_operator(script)
    args, kwargs = tuple(map(_fixed, args)), {name: _fixed(x) for name, x in kwargs.items()}
    given = *args, *kwargs.values()
    if not all(x is None or type(x) in (bool, int, float) or issubclass(type(x), Tensor) for x in given):
        raise Unfusable(f"passes more than tensors and fixed numbers to TorchScript's {script.name}", _REMEDY)
    if (
        torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled()
        or (has_out and torch.is_grad_enabled())
    ):
        raise Unfusable(f"calls TorchScript's {script.name} under autocast, or with out=", _REMEDY)
    return call_torch(watcher, operator, args, kwargs)


CALLABLE_OBJECTS[_torch.ScriptFunction] = _call_script
