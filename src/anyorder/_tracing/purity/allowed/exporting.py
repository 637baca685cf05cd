"""What `torch.export` and `make_fx` put in place of tensors, sizes and modules while they run a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from anyorder._torch import TRACER_TENSORS
from anyorder._tracing.purity.calls import apply
from anyorder._tracing.purity.inert import LEAVES
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs, unchecked

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def unwrapped(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The wrapper only tells a tracer what to do with the call."""
    return apply(watcher, watcher.log.attribute(function, "__wrapped__"), args, kwargs)


LEAVES.update(_SYMBOLS, TRACER_TENSORS)
for _name in ("module_call_wrapper", "module_getattr_wrapper"):
    PYTHON_FUNCTIONS["torch.fx._symbolic_trace", _name] = unwrapped
PYTHON_FUNCTIONS["torch.fx.experimental.proxy_tensor", "__getattr__"] = unchecked
# Their methods at most make the exporter assume something of a size, or note it.
for _class in (*_SYMBOLS, *TRACER_TENSORS):
    PYTHON_FUNCTIONS.update(
        {(_class.__module__, f"{_class.__name__}.{name}"): unchecked for name in vars(_class)}
    )
for _name in ("unary_magic_impl", "binary_magic_impl", "rbinary_magic_impl"):
    PYTHON_FUNCTIONS["torch.fx.experimental.sym_node", _name] = unchecked
