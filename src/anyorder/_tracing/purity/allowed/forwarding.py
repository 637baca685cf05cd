"""Wrappers of other libraries that do much bookkeeping, but here change nothing and only call a function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anyorder import _torch
from anyorder._tracing.purity.allowed.exporting import unwrapped
from anyorder._tracing.purity.calls import apply, program_of
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs, unchecked

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher


def _call_with_fast_weights(watcher: Watcher, forward: Any, args: Args, kwargs: Kwargs) -> Any:
    """`higher` sets a module's weights at every call, nearly always to those that it has."""
    watcher.log.spoil("calls a module that `higher` has patched")
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True))
    (box,), start, module = cells["params_box"].cell_contents, cells["params_offset"].cell_contents, args[0]
    if "params" not in kwargs and not module.direct_submodule_call and box is not None:
        weights = zip(module._param_names, box[start:], strict=False)
        if all(_torch.parameters_of(module)[name] is weight for name, weight in weights):
            return apply(watcher, cells["true_forward"].cell_contents, args, kwargs)
    return interpret(watcher, forward, program_of(forward), args, kwargs)


def _checkpoint(watcher: Watcher, checkpoint: Any, args: Args, kwargs: Kwargs) -> Any:
    """The newer form changes only what is saved, which the compiler chooses for itself."""
    if args and kwargs == {"use_reentrant": False}:
        return apply(watcher, args[0], args[1:])
    return interpret(watcher, checkpoint, program_of(checkpoint), args, kwargs)


def _as_written(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.compile` and `torch.compiler.disable` only say who runs a function."""
    return apply(watcher, watcher.log.look(_torch.uncompiled, function), args, kwargs)


PYTHON_FUNCTIONS["higher.patch", "patched_forward"] = _call_with_fast_weights
PYTHON_FUNCTIONS["torch.utils.checkpoint", "checkpoint"] = _checkpoint
PYTHON_FUNCTIONS["torch._compile", "inner"] = unwrapped
PYTHON_FUNCTIONS["torch._dynamo.eval_frame", "compile_wrapper"] = _as_written
PYTHON_FUNCTIONS["torch._dynamo.eval_frame", "_fn"] = _as_written
# Once anything has been compiled, every new module is noted in a weak table that only Dynamo reads.
PYTHON_FUNCTIONS["torch._dynamo.mutation_guard", "tag"] = unchecked
