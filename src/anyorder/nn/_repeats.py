"""Spares a call its checks, if its module's settings are an earlier call's and its tensors look the same.

At one step of a narrow layer, as in generation, the checks cost more than torch.nn's whole call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._functional.equations import Relaunch, likeness_test
from anyorder.nn._adapters.opacus import OpacusAware

Units = list[tuple[Relaunch, list[str]]]  # Each launch of a call, with the names of its weights.

_MOST_MODULES = 256
_MOST_LOOKS = 4  # A critic sees real data, fake data, and a mix that needs a gradient.
_PLAIN = (Tensor, nn.Parameter)

_known: dict[int, list[tuple[object, Callable[..., bool], Units]]] = {}


class Look:
    """A call, as far as its checks and its choice of kernels can tell.

    The test of likeness covers types, devices, dtypes, shapes, and what the dispatcher knows of this thread:
    autocast, tracers, modes and transforms.
    """

    __slots__ = ("_form", "_module", "_tensors")

    def __init__(self, module: nn.Module, settings: object, arguments: Sequence[Any]) -> None:
        weights = module._parameters.values()
        self._module, self._tensors = module, [*arguments, *[w for w in weights if w is not None]]
        self._form = (settings, len(arguments), *module._parameters, *map(type, weights))

    def recall(self) -> Units | None:
        for form, is_alike, units in _known.get(id(self._module), ()):
            if form == self._form and is_alike(*self._tensors):
                return units
        return None

    def remember(self, launches: Sequence[Relaunch], weights: Sequence[Mapping[str, Tensor | None]]) -> None:
        """Takes each launch's weights by their attributes' names. A hook may have put others there."""
        own = self._module._parameters
        if len(launches) != len(weights) or not all(type(x) in _PLAIN and x.is_cpu for x in self._tensors):
            return
        if any(name not in own or own[name] is not w for unit in weights for name, w in unit.items()):
            return
        if len(_known) >= _MOST_MODULES:
            _known.clear()
        names = [[name for name, weight in unit.items() if weight is not None] for unit in weights]
        entry = self._form, likeness_test(self._tensors), list(zip(launches, names, strict=True))
        _known[id(self._module)] = [entry, *_known.get(id(self._module), [])[: _MOST_LOOKS - 1]]


def may_repeat(module: OpacusAware) -> bool:
    return not torch.compiler.is_dynamo_compiling() and module._opacus is None
