"""Turns one sample of an op into several calls: on other values, with a batch, and with writes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

HUGE = 1e200  # Its square overflows.

# Each pool is short, so that elements tie.
POOLS = {
    "kinks": (0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0),
    "zeros and ones": (0.0, 1.0),
    "large": (0.0, 1.0, 30.5, -30.5, 700.0, -750.25, 1e6),
    "not finite": (0.0, -0.0, 1.0, -1.5, 0.25, HUGE, math.inf, -math.inf, math.nan),
}


class Trial(NamedTuple):
    """`function` takes the tensors. Those in `axes` come in xs, and the step closes over the rest."""

    label: str
    function: Callable[..., list[torch.Tensor]]
    tensors: list[torch.Tensor]
    axes: dict[int, int | None]  # Where the batch lies, by a tensor's position.
    order: int


def as_function(op, sample):
    """The sample's call as a function of its tensors, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    slots = [_Slot(places.index(at)) if at in places else leaf for at, leaf in enumerate(leaves)]
    first, args, kwargs = tree_unflatten(slots, structure)

    def function(*tensors):
        named = {name: _filled(value, tensors) for name, value in kwargs.items()}
        return _tensors_in(op(_filled(first, tensors), *_filled(args, tensors), **named))

    return function, [leaves[at] for at in places]


class _Slot:
    def __init__(self, position):
        self.position = position


def _filled(value, tensors):
    if type(value) in (list, tuple):
        return type(value)([_filled(item, tensors) for item in value])
    return tensors[value.position] if type(value) is _Slot else value


def _tensors_in(result):
    if isinstance(result, (list, tuple)):
        return [tensor for item in result for tensor in _tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def trials_of(op, in_place, sample, random, order):
    function, tensors = as_function(op, sample)
    if not tensors:
        return
    everything = dict.fromkeys(range(len(tensors)))
    plain = Trial("one row", function, tensors, everything, order)
    yield plain
    if len(tensors) > 1:
        yield plain._replace(label="closed over", axes={random.randrange(len(tensors)): None})
    batches = list(_batches(tensors, random))
    for axes in batches:
        yield plain._replace(label=f"batch on {axes}", axes=axes)
    for name, pool in POOLS.items() if any(x.is_floating_point() for x in tensors) else ():
        drawn = [_drawn(x, pool, random) if x.is_floating_point() else x for x in tensors]
        yield plain._replace(label=name, tensors=drawn, order=0 if name == "not finite" else order)
    axes = random.choice([everything, *batches])
    yield Trial("result written", _writing(function, to_result=True), tensors, axes, min(order, 1))
    yield Trial("operand written", _writing(function, to_result=False), tensors, axes, 0)
    if in_place is not None:
        yield Trial("in place", _on_a_view(as_function(in_place, sample)[0]), tensors, axes, min(order, 1))


def _batches(tensors, random):
    """The first axis, and another. Other tensors join the batch where they have an axis of its size."""
    shape = tensors[0].shape
    long = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in long[:1] + random.sample(long[1:], min(1, len(long[1:]))):
        axes = {0: axis}
        for position, other in enumerate(tensors[1:], 1):
            places = [at for at in (axis + other.ndim - len(shape), axis) if 0 <= at < other.ndim]
            places = [at for at in places if other.shape[at] == shape[axis]]
            if places and random.random() < 0.7:
                axes[position] = places[0]
        yield axes


def _drawn(like, pool, random):
    values = torch.tensor(random.choices(pool, k=like.numel()), dtype=torch.float64)
    return values.view(like.shape).to(like.dtype).requires_grad_(like.requires_grad)


def _writing(function, to_result):
    """Shows whether the results share memory with the first operand, and which elements."""

    def written(first, *others):
        first = first.clone()
        results = function(first, *others)
        for target in results[:1] if to_result else [first]:
            target.logical_not_() if target.dtype is torch.bool else target.add_(1)
        return [first, *results]

    return written


def _on_a_view(in_place):
    def written(first, *others):
        base = torch.stack([first, first])
        return [*in_place(base[1], *others), base]

    return written


def failing_calls(op, error_inputs):
    for error in error_inputs:
        function, tensors = as_function(op, error.sample_input)
        is_method = not isinstance(error.sample_input.input, (int, float))
        if tensors and is_method and all(x.device.type == "cpu" for x in tensors):
            yield Trial(
                f"error: {error.error_regex}", function, tensors, dict.fromkeys(range(len(tensors))), 0
            )
