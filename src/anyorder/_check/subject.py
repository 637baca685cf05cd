"""The user's callable and inputs, as a repeatable function from a flat list of tensors to another."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyorder._check.outputs import Outputs
from anyorder._check.state import (
    RandomState,
    reachable,
    substituted,
    switch_off_deliberate_shortcuts,
    trainable_extras,
)
from anyorder._check.tree import map_tensors, named_tensors


class Call(NamedTuple):
    """One call's floating-point outputs, and the tensors that it was given."""

    outputs: dict[str, Tensor]
    given: dict[str, Tensor]


class Subject:
    """Every call gets copies of all tensors and the same random state, and leaves nothing changed.

    `variables` are the inputs and parameters to differentiate by. With `dtype` or `device`, calls run there.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Any) -> None:
        self.fn = fn
        self.arguments = _as_arguments(inputs)
        self.dtype: torch.dtype | None = None
        self.device: torch.device | None = None
        self.in_eval_mode = False
        self.is_random = False
        self.unopened: dict[str, str] = {}

        args, kwargs = self.arguments
        self.named_arguments = {**dict(zip(_argument_names(fn, len(args)), args, strict=True)), **kwargs}
        self.inputs: dict[str, Tensor] = {}
        found = list(reachable(fn))
        for name, argument in self.named_arguments.items():
            self.inputs.update(named_tensors(argument, name))
            found += reachable(argument, name, depth=0)
        roots = [(name, each) for name, each in found if isinstance(each, nn.Module)]
        self._modules = list({id(each): each for _, root in roots for each in root.modules()}.values())
        found += [item for module in self._modules for item in vars(module).items()]
        self._generators = [each for _, each in found if isinstance(each, torch.Generator)]
        self.parameters = {
            f"{name} (parameter)" if name in self.inputs else name: parameter
            for prefix, root in roots
            for name, parameter in (*root.named_parameters(prefix), *trainable_extras(root, prefix).items())
        }
        for name, parameter in self.parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"parameter '{name}' has no shape yet: call the lazy module once, then check it"
                )

        candidates = {name: x for name, x in self.inputs.items() if _is_continuous(x) and x.numel()}
        marked = {name: x for name, x in candidates.items() if x.requires_grad}
        trainable = {name: x for name, x in self.parameters.items() if x.requires_grad and x.numel()}
        self.variables = _without_aliases({**(marked or self._accepting_grad(candidates)), **trainable})
        checked = {id(x) for x in self.variables.values()}
        self.constants = [
            name for name, x in {**candidates, **self.parameters}.items() if id(x) not in checked
        ]

    @property
    def is_scripted(self) -> bool:
        return any(
            isinstance(x, torch.jit.ScriptModule | torch.jit.ScriptFunction)
            for x in (self.fn, *self._modules)
        )

    def values(self) -> list[Tensor]:
        """Of the variables, with complex numbers as pairs of reals."""
        return [_as_real(self._placed(x)) for x in self.variables.values()]

    @contextmanager
    def call(self, values: Sequence[Tensor]) -> Iterator[Call]:
        """Backward passes belong inside the block, and other calls outside it."""
        stand_ins = {
            id(original): torch.view_as_complex(value) if original.is_complex() else value
            for original, value in zip(self.variables.values(), values, strict=True)
        }
        # A copy is no leaf, so the function may change it in place.
        for key, original in {id(x): x for x in self.inputs.values() if id(x) in stand_ins}.items():
            stand_ins[key] = _copy_laid_out_like(stand_ins[key], original)
        for argument in (*self.arguments[0], *self.arguments[1].values()):
            if isinstance(argument, PackedSequence):
                stand_ins[id(argument.batch_sizes)] = argument.batch_sizes.clone()  # It never leaves the CPU.

        def stand_in(original: Tensor) -> Tensor:
            if id(original) not in stand_ins:
                stand_ins[id(original)] = _copy_laid_out_like(self._placed(original), original)
            return stand_ins[id(original)]

        given = {name: stand_in(x) for name, x in {**self.inputs, **self.parameters}.items()}
        args, kwargs = map_tensors(stand_in, self.arguments)
        random_state = RandomState([x.device for x in given.values()], self._generators)
        try:
            with substituted(self._modules, stand_in):
                for module in self._modules:
                    switch_off_deliberate_shortcuts(module)
                    if self.in_eval_mode:
                        vars(module)["training"] = False
                outputs = Outputs(self.fn(*args, **kwargs))
                self.is_random, self.unopened = random_state.has_advanced(), outputs.unopened
                yield Call({name: _as_real(y) for name, y in outputs.tensors.items()}, given)
        finally:
            random_state.restore()

    def _accepting_grad(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Leaves out those that an op refuses to differentiate by, such as class weights."""

        def accepted(variables: dict[str, Tensor]) -> bool:
            trial = copy.copy(self)
            trial.variables = _without_aliases(variables)
            try:
                with trial.call([value.clone().requires_grad_() for value in trial.values()]):
                    return True
            except RuntimeError:
                return False

        if len(inputs) < 2 or accepted(inputs):
            return inputs
        return {name: x for name, x in inputs.items() if accepted({name: x})} or inputs

    def _placed(self, x: Tensor) -> Tensor:
        if self.dtype is None or not (x.is_floating_point() or x.is_complex()):
            return x.detach().to(self.device)
        dtype = torch.promote_types(self.dtype, torch.cfloat) if x.is_complex() else self.dtype
        return x.detach().to(self.device, dtype)


def _as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor) or hasattr(inputs, "_fields"):
        return (inputs,), {}
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    expected = "a tensor, a tuple of arguments or a dict of keyword arguments"
    raise TypeError(f"inputs must be {expected}, not {type(inputs).__name__}")


def _argument_names(fn: Any, count: int) -> list[str]:
    owner, skipped = getattr(fn, "__self__", None), 0
    if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
        takes_ctx = owner.setup_context is torch.autograd.Function.setup_context
        fn, skipped = owner.forward, int(takes_ctx)
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):  # Most of PyTorch's own functions have no signature.
        return [f"inputs[{i}]" for i in range(count)]
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][skipped:]
    return [names[i] if i < len(names) else f"inputs[{i}]" for i in range(count)]


def _without_aliases(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    first_names = {id(x): name for name, x in reversed(tensors.items())}
    return {name: x for name, x in tensors.items() if first_names[id(x)] == name}


def _is_continuous(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and x.layout == torch.strided


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _copy_laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    """Keeps the user's strides, since a fault may depend on them, unless elements would share memory."""
    if model.layout != torch.strided or model.is_contiguous():
        return x.clone(memory_format=torch.contiguous_format if model.layout == torch.strided else None)
    extent = 1
    for stride, size in sorted(zip(model.stride(), model.shape, strict=True)):
        if size > 1 and stride < extent:
            return x.clone()
        extent += stride * (size - 1)
    return x.new_zeros(extent).as_strided(model.shape, model.stride()).copy_(x)
