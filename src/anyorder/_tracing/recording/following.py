"""Finds the batch axis of a step's outputs while the step really runs, as a plain loop's does."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from anyorder import _torch
from anyorder._backends.warning import warn_once
from anyorder._bridge.faults import UNKNOWN_TORCH, fault_in_words
from anyorder._lowering.axes import MixesRows, Placement, Placements, placements
from anyorder._lowering.decomposing import decompose
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.table import RULES, entry_for
from anyorder._lowering.tape import GENERATOR, Entry, Kind, Leaf, Spec, mapped
from anyorder._lowering.terms import Term, Terms
from anyorder._tracing.recording.freezing import Freezer

_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)  # They end a Python loop over the rows.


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
        self._parts: dict[int, Tensor] = {}  # What is made of some rows, and has no axis for them.
        self._is_lost = UNKNOWN_TORCH is not None

    def placement_of(self, tensor: Tensor) -> Placement | None:
        """If the batch was lost on the way, the first axis of its size."""
        known = None if self._is_lost else self._known.get(id(tensor))
        if known is not None and known[1].axis < tensor.ndim:
            axis, inner = known[1]
            if tensor.shape[axis] % (self._batch * inner) == 0:
                return known[1]
        if self._batch > 1 and tensor.shape.count(self._batch) > 1:
            warn_once(
                f"anyorder cannot tell which axis of a y of shape {tuple(tensor.shape)} holds the batch, and "
                "applies lengths along the first of the batch's size"
            )
        return Placement(tensor.shape.index(self._batch)) if self._batch in tensor.shape else None

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self._is_lost:
            return result
        tensors: list[Tensor] = []
        mapped([*args, *kwargs.values()], Tensor, tensors.append)
        sources = [self._known[id(x)] for x in tensors if id(x) in self._known]
        members = (
            result if isinstance(result, (tuple, list)) else [args[0] if result is None and args else result]
        )
        results = [member for member in members if isinstance(member, Tensor)]
        has_parts = any(id(x) in self._parts for x in tensors)
        if has_parts and not sources and function in _JOINS and len(tensors) == self._batch:
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % result.ndim
            self._known[id(result)] = result, Placement(axis, result.shape[axis] // self._batch or 1)
        elif sources and results:
            followed = self._through(function, args, kwargs)
            for tensor, placement in zip(results, followed or [], strict=False):
                if placement is not None:
                    self._known[id(tensor)] = tensor, placement
            for tensor in results:
                # An op that mixes rows may keep the shape. PyTorch's batched ops keep their leading axes.
                for source, placement in sources:
                    kept = slice(placement.axis + 1 if followed is None else None)
                    if source.shape[kept] == tensor.shape[kept]:
                        self._known.setdefault(id(tensor), (tensor, placement))
            if args and results[0] is args[0]:
                self._note_write(results[0])
        if sources or has_parts:
            self._parts.update({id(x): x for x in results if id(x) not in self._known})
        return result

    def outside_rows(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, int]:
        """Before a call: the batch axis of each tensor, by address, that has rows but was not followed."""
        axes: dict[int, int] = {}
        if not self._is_lost:
            self._through(function, args, kwargs, axes)
        return axes

    def _note_write(self, view: Tensor) -> None:
        """Rows that are written to a view are in its base too."""
        base = _torch.base_of(view)
        if base is not None and id(view) in self._known:
            wanted = self._batch, view.stride(self._known[id(view)][1].axis)
            for axis, found in enumerate(zip(base.shape, base.stride(), strict=True)):
                if found == wanted:
                    self._known.setdefault(id(base), (base, Placement(axis)))

    def _through(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outside: dict[int, int] | None = None,
    ) -> list[Placement | None] | None:
        """Nothing if the call mixes rows, and None if it is not understood."""
        # To analyse a third party's op is to run it again, and a lazy parameter has no shape yet.
        if _torch.is_third_party(function) or any(map(is_lazy, (*args, *kwargs.values()))):
            return None
        terms, found = Terms(), Placements(self._batch)
        try:
            call, operands = self._freezer.call(function, args, kwargs, False, False)
            decomposed = decompose(call)
            for slot, operand in enumerate(operands):
                spec = Spec(tuple(operand.shape), operand.dtype) if isinstance(operand, Tensor) else GENERATOR
                terms.replay(Leaf(spec, Kind.SEQUENCE), is_own=True)
                if id(operand) in self._known:
                    found[terms[slot]] = self._known[id(operand)][1]
            terms.replay(Entry(decomposed, tuple(range(len(operands)))))
            slots = [len(operands) + at for at in range(len(decomposed.returned))] or [0][: len(operands)]
            results = [terms[slot] for slot in slots]
            for application in terms.applications:
                found.follow(application)
            if outside is not None and found:
                behind = _followed_back(terms, found, self._batch)
                for slot, operand in enumerate(operands):
                    place = None if slot in decomposed.written else behind.get(terms[slot])
                    if place and id(operand) not in self._known and operand.shape[place.axis] == self._batch:
                        outside[id(operand)] = place.axis
        except Unfusable:
            return None
        except MixesRows:
            return [] if entry_for(RULES, application.op) else None
        except Exception as error:
            fault_in_words(error)  # Recording met it too, and the loop's one warning says so.
            self._is_lost = True
            return None
        return [found.get(term) for term in results]


def _followed_back(terms: Terms, found: Placements, batch: int) -> dict[Term, Placement]:
    behind = dict(found)
    for application in reversed(terms.applications):
        for position, term in enumerate(application.results, len(application.operands)):
            if term in behind:
                with contextlib.suppress(MixesRows):
                    places = placements(application, position, behind[term], batch)
                    behind |= {x: at for x, at in zip(application.operands, places, strict=False) if at}
    return behind
