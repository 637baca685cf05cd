"""The tensors and sizes that tracers put in place of real ones."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder._torch.names import needed, optional

TRACER_TENSORS = (
    needed("torch._subclasses.FakeTensor"),
    needed("torch._subclasses.functional_tensor.FunctionalTensor"),
)
_FakeMode: Callable[..., contextlib.AbstractContextManager[object]] = needed(
    "torch._subclasses.FakeTensorMode"
)
_fake_mode_of = optional("torch._guards.detect_fake_mode", lambda _: None)


def fake_tensors() -> contextlib.AbstractContextManager[object]:
    return _FakeMode(allow_non_fake_inputs=True)


def constant_of(tensor: Tensor) -> Tensor:
    """A real tensor, for one that was made of Python numbers, perhaps among fake ones."""
    constant: Tensor | None = getattr(tensor, "constant", None)
    return tensor if constant is None else constant


def example_of(size: torch.SymInt) -> int | None:
    """The size's value in the example that is being traced. Unlike `int`, this leaves the size free."""
    return size.node.hint  # type: ignore[no-any-return]


def fixed_symbols(tensors: Sequence[Tensor]) -> dict[str, int]:
    """The sizes that were free when the trace began, and that it has since had to fix."""
    shapes = getattr(_fake_mode_of(tensors), "shape_env", None)
    ranges = {} if shapes is None else shapes.var_to_range
    return {str(symbol): int(span.lower) for symbol, span in ranges.items() if span.is_singleton()}
