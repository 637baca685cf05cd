"""`torch.jit.script` and `torch.jit.trace`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from anyorder._torch.names import needed, optional

Scripted = TypeVar("Scripted", bound=Callable[..., Any])

tracing_state = needed("torch._C._get_tracing_state", lambda: None)
_set_tracing_state = needed("torch._C._set_tracing_state", lambda _: None)
# It notes the module's name in the trace.
stock_forward_under_jit_trace = optional(
    "torch.nn.Module._slow_forward", lambda module, *args, **kwargs: module.forward(*args, **kwargs)
)


def set_forward_under_jit_trace(module_class: type, forward: Callable[..., Any]) -> None:
    """Where PyTorch no longer calls this, the scans inside still refuse to be traced."""
    module_class._slow_forward = forward  # type: ignore[attr-defined]


def script_if_tracing(function: Scripted) -> Scripted:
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
    state = tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


ScriptFunction: Any = optional("torch.jit.ScriptFunction", type("ScriptFunction", (), {}))


def scripts_unoptimized() -> contextlib.AbstractContextManager[None]:
    """An optimized graph may hold generated kernels, whose ops no dispatch mode sees."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def nodes_of_script(script: Any) -> list[tuple[str, bool, bool]]:
    """For each node of its graph: the kind, whether it gives tensors alone, and whether it takes `out=`."""
    graph, found = script.inlined_graph, []
    blocks = [graph]
    for block in blocks:
        for node in block.nodes():
            blocks += node.blocks()
            types = {str(each.type()) for each in node.outputs()}
            gives_tensors = bool(types) and types <= {"Tensor", "List[Tensor]"}
            found.append(
                (node.kind(), gives_tensors, "!" in node.schema().partition("*")[2].partition("->")[0])
            )
    return found
