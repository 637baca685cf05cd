"""Watches what a step can reach, to notice its side effects and to undo those of tracing it."""

import functools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyorder._bridge.torch_private import module_parts, unrecorded, version_of
from anyorder._bridge.tracing.proxy import Proxy
from anyorder._bridge.tracing.symbols import Unfusable

# These keep the walk short beside the tracing itself. Counters and running statistics are small and near.
_MOST_OBJECTS = 512
_MOST_ITEMS = 64
_MOST_ELEMENTS = 16_384

_ABSENT = object()
_VALUES = (int, float, bool, str, bytes, type(None))
_INERT = frozenset({*_VALUES, object, nn.Parameter, torch.dtype, torch.device, torch.Size})
_LIBRARIES = ("torch.", "numpy.", "anyorder._")

Names = tuple[str, ...]
Snapshot = list[Any]


class Surroundings:
    """The variables, attributes, containers, small tensors and random generators that a step's code names."""

    def __init__(self, step: Callable[..., Any], device: torch.device) -> None:
        # Each is an object, a function that reads its state, and one that puts a state back.
        self._watched: list[tuple[Any, Callable[[Any], Any], Callable[[Any, Any], Any]]] = []
        self.code: list[CodeType] = []  # Of the user's functions that the step can reach.
        self._pending: deque[tuple[Any, Names]] = deque([(step, ())])
        self._visit_generator(torch.default_generator)
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            self._watched.append((device, module.get_rng_state, lambda d, old: module.set_rng_state(old, d)))
        self._default_generators = len(self._watched)
        seen: dict[tuple[int, Names], Any] = {}
        while self._pending and len(seen) < _MOST_OBJECTS:
            thing, names = self._pending.popleft()
            key = (id(thing), () if isinstance(thing, (FunctionType, Tensor)) else names)
            if key not in seen:
                seen[key] = thing  # Held, so that its id is not reused.
                self._visit(thing, names)

    def snapshot(self) -> Snapshot:
        with unrecorded():
            return [read(thing) for thing, read, _ in self._watched]

    def same_but_for_draws(self, a: Snapshot, b: Snapshot) -> bool:
        """Leaves out PyTorch's default generators, which all threads share."""
        return same(a[self._default_generators :], b[self._default_generators :])

    def restore(self, snapshot: Snapshot) -> None:
        with unrecorded():
            for (thing, read, write), old in zip(self._watched, snapshot, strict=True):
                if not same(read(thing), old):
                    write(thing, old)

    def _follow(self, things: Any, names: Names) -> None:
        self._pending.extend([(thing, names) for thing in things if type(thing) not in _INERT])

    def _visit(self, thing: Any, names: Names) -> None:
        if isinstance(thing, FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, nn.Module):
            self._visit_module(thing, names)
        elif isinstance(thing, Tensor):
            if not isinstance(thing, Proxy) and not thing.requires_grad:
                self._watched.append((thing, _read_tensor, _write_tensor))
        elif isinstance(thing, ModuleType):
            if thing is random:
                self._visit_generator(random)
            elif thing.__name__ == "numpy.random" or (thing is np and "random" in names):
                self._visit_generator(np.random)
        elif isinstance(thing, (tuple, list, dict, set, deque)):
            if not isinstance(thing, tuple):
                self._watched.append((thing, _read_container, _write_container))
            if len(thing) <= _MOST_ITEMS:
                self._follow(thing.values() if isinstance(thing, dict) else thing, names)
        elif isinstance(thing, MethodType):
            self._follow([thing.__func__, thing.__self__], _names_in(getattr(thing, "__code__", None)))
        elif isinstance(thing, BuiltinMethodType):
            self._follow([thing.__self__], ())
        elif isinstance(thing, functools.partial):
            arguments = [thing.func, *thing.args, *thing.keywords.values()]
            self._follow(arguments, _names_in(getattr(thing.func, "__code__", None)))
        elif isinstance(thing, (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)):
            self._visit_generator(thing)
        elif isinstance(thing, Iterator) and "next" in names:
            # Refused before tracing, which would take items that cannot be put back.
            raise Unfusable("takes values from an iterator")
        elif isinstance(thing, np.ndarray):
            if thing.size <= _MOST_ELEMENTS and not thing.dtype.hasobject:
                self._watched.append((thing, np.ndarray.tobytes, _write_array))
        elif isinstance(thing, type):
            self._visit_class(thing, names)
        elif hasattr(thing, "__dict__"):
            self._visit_object(thing, names)

    def _visit_function(self, function: FunctionType) -> None:
        if _is_library_code(function):
            return
        self.code.append(function.__code__)
        names, cells = _names_in(function.__code__), function.__closure__ or ()
        if cells:
            self._watched.append((cells, _read_cells, _write_cells))
        self._follow([*_read_cells(cells), *(function.__defaults__ or ())], names)
        self._visit_variables(function.__globals__, names)
        if function.__dict__:
            self._follow([function.__dict__], names)

    def _visit_module(self, module: nn.Module, names: Names) -> None:
        self._visit_object(module, names)
        children, buffers, hooks = module_parts(module)
        if children:
            # A container's children run without being named, and then only their own code reaches into them.
            self._pending.extend([(child, names if key in names else ()) for key, child in children.items()])
        if buffers or hooks:
            self._follow([buffers, *hooks], ())

    def _visit_object(self, thing: Any, names: Names) -> None:
        for method, its_names in _methods_named(thing.__class__, names):
            self._pending.extend([(method, its_names), (thing, its_names)])
        if names and isinstance(vars(thing), dict):
            self._visit_variables(vars(thing), names)
        self._visit_class(thing.__class__, names)

    def _visit_class(self, owner: type, names: Names) -> None:
        for place in _class_attributes_named(owner, names):
            self._watched.append((place, _read_attribute, _write_attribute))
            self._follow([_read_attribute(place)], names)

    def _visit_variables(self, variables: dict[str, Any], names: Names) -> None:
        self._watched.append(((variables, names), _read_variables, _write_variables))
        self._follow([variables[name] for name in names if name in variables], names)

    def _visit_generator(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            self._watched.append(
                (generator.bit_generator, lambda g: g.state, lambda g, s: setattr(g, "state", s))
            )
        elif hasattr(generator, "get_state"):
            self._watched.append((generator, lambda g: g.get_state(), lambda g, old: g.set_state(old)))
        elif not isinstance(generator, random.SystemRandom):
            self._watched.append((generator, lambda g: g.getstate(), lambda g, old: g.setstate(old)))


def same(a: Any, b: Any) -> bool:
    """Whether two states are equal. A proxy equals only itself."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Proxy):
        return False
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, Tensor):
        return _same_tensor(torch.func.debug_unwrap(a), torch.func.debug_unwrap(b))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return isinstance(a, _VALUES) and (a == b or (a != a and b != b))


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if a.is_meta or (a.data_ptr() == b.data_ptr() and a.stride() == b.stride()):
        return True
    if a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr():
        return False  # Two parts of one tensor, as masks[t] gives: even if equal, the next may differ.
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _is_library_code(code: FunctionType | type) -> bool:
    return (code.__module__ or "").startswith(_LIBRARIES)


@functools.lru_cache(maxsize=128)
def _methods_named(owner: Any, names: Names) -> list[tuple[FunctionType, Names]]:
    """The user's methods that code with these names may call, and the names in each."""
    found = [vars(base).get(name) for base in owner.__mro__ for name in ("__call__", "forward", *names)]
    methods = [method for method in found if isinstance(method, FunctionType)]
    return [(method, _names_in(method.__code__)) for method in methods if not _is_library_code(method)]


@functools.lru_cache(maxsize=128)
def _class_attributes_named(owner: type, names: Names) -> list[tuple[type, str]]:
    """The data, as opposed to methods and properties, that the user's classes keep under these names."""
    return [
        (base, name)
        for base in owner.__mro__
        if not _is_library_code(base)
        for name in names
        if name in vars(base) and not name.startswith("__") and not hasattr(vars(base)[name], "__get__")
    ]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType | None) -> Names:
    """The globals and attributes that a function, or one defined in it, mentions."""
    if code is None:
        return ()
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner)]
    return tuple(dict.fromkeys([*code.co_names, *nested]))


