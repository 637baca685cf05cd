"""What PyTorch's tracers see of a scan: one operator, or a refusal.

A kernel writes through raw pointers, so a tracer that was left to watch one would record only `empty`.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import Extent
from anyorder._bridge.flops import offer_formula
from anyorder._bridge.onnx_export import prepare_for_onnx
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Scan
from anyorder._ir.text import to_text

P = ParamSpec("P")
T = TypeVar("T")

LIBRARY = torch.library.Library("anyorder", "DEF")
# Saved programs name this operator, so its schema may only ever gain arguments that have defaults. `extent`
# is [steps, batch] or [steps, batch, groups]. `order` and `saved` only label the launch for `explain`.
LIBRARY.define(
    "scan(str program, Tensor?[] operands, SymInt[] extent, int order=0, int saved=0) -> Tensor[]",
    # A Triton kernel keeps buffers and graphs between calls, which Inductor's CUDA graphs would overwrite.
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe],
)

_text_of = functools.lru_cache(maxsize=512)(to_text)


def as_operator(
    scan: Scan, operands: Operands, extent: Extent, order: int = 0, saved: int = 0
) -> list[Tensor]:
    if exporting_to_onnx():
        prepare_for_onnx(scan)
    offer_formula()
    sizes = [extent.steps, extent.batch, *extent.group_axis]
    return list(torch.ops.anyorder.scan.default(_text_of(scan), list(operands), sizes, order, saved))


def exporting_to_onnx() -> bool:
    """The first two tests spare ordinary calls the import of `torch.onnx`."""
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return (torch.compiler.is_exporting() or is_tracing) and torch.onnx.is_in_onnx_export()


def refuse_torchscript(what: str) -> NoReturn:
    if exporting_to_onnx():
        raise RuntimeError(
            f"anyorder does not support TorchScript for {what}, and torch.onnx.export(dynamo=False) is built "
            "on TorchScript. Pass dynamo=True, which exports it."
        )
    raise RuntimeError(
        f"anyorder does not support TorchScript for {what}, whether by torch.jit.script or torch.jit.trace. "
        "Use torch.export to save a model, or torch.compile to speed it up."
    )


def unscriptable(function: T) -> T:
    """Makes `torch.jit.script` refuse a function before it reads any source."""
    marked: Any = function
    marked.__prepare_scriptable__ = functools.partial(refuse_torchscript, marked.__name__)
    return function


def opaque(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo puts a call of the function in its graph unread, and the function then runs on fake tensors.

    Its arguments must be tensors, numbers and containers of them. The first may be a module-level function.
    """
    _torch.never_compile_alone(function)

    @functools.wraps(function)
    def entry(*args: P.args, **kwargs: P.kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from anyorder._bridge import dynamo  # Importing Dynamo takes seconds.

            return dynamo.call_unread(function, args, kwargs)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            refuse_torchscript(function.__name__)
        return function(*args, **kwargs)

    return unscriptable(entry)
