"""What one recorded run knows of autograd, and what must still be checked when it is launched."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from anyorder._tracing.log import Log


@dataclass
class AutogradState:
    # The slots that are known to require a gradient, and the length of the tape when each began to.
    requiring: dict[int, int] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)  # The slots that were said to require none.
    transforms: int = 0  # How many of `torch.func`'s the step is now inside.
    backward_depth: int = 0
    # In a Function's forward: what to say when it asks whether an input needs a gradient.
    answer: Callable[[Tensor], bool] | None = None
    # These get the tensor in each leaf's slot, and may raise `CheckFailed`. They hold none, and are cached.
    before_launch: list[Callable[[Mapping[int, Any]], None]] = field(default_factory=list)
    before_backward: list[Callable[[], None]] = field(default_factory=list)
    rechecks: list[int] = field(default_factory=list)  # The registers of what a replay has in place of those.

    def register_in(self, log: Log) -> int:
        """Where a replay has an object like this one, to `prepare` and `guard` its launch."""
        return log.register_of_call(functools.partial(_replayed, self.before_launch), *self.rechecks)

    def prepare(self, given: Mapping[int, Any]) -> None:
        for check in self.before_launch:
            check(given)

    def guard(self, results: Sequence[Tensor]) -> None:
        checks = self.before_backward

        def hook(cotangents: object) -> None:
            for check in checks:
                check()

        for node in {result.grad_fn for result in results} if checks else ():
            if node is not None:
                node.register_prehook(hook)


def _replayed(before_launch: list[Any], *before_backward: Callable[[], None]) -> AutogradState:
    return AutogradState(before_launch=before_launch, before_backward=list(before_backward))