def _read_cells(cells: tuple[CellType, ...]) -> list[Any]:
    contents = []
    for cell in cells:
        try:
            contents.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            contents.append(_ABSENT)
    return contents


def _write_cells(cells: tuple[CellType, ...], contents: list[Any]) -> None:
    for cell, old, new in zip(cells, contents, _read_cells(cells), strict=True):
        if old is not _ABSENT:
            cell.cell_contents = old
        elif new is not _ABSENT:
            del cell.cell_contents


def _read_variables(place: tuple[dict[str, Any], Names]) -> list[Any]:
    variables, names = place
    return [variables.get(name, _ABSENT) for name in names]


def _write_variables(place: tuple[dict[str, Any], Names], values: list[Any]) -> None:
    variables, names = place
    for name, old in zip(names, values, strict=True):
        if old is _ABSENT:
            variables.pop(name, None)
        else:
            variables[name] = old


def _read_attribute(place: tuple[type, str]) -> Any:
    owner, name = place
    return getattr(owner, name, _ABSENT)


def _write_attribute(place: tuple[type, str], old: Any) -> None:
    owner, name = place
    setattr(owner, name, old)


def _read_container(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    # Only the growth of a long list is watched: it may be a whole data set.
    return (
        len(container) if isinstance(container, list) and len(container) > _MOST_ELEMENTS else list(container)
    )


def _write_container(container: Any, old: Any) -> None:
    if isinstance(old, int):
        del container[old:]
        return
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(old)


def _write_array(array: Any, old: bytes) -> None:
    array[...] = np.frombuffer(old, array.dtype).reshape(array.shape)


def _read_tensor(tensor: Tensor) -> tuple[int, Tensor | None]:
    is_cheap = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return version_of(tensor), tensor.clone() if is_cheap and tensor.numel() <= _MOST_ELEMENTS else None


def _write_tensor(tensor: Tensor, old: tuple[int, Tensor | None]) -> None:
    if old[1] is not None:
        tensor.copy_(old[1])
