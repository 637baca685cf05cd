"""What the layers need to know about PyTorch's compilers and exporters."""

from anyorder._bridge.capture import exporting_to_onnx, refuse_torchscript
from anyorder._bridge.onnx_export import mark_of_our_nodes
from anyorder._torch import (
    never_compile_alone,
    outside_jit_trace,
    script_if_tracing,
    script_in_place_of_models,
    set_forward_under_jit_trace,
)

__all__ = [
    "exporting_to_onnx",
    "mark_of_our_nodes",
    "never_compile_alone",
    "outside_jit_trace",
    "refuse_torchscript",
    "script_if_tracing",
    "script_in_place_of_models",
    "set_forward_under_jit_trace",
]
