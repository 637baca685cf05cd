"""The text of a replay. It holds only names that are made here: every value is bound to one as a constant."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

_MOST_LOOSE_CALLS = 64


class Line(NamedTuple):
    text: str
    is_late: bool  # It works on tensors, or needs a line that does. These run after all the others.
    is_strict: bool  # It compares a number or a size, which a loose replay does not.


class Script:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = f"k{len(self._names)}"
            self._constants[name] = value
        return name

    def add(self, text: str, is_late: bool = False, is_strict: bool = False) -> None:
        self.lines.append(Line(text, is_late, is_strict))

    def miss_if(self, test: str, is_late: bool = False, is_strict: bool = False) -> None:
        self.lines.append(Line(f"if {test}: return None", is_late, is_strict))

    def function(
        self, parameters: Sequence[str], last_tests: Sequence[str], results: Sequence[str], loosely: bool
    ) -> Callable[..., list[Any] | None]:
        """`last_tests` make it miss too, and come before the late lines. So does any exception."""
        lines = [line for line in self.lines if not (loosely and (line.is_strict or line.is_late))]
        body = [
            *[line.text for line in lines if not line.is_late],
            *[f"if {test}: return None" for test in last_tests],
            *[line.text for line in lines if line.is_late],
            f"return [{', '.join(results)}]",
        ]
        text = "\n  ".join([f"def replay({', '.join(parameters)}):\n try:", *body])
        namespace = {**self._constants, "__name__": __name__}
        exec(_compiled(f"{text}\n except Exception:\n  return None"), namespace)
        replay: Callable[..., list[Any] | None] = namespace.pop("replay")
        return _expiring(replay) if loosely else replay


def _expiring(replay: Callable[..., list[Any] | None]) -> Callable[..., list[Any] | None]:
    """A number that a loose replay lets differ may come to decide, so it is good for only so many calls."""
    calls = itertools.count()
    return lambda *roots: replay(*roots) if next(calls) < _MOST_LOOSE_CALLS else None


# Steps that differ only in sizes or values have one text.
@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<anyorder replay>", "exec")
