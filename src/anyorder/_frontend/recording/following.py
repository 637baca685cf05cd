"""Finds the batch axis of a step's outputs while the step really runs, as a plain loop's does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyorder._frontend.lowering.axes import MixesRows, Placement, Placements
from anyorder._frontend.lowering.decomposing import decompose
from anyorder._frontend.lowering.tape import Entry, Kind, Leaf, Spec, mapped
from anyorder._frontend.lowering.terms import Terms
from anyorder._frontend.recording.freezing import Freezer
from anyorder._frontend.refusal import Unfusable


class Follower(TorchFunctionMode):
    """Each call goes through the same analysis as a fused step's, so both mask padding along one axis."""

    def __init__(
        self, batch: int, device: torch.device, tensors: Sequence[Tensor], axes: Sequence[int | None]
    ) -> None:
        super().__init__()
        self._batch, self._freezer = batch, Freezer(device, None, True)
        # By address, with the tensor, which keeps that unique.
        self._known: dict[int, tuple[Tensor, Placement]] = {
            id(x): (x, Placement(axis)) for x, axis in zip(tensors, axes, strict=True) if axis is not None
        }

    def batch_axis(self, tensor: Tensor) -> int | None:
        """If the batch was lost on the way, the first axis of its size."""
        known = self._known.get(id(tensor))
        if known is not None and tensor.shape[known[1].axis] == self._batch:
            return known[1].axis
        return tensor.shape.index(self._batch) if self._batch in tensor.shape else None

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        tensors: list[Tensor] = []
        mapped([*args, *kwargs.values()], Tensor, tensors.append)
        sources = [self._known[id(x)] for x in tensors if id(x) in self._known]
        members = (
            result if isinstance(result, (tuple, list)) else [args[0] if result is None and args else result]
        )
        results = [member for member in members if isinstance(member, Tensor)]
        if sources and results:
            for tensor, placement in zip(results, self._through(function, args, kwargs), strict=False):
                if placement is not None:
                    self._known[id(tensor)] = tensor, placement
            for tensor in results:  # An op that is not understood, or mixes rows, but keeps the shape.
                alike = [placement for source, placement in sources if source.shape == tensor.shape]
                if alike:
                    self._known.setdefault(id(tensor), (tensor, alike[0]))
        return result

    def _through(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Placement | None]:
        terms, found = Terms(), Placements(self._batch)
        try:
            call, operands = self._freezer.call(function, args, kwargs, False)
            decomposed = decompose(call)
            for slot, operand in enumerate(operands):
                terms.replay(Leaf(Spec(tuple(operand.shape), operand.dtype), Kind.SEQUENCE), is_own=True)
                if id(operand) in self._known:
                    found[terms[slot]] = self._known[id(operand)][1]
            terms.replay(Entry(decomposed, tuple(range(len(operands)))))
            slots = [len(operands) + at for at in range(len(decomposed.returned))] or [0]
            results = [terms[slot] for slot in slots]
            for application in terms.applications:
                found.follow(application)
        except (Unfusable, MixesRows):
            return []
        return [found.get(term) for term in results]
