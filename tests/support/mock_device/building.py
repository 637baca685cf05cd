"""Compiles `device.cpp`, once for each version of it and of PyTorch. It does not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = Path(__file__).parents[3] / "build" / "mock_device"


def built_library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = f"{torch} {importlib.metadata.version('torch')} {SOURCE.read_text()}"
    library = FOLDER / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            compiling = ["c++", "-std=c++20", "-fPIC", "-shared", "-isystem", torch / "include", SOURCE]
            linking = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*compiling, "-o", unfinished, *linking], check=True)
            unfinished.rename(library)
    return library
