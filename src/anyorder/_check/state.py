"""The state that a call can read or change besides its arguments: modules and random generators."""

import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._check.tree import map_tensors, named_tensors

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SEARCH_DEPTH = 3  # Enough for a lambda that calls a helper that uses `self.model`.


def reachable(value: Any, name: str = "", depth: int = _SEARCH_DEPTH) -> Iterator[tuple[str, Any]]:
    """The modules and generators that a callable is, is bound to or refers to, each with its name."""
    if isinstance(value, nn.Module | torch.Generator):
        yield name, value
    elif inspect.ismethod(value):
        yield from reachable(value.__self__, name, depth)
        if not isinstance(value.__self__, nn.Module):
            yield from reachable(value.__func__, name, depth)
    elif isinstance(value, functools.partial):
        yield from reachable(value.func, name, depth)
        yield from reachable([*value.args, *value.keywords.values()], "args", depth)
    elif depth > 0:
        for inner_name, inner in references(value, name).items():
            yield from reachable(inner, inner_name, depth - 1)


def references(value: Any, name: str) -> dict[str, Any]:
    if inspect.isfunction(value):
        return _variables_of(value)
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{key!r}]": item for key, item in items}
    if inspect.ismodule(value) or inspect.isclass(value):
        return {}
    return {f"{name}.{key}".lstrip("."): item for key, item in getattr(value, "__dict__", {}).items()}


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals that a function mentions, its closure and its default arguments."""
    code = function.__code__
    found = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not yet assigned.
            found[name] = cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    found.update(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    return found | (function.__kwdefaults__ or {})


def _names_in(code: CodeType) -> Iterator[str]:
    """Those in its comprehensions and inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def trainable_extras(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The leaves that require grad among a module's buffers and plain attributes, and its children's."""
    found: dict[str, Tensor] = dict(module.named_buffers(prefix))
    for path, part in module.named_modules(prefix=prefix):
        for key in sorted(vars(part).keys() - _MODULE_INTERNALS):
            found |= named_tensors(vars(part)[key], f"{path}.{key}".lstrip("."))
    known = set(map(id, module.parameters()))
    return {name: x for name, x in found.items() if x.requires_grad and x.is_leaf and id(x) not in known}


@contextmanager
def substituted(modules: Iterable[nn.Module], stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Swaps every tensor that the modules hold, and afterwards undoes that and whatever else was set on them.

    Unlike `functional_call`, it lasts through the backward, where checkpointing reads the weights again.
    """
    with ExitStack() as undo:
        for module in modules:
            attributes = vars(module)
            undo.callback(_reset, attributes, dict(attributes))
            scripted = isinstance(module, torch.jit.ScriptModule)
            tables: list[Any] = [module._parameters, module._buffers]
            for table in tables:
                for key, tensor in list(table.items()):
                    undo.callback(table.__setitem__, key, tensor)
                    table[key] = map_tensors(stand_in, tensor)
            if not scripted:
                for key in attributes.keys() - _MODULE_INTERNALS:
                    attributes[key] = map_tensors(stand_in, attributes[key])
        yield


def switch_off_deliberate_shortcuts(module: nn.Module) -> None:
    """Some of PyTorch's modules give, by design, a gradient that is not the derivative of their output."""
    if isinstance(module, nn.Embedding):
        module.padding_idx = None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.max_norm, module.scale_grad_by_freq = None, False
    # In training, spectral norm refines its estimate outside the graph on every call.
    if any(_is_spectral_norm(part) for part in (module, *module._forward_pre_hooks.values())):
        module.training = False


def _is_spectral_norm(part: object) -> bool:
    kind = type(part)
    return kind.__module__.startswith("torch.") and kind.__name__.endswith("SpectralNorm")


def _reset(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)


class RandomState:
    """Where every generator that a call is likely to draw from stood when this was made."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self._sources: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (generator.get_state, generator.set_state) for generator in (torch.default_generator, *generators)
        ]
        for device in set(devices) - {torch.device("cpu")}:
            backend = torch.get_device_module(device)
            get, put = backend.get_rng_state, backend.set_rng_state
            self._sources.append((functools.partial(get, device), functools.partial(put, device=device)))
        self._sources.append((random.getstate, random.setstate))
        if numpy := sys.modules.get("numpy"):
            self._sources.append((numpy.random.get_state, numpy.random.set_state))
        self._states = [get() for get, _ in self._sources]

    def restore(self) -> None:
        for (_, put), state in zip(self._sources, self._states, strict=True):
            put(state)

    def has_advanced(self) -> bool:
        """Whether one of PyTorch's generators has been drawn from."""
        pairs = zip(self._sources, self._states, strict=True)
        return any(isinstance(state, Tensor) and not torch.equal(get(), state) for (get, _), state in pairs)
