"""Records `torch.vmap` within a step. Each call on a sample becomes that call, mapped, on all the samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.decomposing import name_of
from anyorder._lowering.operators import GRADIENT, OWN
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Spec, mapped
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import Recorder
from anyorder._tracing.trees import flatten

if TYPE_CHECKING:
    from anyorder._tracing.host import Host


def _tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    mapped([*args, *kwargs.values()], Tensor, found.append)
    return found


def _with_tensors(args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    given = iter(tensors)

    def fill(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(fill, x))
        return next(given) if isinstance(x, Tensor) else x

    return fill(tuple(args)), {name: fill(value) for name, value in kwargs.items()}


@dataclass(frozen=True)
class _Mapped:
    """A function, mapped over the first axis of some of its tensors. PyTorch's own rules restate it."""

    function: Any
    in_dims: tuple[int | None, ...]

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def on_sample(*tensors: Tensor) -> Any:
            own, keywords = _with_tensors(args, kwargs, tensors)
            return self.function(*own, **keywords)

        with _torch.outside_transforms():
            return torch.vmap(on_sample, self.in_dims)(*_tensors_in(args, kwargs))


class Samples:
    """A sample's proxy shares the slot of the tensor that holds all the samples, and hides its first axis."""

    def __init__(self, recorder: Recorder, count: int) -> None:
        self._recorder, self._count = recorder, count
        self._wholes: dict[int, tuple[Proxy, Proxy]] = {}  # By address, with the sample, which keeps that.

    def sample_of(self, whole: Proxy) -> Proxy:
        sample = self._recorder.proxy(whole.slot, Spec((whole.spec.shape or ())[1:], whole.dtype))
        self._wholes[id(sample)] = sample, whole
        return sample

    def whole_of(self, x: Tensor) -> Any:
        if id(x) in self._wholes:
            return self._wholes[id(x)][1]
        return self._recorder.note(Tensor.expand, (x, self._count, *x.shape), {})

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = _tensors_in(args, kwargs)
        in_dims = tuple([0 if id(x) in self._wholes else None for x in tensors])
        if function in (OWN, GRADIENT):  # Each sample has a gradient of its own, even by what they share.
            wholes = list(map(self.whole_of, tensors))
        elif 0 in in_dims:
            function = _Mapped(function, in_dims)
            wholes = [x if dim is None else self.whole_of(x) for x, dim in zip(tensors, in_dims, strict=True)]
        else:
            return self._recorder.note(function, args, kwargs)
        result = self._recorder.note(function, *_with_tensors(args, kwargs, wholes))
        return (
            self.sample_of(result)
            if type(result) is Proxy
            else type(result)(list(map(self.sample_of, result)))
        )


def vmap(
    host: Host,
    function: Any,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    recorder, start = host.recorder, len(host.recorder.tape)
    if recorder.samples is not None:
        raise Unfusable("calls vmap within vmap", "flatten the mapped axes into one")
    trees = [
        None if dim is None else _moved(recorder, arg, dim, 0)
        for arg, dim in zip(args, _each(in_dims, args), strict=True)
    ]
    counts = [x.shape[0] for x in flatten(trees, "the arguments")[0]]
    if not counts or any(count != counts[0] for count in counts):
        raise Unfusable("calls vmap with no mapped axis, or with axes of different sizes")
    samples = Samples(recorder, counts[0])
    args = tuple(
        [
            arg if tree is None else _on_leaves(samples.sample_of, tree)
            for arg, tree in zip(args, trees, strict=True)
        ]
    )
    recorder.samples = samples
    host.autograd.transforms += 1
    try:
        result = host.watcher.call(function, args, kwargs)
    finally:
        recorder.samples = None
        host.autograd.transforms -= 1
    if recorder.draws_since(start):
        raise Unfusable("draws random numbers within vmap", "draw before it, and pass the noise in")
    with _torch.without_functions():
        result = _on_leaves(samples.whole_of, result)
    if type(out_dims) is int or type(result) is not tuple:
        return _moved(recorder, result, 0, _each(out_dims, [result])[0])
    return tuple(
        [_moved(recorder, y, 0, dim) for y, dim in zip(result, _each(out_dims, result), strict=True)]
    )


def _each(dims: Any, trees: Sequence[Any]) -> Sequence[Any]:
    return dims if type(dims) is tuple else [dims] * len(trees)


def _on_leaves(function: Any, tree: Any) -> Any:
    tensors, structure = flatten(tree, "what vmap maps")
    return structure.build(list(map(function, tensors)))


def _moved(recorder: Recorder, tree: Any, source: Any, destination: Any) -> Any:
    if type(source) is not int or type(destination) is not int:
        raise Unfusable("calls vmap with nested in_dims or out_dims", "give one axis for each argument")
    with _torch.without_functions():
        return _on_leaves(
            lambda x: recorder.record(torch.movedim, (*recorder.current([x]), source, destination), {}), tree
        )
