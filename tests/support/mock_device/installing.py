"""Puts the device in place, and fills in what PyTorch's Python side and its CUDA kernels would provide."""

import ctypes
import sys

from support.mock_device.building import built_library

KIND = None
library = None


def install(kind):
    global KIND, library
    assert "torch" not in sys.modules, "PyTorch looks for its devices only once"
    KIND, library = kind, ctypes.CDLL(built_library())
    library.mock_install(kind == "mps")

    from support.mock_device import patches

    patches.patch_cuda(library) if kind == "cuda" else patches.patch_mps()


def variable(name):
    return ctypes.c_int.in_dll(library, f"mock_{name}")
