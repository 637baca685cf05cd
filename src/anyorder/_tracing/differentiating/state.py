"""What one recorded run knows of autograd, and what must still be checked when it is launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class AutogradState:
    # The slots that are known to require a gradient, and the length of the tape when each began to.
    requiring: dict[int, int] = field(default_factory=dict)
    transforms: int = 0  # How many of `torch.func`'s the step is now inside.
    backward_depth: int = 0
    # In a Function's forward: what to say when it asks whether an input needs a gradient.
    answer: Callable[[Tensor], bool] | None = None
    # These get the tensor in each leaf's slot, and may raise `CheckFailed`.
    before_launch: list[Callable[[Mapping[int, Any]], None]] = field(default_factory=list)
    before_backward: list[Callable[[], None]] = field(default_factory=list)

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
