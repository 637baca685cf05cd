"""What the layers need to know about PyTorch's compilers and exporters."""

from anyorder._bridge.capture import exporting_to_onnx, refuse_torchscript, unscriptable
from anyorder._bridge.torch_private import never_compile_alone, set_forward_under_jit_trace

__all__ = [
    "exporting_to_onnx",
    "never_compile_alone",
    "refuse_torchscript",
    "set_forward_under_jit_trace",
    "unscriptable",
]
