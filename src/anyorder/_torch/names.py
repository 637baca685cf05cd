"""Looks PyTorch's private names up, so that one which is gone cannot stop an import."""

import importlib
from typing import Any, NoReturn

import torch

# The needed names that this PyTorch lacks. While there is one, nothing is recorded or compiled.
missing: list[str] = []
# Every path that was looked up, and whether it is needed.
looked_up: dict[str, bool] = {}

_ABSENT: Any = object()


def optional(path: str, otherwise: Any) -> Any:
    """The object at a dotted path, or `otherwise`, which gives the same results by a slower route."""
    looked_up.setdefault(path, False)
    found = _find(path)
    return otherwise if found is _ABSENT else found


def needed(path: str, otherwise: Any = _ABSENT) -> Any:
    """The object at a dotted path. If it is gone, every loop runs as written.

    Give `otherwise` if such a loop uses the name too. By default, the stand-in is a class with no instances.
    """
    looked_up[path] = True
    found = _find(path)
    if found is not _ABSENT:
        return found
    missing.append(path)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"this version of PyTorch has no {path}")

    return type("Missing", (), {"__new__": refuse}) if otherwise is _ABSENT else otherwise


def built_in(names: str) -> list[Any]:
    """Those of these functions and classes that PyTorch's C++ module has."""
    return [found for name in names.split() if (found := _find(f"torch._C.{name}")) is not _ABSENT]


def what_is_missing() -> str | None:
    return f"PyTorch {torch.__version__} has no {missing[0]}" if missing else None


def _find(path: str) -> Any:
    owner, _, name = path.rpartition(".")
    found = getattr(_find(owner), name, _ABSENT) if owner else _ABSENT
    if found is not _ABSENT:
        return found
    try:
        return importlib.import_module(path)
    except ImportError:
        return _ABSENT
