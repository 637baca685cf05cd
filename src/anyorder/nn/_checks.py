"""Checks on the arguments of layers and cells.

Cells are also called on the tracer's stand-ins, so these read only `dim()`, `shape`, `dtype` and `device`.
"""

from collections.abc import Sequence

from torch import Tensor

from anyorder._functional.precision import autocast_dtype


class NotATensor(TypeError, AttributeError):
    """A TypeError that also is the AttributeError which torch.nn raises for the same mistake."""


def check_is_tensor(name: str, value: object) -> None:
    if not hasattr(value, "dim"):
        raise NotATensor(f"{name}: expected a tensor, got {type(value).__name__}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], error: type[Exception]) -> None:
    check_is_tensor(name, tensor)
    if tensor.shape != shape:
        raise error(f"{name}: expected shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_dtype(name: str, tensor: Tensor, like: Tensor, error: type[Exception]) -> None:
    if tensor.dtype != like.dtype and (autocast_dtype(tensor) is None or not tensor.dtype.is_floating_point):
        raise error(
            f"{name}: expected dtype {like.dtype}, got {tensor.dtype}. Convert it or the model with .to()"
        )


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise RuntimeError(f"{name}: expected device {like.device}, got {tensor.device}")


def check_state(
    name: str, tensor: Tensor, shape: Sequence[int], like: Tensor, error: type[Exception]
) -> None:
    check_shape(name, tensor, shape, error)
    check_dtype(name, tensor, like, error)
    check_device(name, tensor, like)


def check_rate(name: str, rate: float) -> float:
    if isinstance(rate, bool) or not 0 <= rate <= 1:
        raise ValueError(f"{name}: expected a probability from 0 to 1, got {rate!r}")
    return float(rate)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__"):
            raise TypeError(f"{name}: expected a positive integer, got {size!r}")
        if size < 1:
            raise ValueError(f"{name}: expected a positive integer, got {size!r}")
