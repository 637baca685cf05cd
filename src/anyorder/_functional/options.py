"""Options as a grid search or a stored configuration gives them: NumPy's numbers, booleans and arrays."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def from_numpy(value: T) -> T:
    """Python's own number or list for NumPy's. Anything else is returned as it is."""
    return cast(T, value.tolist()) if isinstance(value, (np.generic, np.ndarray)) else value


def with_plain_options(constructor: Callable[P, None]) -> Callable[P, None]:
    """For a constructor that takes no tensor, so that the module holds only Python's own values."""

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, Tensor) else from_numpy(value)

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        constructor(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    return construct
