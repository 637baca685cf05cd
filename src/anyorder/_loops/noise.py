"""Draws that do not depend on the state are made before the launch, by the loop's own calls in order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Spec
from anyorder._torch import without_torch_function
from anyorder._tracing.recording.proxy import holds_proxy

if TYPE_CHECKING:
    from anyorder._loops.recording import LoopRecorder

_FILLING = {"normal_", "uniform_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_"}
_ALIKE = {"rand_like", "randn_like", "randint_like"}
_MASKING = {"dropout", "dropout1d", "dropout2d", "dropout3d"}


class Noise:
    def __init__(self, steps: int, device: torch.device) -> None:
        self._steps, self._device = steps, device
        self._calls: list[Callable[[], Tensor]] = []
        self._generators: list[torch.Generator] = []
        self._drawn: list[tuple[Tensor, ...]] = []

    def add(self, call: Callable[[], Any], generator: Any) -> tuple[Spec, Callable[[int], Tensor]]:
        self._generators += [generator] * (generator is not None)
        with without_torch_function():
            self._calls.append((torch.enable_grad if torch.is_grad_enabled() else torch.no_grad)()(call))
            restore = self.remembered()
            try:
                sample = call()
            finally:
                restore()
            if type(sample) is not Tensor or sample.device != self._device:
                raise Unfusable("draws random numbers that are not one tensor on the state's device")
            spec, number = Spec(tuple(sample.shape), sample.dtype), len(self._calls) - 1
        return spec, lambda direction: torch.stack(self._all()[number][::direction]).to(spec.dtype)

    def _all(self) -> list[tuple[Tensor, ...]]:
        if not self._drawn:
            self._drawn = list(
                zip(*[[call() for call in self._calls] for _ in range(self._steps)], strict=True)
            )
        return self._drawn

    def remembered(self) -> Callable[[], None]:
        """A function that puts the generators back as they are now."""
        if not self._calls:
            return type(None)
        stack = contextlib.ExitStack()
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if self._device.type not in ("cpu", "meta"):
            module = torch.get_device_module(self._device)
            stack.callback(module.set_rng_state, module.get_rng_state(self._device), self._device)
        for generator in self._generators:
            stack.callback(generator.set_state, generator.get_state())
        return stack.close


def respelled(recorder: LoopRecorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a draw that takes only its shape and type from a tensor."""
    name = getattr(function, "__name__", "")
    if (name not in _FILLING and name not in _ALIKE and name not in _MASKING) or not args:
        return NotImplemented
    x, *others = args
    if holds_proxy([*others, *kwargs.values()]):
        return NotImplemented
    with without_torch_function():
        ones = torch.ones(tuple(x.shape), dtype=x.dtype, device=x.device)
    if name in _ALIKE:
        return recorder.draw(function, (ones, *others), kwargs)
    if name in _FILLING:
        drawn = recorder.draw(lambda *args, **kwargs: function(ones.clone(), *args, **kwargs), others, kwargs)
        return recorder.record(Tensor.copy_, (x, drawn), {})
    options = dict(zip(("p", "train"), others, strict=False)) | kwargs
    if not options.get("training", options.get("train")) or not options.get("p"):
        return NotImplemented
    mask = recorder.draw(lambda: function(ones.clone(), *others, **kwargs), (), {})
    return recorder.record(Tensor.mul_ if options.get("inplace") else Tensor.mul, (x, mask), {})
