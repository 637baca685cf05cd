"""Spares a call its checks, if its module's settings are an earlier call's and its tensors look the same.

At one step of a narrow layer, as in generation, the checks cost more than torch.nn's whole call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyorder import _torch
from anyorder._functional.equations import Relaunch, is_in_a_step, likeness_test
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
        own = _torch.parameters_of(module)
        weights, is_unshadowed = own.values(), not module.__dict__.keys() & own.keys()
        self._module, self._tensors = module, [*arguments, *[w for w in weights if w is not None]]
        self._form = (type(module), is_unshadowed, settings, len(arguments), *own, *map(type, weights))

    def recall(self) -> Units | None:
        for form, is_alike, units in _known.get(id(self._module), ()):
            if form == self._form and is_alike(*self._tensors):
                return units
        return None

    def remember(self, launches: Sequence[Relaunch], weights: Sequence[Mapping[str, Tensor | None]]) -> None:
        """Takes each launch's weights by their attributes' names. A hook may have put others there."""
        own = _torch.parameters_of(self._module)
        if len(launches) != len(weights) or not all(type(x) in _PLAIN and x.is_cpu for x in self._tensors):
            return
        if any(name not in own or own[name] is not w for unit in weights for name, w in unit.items()):
            return
        if not _reads_its_parameters(self._module):
            return
        if len(_known) >= _MOST_MODULES:
            _known.clear()
        names = [[name for name, weight in unit.items() if weight is not None] for unit in weights]
        entry = self._form, likeness_test(self._tensors), list(zip(launches, names, strict=True))
        _known[id(self._module)] = [entry, *_known.get(id(self._module), [])[: _MOST_LOOKS - 1]]


def _reads_its_parameters(module: nn.Module) -> bool:
    """A property or a patch may give the parameter itself in one call only, as dropout does in eval mode."""
    cls: Any = type(module)
    is_usual = cls.__getattr__ is nn.Module.__getattr__ and cls.__getattribute__ is object.__getattribute__
    return is_usual and not any(
        name in vars(module) or hasattr(cls, name) for name in _torch.parameters_of(module)
    )


def may_repeat(module: OpacusAware) -> bool:
    return not torch.compiler.is_dynamo_compiling() and module._opacus is None and not is_in_a_step()
