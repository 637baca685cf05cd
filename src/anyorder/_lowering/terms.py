"""A tape as a graph of ATen ops on whole tensors, in which nothing is a view and nothing is overwritten."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from anyorder import _torch
from anyorder._ir.ops import Shape
from anyorder._lowering.complex.parts import join, on_parts
from anyorder._lowering.noise import FILLS, is_draw
from anyorder._lowering.operators import FLAG, KEEP, ONLY_IF, OWN
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Effect, Entry, Instruction, Kind, Leaf, Ref, Spec, mapped

aten = torch.ops.aten
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin"}
_DRAWS_ON_ONE_SIDE = (
    "draws other random numbers on each side of a branch that keeps changing",
    "draw them before the branch",
)


class Obstacle(Unfusable):
    """A refusal that belongs to one entry of the tape, which the recorder can turn into a line of code."""

    def __init__(self, entry: int, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason, remedy)
        self.entry = entry


@dataclass(eq=False)
class Term:
    """A leaf in a slot of the tape, or one result of an application."""

    shape: Shape
    dtype: torch.dtype
    is_invariant: bool  # The same at every step.
    application: Application | None = None
    leaf: Leaf | None = None
    position: int = 0  # The slot, or the place among the application's results.
    part: int | None = None  # Of a complex leaf: 0 for the real part, 1 for the imaginary.

    @property
    def is_number(self) -> bool:
        return self.leaf is not None and self.leaf.spec.shape is None


@dataclass(eq=False)
class Application:
    op: Any
    arguments: dict[str, Any]
    entry: int
    name: str  # Of the user's call.
    operands: list[Term] = field(default_factory=list)
    results: list[Term] = field(default_factory=list)


class Flag(NamedTuple):
    """A use of `FLAG`, after so many applications."""

    term: Term
    answer: bool | None
    applications: int


class _Tensor:
    """What a tensor holds now. A view is derived again after a write to what it is a view of."""

    def __init__(
        self,
        term: Term,
        base: _Tensor | None = None,
        view: Instruction | None = None,
        is_outside: bool = False,
    ) -> None:
        self.term: Term | None = term
        self.base, self.view = base, view  # With a base but no view, it may or may not share memory.
        self.root: _Tensor = self if base is None else base.root
        self.is_outside, self.is_kept = is_outside, False
        self.writes: int = 0 if base is None else self.root.writes  # Those that it has caught up with.


class Terms:
    """Replays a tape. `applications` are in an order in which they can run."""

    def __init__(self) -> None:
        self.applications: list[Application] = []
        self.leaves: list[Term] = []
        self.flags: list[Flag] = []
        self.storage_dtypes: set[torch.dtype | None] = set()  # Those of the step's arguments, and autocast's.
        self._slots: list[_Tensor] = []
        self._entry, self._name = -1, ""
        self._draws: list[Application] | None = None  # Those of the first path that this one has yet to make.

    def __getitem__(self, slot: int) -> Term:
        return self._read(self._slots[slot])

    def memories(self) -> list[tuple[int, bool]]:
        """For each slot: a number that those share which may share memory, and whether that was written."""
        return [(id(tensor.root), tensor.root.writes > 0) for tensor in self._slots]

    def replay(self, entry: Leaf | Entry, is_own: bool = False) -> None:
        """A leaf may be written to only if it `is_own`."""
        self._entry += 1
        if isinstance(entry, Leaf):
            shape, dtype = entry.spec
            is_invariant = entry.kind is Kind.CONSTANT and entry.axis is None
            self.storage_dtypes.add(None if is_invariant else dtype)
            parts = [
                Term(shape or (), dtype.to_real(), is_invariant, None, entry, len(self._slots), part)
                for part in ((0, 1) if dtype.is_complex else (None,))
            ]
            self.leaves += parts
            term = join(self, *parts) if dtype.is_complex else parts[0]
            self._slots.append(_Tensor(term, is_outside=not is_own))
            return
        self._name, tensors = entry.call.name, [self._slots[slot] for slot in entry.slots]
        self.storage_dtypes.add(entry.call.autocast)
        for instruction in entry.call.instructions:
            tensors += self._carry_out(instruction, tensors)
        self._slots += [tensors[ref.number] for ref in entry.call.returned]

    def begin_path(self) -> None:
        """What follows is another way through the same step. Only one is taken, so all share their noise."""
        self.end_path()
        self._draws = [each for each in self.applications if is_draw(each.op)]

    def end_path(self) -> None:
        if self._draws:
            raise Obstacle(self._draws[0].entry, *_DRAWS_ON_ONE_SIDE)

    def _drawn_before(self, op: Any, arguments: dict[str, Any], specs: Sequence[Spec | Term]) -> list[Term]:
        def plain(op: Any, given: dict[str, Any], results: Sequence[Spec | Term]) -> Any:
            options = {name: value for name, value in given.items() if name != "x" or op not in FILLS}
            return op, options, [(each.shape, each.dtype) for each in results]

        first = self._draws.pop(0) if self._draws else None
        if first is None or plain(op, arguments, specs) != plain(first.op, first.arguments, first.results):
            raise Obstacle(self._entry, *_DRAWS_ON_ONE_SIDE)
        return first.results

    def apply(self, op: Any, arguments: dict[str, Any], specs: Sequence[Spec | Term]) -> list[Term]:
        if (whole := on_parts(self, op, arguments, specs)) is not None:
            return [whole]
        if self._draws is not None and is_draw(op):
            return self._drawn_before(op, arguments, specs)
        application = Application(op, arguments, self._entry, self._name)
        mapped(list(arguments.values()), Term, application.operands.append)
        is_per_step = op in (OWN, ONLY_IF) or is_draw(op)
        is_invariant = not is_per_step and all(operand.is_invariant for operand in application.operands)
        application.results = [
            Term(spec.shape or (), spec.dtype, is_invariant, application, None, position)
            for position, spec in enumerate(specs)
        ]
        self.applications.append(application)
        return application.results

    def _carry_out(self, instruction: Instruction, tensors: list[_Tensor]) -> list[_Tensor]:
        op, given, specs, effect, is_detached = instruction
        arguments = {
            name: mapped(value, Ref, lambda ref: self._read(tensors[ref.number]))
            for name, value in given.items()
        }
        if (
            self._name.strip("_") in _COMPARISONS
            and op is not None
            and op.overloadpacket.__name__ in _COMPARISONS
        ):
            # One that is part of another op links its derivatives to its operands. The user's own does not.
            arguments = {name: self._without_history(value) for name, value in arguments.items()}
        if op is _torch.ASSERT:
            arguments["x"] = self._everywhere(arguments["x"])
        if op is FLAG:
            self.flags.append(Flag(arguments["x"], arguments["answer"], len(self.applications)))
            return []
        if op is KEEP:
            tensors[given["x"].number].root.is_kept = True
            return []
        if op is aten.contiguous.default and _made_by(arguments["x"])[0] is not aten.detach:
            # Whether that cuts the history depends on strides.
            raise Obstacle(self._entry, "makes a tensor contiguous with gradients off", "detach it first")
        if effect is Effect.WRITE:
            old, new = arguments["x"], arguments["value"]
            self._write(tensors[given["x"].number], self._keeping_history(old, new) if is_detached else new)
            return []
        results = [arguments["x"]] if effect is Effect.LOOSE_VIEW else self.apply(op, arguments, specs)
        results = [self._detached(term) for term in results] if is_detached else results
        if effect is Effect.NEW:
            return [_Tensor(term) for term in results]
        base = tensors[given.get("base", given["x"]).number]
        return [_Tensor(results[0], base, instruction if effect is Effect.VIEW else None)]

    def _everywhere(self, condition: Term) -> Term:
        """A check of `all(x)`, or of `not any(x)`, is one of each element, and so mixes no rows."""
        op, source = _made_by(condition)
        if op in (aten.all, _torch.IS_ALL_TRUE):
            return self._everywhere(source)
        if op is aten.logical_not:
            inner, each = _made_by(source)
            if inner is aten.logical_not:
                return self._everywhere(each)
            if inner is aten.any:
                negated = self.apply(aten.logical_not.default, {"x": each}, [Spec(each.shape, torch.bool)])
                return self._everywhere(negated[0])
        return condition

    def _detached(self, term: Term) -> Term:
        return self.apply(aten.detach.default, {"x": term}, [term])[0]

    def _without_history(self, value: Any) -> Any:
        return self._detached(value) if type(value) is Term and value.dtype.is_floating_point else value

    def _keeping_history(self, old: Term, new: Term) -> Term:
        """A write with gradients off changes a tensor's values, and leaves its derivatives as they were."""
        return self.apply(torch.ops.anyorder.with_history.default, {"x": new, "history": old}, [old])[0]

    def _read(self, tensor: _Tensor) -> Term:
        if tensor.writes != tensor.root.writes:
            tensor.term, tensor.writes = None, tensor.root.writes
            if tensor.base is not None and tensor.view is not None:
                arguments = tensor.view.arguments | {"x": self._read(tensor.base)}
                (tensor.term,) = self.apply(tensor.view.op, arguments, tensor.view.results)
        if tensor.term is None:
            raise Obstacle(
                self._entry,
                "changes a tensor in place and then uses another that may be a view of it",
                "clone the tensor before changing it",
            )
        return tensor.term

    def _write(self, tensor: _Tensor, term: Term) -> None:
        if tensor.root.is_outside:
            raise Obstacle(
                self._entry,
                "changes in place a tensor that it did not compute",
                "write h = h + x for h += x, or change a clone",
            )
        if tensor.root.is_kept:
            reason = "changes in place a tensor that an autograd.Function holds"
            raise Obstacle(self._entry, reason, "change a clone")
        changes: list[tuple[_Tensor, Term | None]] = [(tensor, term)]
        while tensor.base is not None and tensor.view is not None:
            term = self._put_back(tensor.view, self._read(tensor.base), term)
            tensor = tensor.base
            changes.append((tensor, term))
        if tensor.base is not None:
            changes.append((tensor.root, None))
        tensor.root.writes += 1
        for changed, value in changes:
            changed.term, changed.writes = value, tensor.root.writes

    def _put_back(self, view: Instruction, base: Term, term: Term) -> Term:
        """What the base holds once its view holds `term`."""
        if view.op is aten.slice.Tensor:
            op, arguments = aten.slice_scatter.default, view.arguments | {"x": base, "src": term}
        elif view.op is aten.permute.default:
            order = [dim % len(base.shape) for dim in view.arguments["dims"]]
            op, arguments = view.op, {"x": term, "dims": [order.index(dim) for dim in range(len(order))]}
        else:
            op, arguments = view.op, {"x": term, "size": list(base.shape)}
        return self.apply(op, arguments, [base])[0]


def _made_by(term: Term) -> tuple[Any, Term]:
    """The op of one operand that gave a term, and that operand."""
    application = term.application
    if application is None or len(application.operands) != 1:
        return None, term
    return application.op.overloadpacket, application.operands[0]
