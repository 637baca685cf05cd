"""The GPU backend: a scheduled scan as generated Triton kernels and PyTorch's matrix products."""

import torch

from anyorder._backends.kernel import Kernel, Unsupported
from anyorder._transforms.schedule import Schedule


def compile_kernel(schedule: Schedule, device: torch.device) -> Kernel:
    """Raises Unsupported if Triton is missing, cannot run on the device, or cannot fuse the body."""
    try:
        from anyorder._backends.triton.kernel import TritonKernel
        from anyorder._backends.triton.toolchain import toolchain_for
    except ImportError as error:
        if (error.name or "").startswith("anyorder"):
            raise
        raise Unsupported(f"Triton 3.6 or later did not load ({error})") from error
    return TritonKernel(schedule, device, toolchain_for(device), guarded=device.type == "cuda")
