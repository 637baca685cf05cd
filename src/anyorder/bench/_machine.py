"""The machine and the software that the benchmark runs on."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = ("anyorder", "torch", "llvmlite", "sru", "jax", "onnxruntime", "dnc")


def processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    with suppress(ImportError):  # A GPU image may have no llvmlite.
        from anyorder._backends.cpu.target import current_target

        name += f" ({current_target().cpu}, {current_target().vector_bits}-bit vectors)"
    return f"{name}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {platform.system(): platform.machine(), "Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
