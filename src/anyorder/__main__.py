"""`python -m anyorder` prints what a bug report needs: versions, the processor, and the usable backends."""

import platform
from importlib import metadata

import torch

import anyorder
from anyorder._bridge.choice import BACKENDS

_VECTOR_FEATURES = ("sse4", "avx", "fma", "neon", "sve")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    try:
        from anyorder._backends.cpu.target import current_target
    except (ImportError, OSError):
        return platform.machine()
    target = current_target()
    present = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    features = " ".join(feature for feature in present if feature.startswith(_VECTOR_FEATURES))
    return f"{target.cpu}, {target.vector_bits}-bit vectors ({features})"


def _try_backend(name: str) -> str:
    """Runs a small layer, since only that proves a backend usable."""
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    stock, x = torch.nn.GRU(3, 5, device=device), torch.randn(4, 2, 3, device=device)
    expected = stock(x)[0]
    try:
        with anyorder.backend(name):
            output = anyorder.convert(stock)(x)[0]
    except RuntimeError as error:
        return f"not usable: {error}"
    return (
        "usable" if torch.allclose(output, expected, atol=1e-3) else "WRONG: it disagrees with torch.nn.GRU"
    )


def main() -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "anyorder": anyorder.__version__,
        "torch": str(torch.__version__),  # Unlike the package's metadata, this names the build.
        **{package: _version(package) for package in ("llvmlite", "numpy", "triton")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "GPUs": ", ".join(gpus) or "none",
        **{f"backend {name}": _try_backend(name) for name in BACKENDS},
    }
    for name, value in facts.items():
        print(f"{name:<16}{value}")


if __name__ == "__main__":
    main()
