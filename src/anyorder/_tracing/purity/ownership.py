"""Which objects the step made, and so may change."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import GeneratorType
from typing import Any, TypeVar

import numpy as np

from anyorder._tracing.purity.errors import on_the_steps_behalf

T = TypeVar("T")

_MUTABLE = frozenset({list, dict, set, OrderedDict, defaultdict, deque, np.ndarray, GeneratorType})


class Ownership:
    """Keeps what it holds alive, so that no other object can take its address.

    An iterator is adopted only if advancing it natively runs nothing unwatched.
    """

    def __init__(self) -> None:
        self._made: dict[int, object] = {}
        self.has_arrays = False

    def adopt(self, value: T) -> T:
        self._made[id(value)] = value
        return value

    def owns(self, value: object) -> bool:
        return id(value) in self._made

    @on_the_steps_behalf
    def result_of(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls natively. A result to which nobody else refers is new, and the step's own."""
        result = function(*args, **kwargs)
        if type(result) in _MUTABLE:
            # What a lone local counts depends on the version of Python, and on debuggers.
            lone = object()
            if sys.getrefcount(result) == sys.getrefcount(lone):
                self._made[id(result)] = result
                self.has_arrays |= type(result) is np.ndarray
        return result

    def owns_memory_of(self, array: Any) -> bool:
        root = _root(array)
        return self.owns(root) and root.base is None

    def give_up_arrays(self, value: Any) -> None:
        """A tensor may share an array's memory, and the recorder would not see a later edit of the array."""
        if issubclass(type(value), np.ndarray):
            self._made.pop(id(_root(value)), None)
        elif issubclass(type(value), (tuple, list)):
            for item in value:
                self.give_up_arrays(item)


def _root(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
