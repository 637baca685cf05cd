"""Restates a graph of terms for one row of the batch, or for the whole batch as if it were one row."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._ir.graph import Graph, Value
from anyorder._ir.limits import MOST_TRACED_OPS
from anyorder._ir.ops import DType, Op, Shape
from anyorder._ir.scan import Role
from anyorder._ir.signatures import VIEWS
from anyorder._lowering.axes import MixesRows, Placement, Placements, placements, row_shape
from anyorder._lowering.dtypes import converted, held_as, is_held, stored_as
from anyorder._lowering.noise import is_draw
from anyorder._lowering.ports import Port
from anyorder._lowering.refusal import OUTSIDE_THE_STEP, Unfusable
from anyorder._lowering.table import RULES, Rule, entry_for
from anyorder._lowering.tape import ANY_BATCH, Kind, Leaf, Spec, mapped
from anyorder._lowering.terms import Application, Obstacle, Term

aten = torch.ops.aten

_ROLES = {Kind.CARRY: Role.CARRY, Kind.SEQUENCE: Role.SEQUENCE, Kind.CONSTANT: Role.ROW}
# Arguments that change no value, or whose effect shows in the result's dtype and shape.
_NEVER_READ = {
    "dtype",
    "keepdim",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
}

# PyTorch's derivatives of these read only their results, where ours read their arguments.
_SAVE_NO_ARGUMENT = {"reciprocal", "rdiv", "rtruediv", "tan", "max", "min"}


class Operand(NamedTuple):
    """A tensor argument of an op, which is lowered only if its value is asked for."""

    rows: Rows
    term: Term
    placement: Placement | None

    @property
    def shape(self) -> Shape:
        return row_shape(self.term.shape, self.placement, self.rows.batch)

    @property
    def value(self) -> Value:
        return self.rows.value(self.term, self.placement)

    @property
    def is_weight(self) -> bool:
        """Whether it is the same for every step and row."""
        return self.term.is_invariant and self.placement is None

    def as_input(self, shape: Shape, permutation: Sequence[int] | None = None) -> Value:
        """A weight as an invariant input, permuted and then reshaped before the launch."""
        order = (
            None if permutation is None or list(permutation) == sorted(permutation) else tuple(permutation)
        )
        source = _before_rounding(self.term)
        value = self.rows.input(Port(source, None, order), Role.INVARIANT, shape)
        if source is not self.term:
            self.rows.note_copy(value)
        return value


class Site(NamedTuple):
    """What a rule knows of the op that it restates."""

    rows: Rows
    application: Application
    shape: Shape  # Of its first result, for one row.

    @property
    def graph(self) -> Graph:
        return self.rows.graph

    @property
    def dtype(self) -> DType:
        return held_as(self.application.results[0].dtype)

    def value_of(self, x: Operand | Value | float, dtype: DType | None = None) -> Value:
        """A tensor or a number, in the result's dtype unless another is given."""
        dtype = dtype or self.dtype
        if isinstance(x, Operand):
            x = self.rows.input(Port(x.term), Role.INVARIANT, (), dtype) if x.term.is_number else x.value
        return converted(x, dtype) if isinstance(x, Value) else self.rows.number(x, dtype)

    def refuse(self, what: str) -> Unfusable:
        return Unfusable(f"calls {self.application.name} {what}, which is not fused", OUTSIDE_THE_STEP)


class Rows:
    """The body under construction. With a `batch` of 1, no term has a placement, and rows cannot mix."""

    def __init__(
        self, batch: int, static_numbers: bool, storage_dtypes: Container[torch.dtype | None]
    ) -> None:
        self.batch, self.graph, self.storage_dtypes = batch, Graph(), storage_dtypes
        self.ports: list[Port] = []
        self.failures: list[tuple[Value, str, int]] = []  # When the plain loop raises, why, and the entry.
        self._entry = 0  # That of the op which is being restated.
        self.product_dtypes: set[torch.dtype] = set()  # Of the products with weights.
        self.copied: set[int] = set()  # The inputs that the step reads through a copy, which the body omits.
        self._static_numbers = static_numbers
        self.natural = Placements(batch)
        self._values: dict[tuple[Term, Placement | None], Value] = {}
        self._inputs: dict[tuple[Port, Role, Shape, DType], Value] = {}
        self._constants: dict[tuple[Any, ...], Term] = {}
        self._index_bounds: dict[int, int] = {}

    def declare(self, term: Term, axis: int | None) -> None:
        """Makes the input for one of the step's arguments."""
        assert term.leaf is not None
        placement = None if axis is None else Placement(axis)
        shape = term.shape if axis is None else term.shape[:axis] + term.shape[axis + 1 :]
        value = self.input(Port(term, placement), _ROLES[term.leaf.kind], shape)
        if placement is not None and self.batch > 1:
            self.natural[term] = placement
        self._values[term, self.natural.get(term)] = value.reshape(self._shape(term, self.natural.get(term)))

    def likely(self, term: Term) -> Placement | None:
        """For a result that no row's values enter: its first axis, if the batch can lie there."""
        if term in self.natural or self.batch == 1 or term.shape[:1] != (self.batch,):
            return self.natural.get(term)
        try:
            self.value(term, Placement(0))
        except MixesRows:
            return None
        return Placement(0)

    def value(self, term: Term, placement: Placement | None) -> Value:
        """One row of a term, given where the batch lies in it."""
        if (term, placement) not in self._values:
            if term in self.natural and placement != self.natural[term]:
                raise MixesRows(term.application)
            if 0 in term.shape:
                raise Unfusable(*EMPTY)
            self._lower(term, placement)
        return self._values[term, placement]

    def _lower(self, term: Term, placement: Placement | None) -> None:
        application = term.application
        rule = None if application is None else entry_for(RULES, application.op)
        is_outside = application is None or is_draw(application.op)
        if not is_outside and not (term.is_invariant and (rule is None or rule.is_costly)):
            assert application is not None
            try:
                known = len(application.operands) + term.position
                self.restate(application, None if placement is None else (known, placement))
                return
            except (MixesRows, Unfusable):
                if not term.is_invariant:
                    raise
        role = Role.SEQUENCE if not term.is_invariant else Role.INVARIANT if placement is None else Role.ROW
        shape = self._shape(term, placement)
        is_apart = placement is not None and shape[placement.axis] == 1
        own = shape[: placement.axis] + shape[placement.axis + 1 :] if placement and is_apart else shape
        own = own if term.is_invariant else tuple([size for size in shape if size > 1])  # As for any batch.
        self._values[term, placement] = self.input(Port(term, placement), role, own).reshape(shape)

    def restate(self, application: Application, wanted: tuple[int, Placement] | None = None) -> None:
        """Applies an op's rule. `wanted` places the batch in an operand or result, if it is in none yet."""
        layout = self.natural.layout(application)
        if layout is None:
            count = len(application.operands) + len(application.results)
            layout = [None] * count if wanted is None else placements(application, *wanted, self.batch)
        places, result_places = iter(layout), layout[len(application.operands) :]
        shapes = list(map(self._shape, application.results, result_places))
        site = Site(self, application, shapes[0] if shapes else ())
        outer, self._entry = self._entry, application.entry
        try:
            rule = _rule_for(site)
            if any(0 in shape for shape in shapes):
                raise Unfusable(*EMPTY)
            arguments = {
                name: mapped(value, Term, lambda term: Operand(self, term, next(places)))
                for name, value in application.arguments.items()
            }
            arguments = {name: value for name, value in arguments.items() if name in rule.parameters}
            if not rule.is_lazy:
                arguments = {name: mapped(x, Operand, lambda x: x.value) for name, x in arguments.items()}
            results = rule.restate(site, **arguments)
            results = [results] if isinstance(results, Value) else results or []
            for term, place, shape, value in zip(
                application.results, result_places, shapes, results, strict=True
            ):
                value = stored_as(value, term.dtype)
                is_whole = math.prod(value.shape) == math.prod(shape)
                self._values[term, place] = value.reshape(shape) if is_whole else value.broadcast(shape)
                if not application.op.is_view:
                    self.note_copy(value)
            if application.name in _SAVE_NO_ARGUMENT:
                for term, place in zip(application.operands, layout, strict=False):
                    if (term, place) in self._values:
                        self.note_copy(self._values[term, place])
            if len(self.graph.nodes) > 4 * MOST_TRACED_OPS:  # Many of these are reshapes, which will cancel.
                raise Unfusable(*TOO_MANY_OPS)
        except Obstacle:
            raise
        except Unfusable as error:
            raise Obstacle(application.entry, error.reason, error.remedy) from None
        finally:
            self._entry = outer

    def restate_alone(self, application: Application) -> None:
        """Only to learn whether it can be done. Whatever varies among its operands is taken as given."""
        for term in application.operands if entry_for(RULES, application.op) else ():
            if not term.is_invariant:
                if not all(0 < size < ANY_BATCH for size in term.shape) or not is_held(term.dtype):
                    return
                self._values[term, None] = self.graph.input(Role.SEQUENCE, term.shape, held_as(term.dtype))
        self.restate(application)

    def input(self, port: Port, role: Role, shape: Shape, dtype: DType | None = None) -> Value:
        """One input, however often it is asked for."""
        key = (port, role, shape, dtype or held_as(port.term.dtype))
        if key not in self._inputs:
            if 0 in shape:
                raise Unfusable(*EMPTY)
            self.ports.append(port)
            self._inputs[key] = self.graph.input(*key[1:])
        return self._inputs[key]

    def note_copy(self, value: Value) -> None:
        """PyTorch's ops would not save the tensor that this value is a view of."""
        while value.node.op in VIEWS or value.node.op is Op.DETACH:
            value = value.args[0]
        if value.node.op is Op.INPUT:
            self.copied.add(value.node.attrs[0])

    def number(self, number: float, dtype: DType) -> Value:
        """Most are inputs, so that a rate or a count that changes from call to call compiles nothing."""
        if dtype is DType.INT64 and isinstance(number, float):
            number = int(number) if abs(number) < 2**63 else -(2**63)
        is_plain = (number in (0, 1) and not isinstance(number, float)) or number in _EPSILONS
        if self._static_numbers or is_plain or dtype is DType.BOOL or not math.isfinite(number):
            return self.graph.const(number, (), dtype)
        held = self.graph.const(number, (), dtype).node.number
        return self._constant(aten.scalar_tensor.default, held, (), dtype)

    def positions(self, width: int) -> Value:
        """0, 1, ... up to `width`."""
        return self.as_index(self._constant(aten.arange.default, width, (width,), DType.INT64), width)

    def _constant(self, op: Any, argument: float, shape: Shape, dtype: DType) -> Value:
        key = (op, repr(argument), dtype)
        if key not in self._constants:
            options = dict.fromkeys(("dtype", "layout", "device", "pin_memory")) | {
                "dtype": TORCH_DTYPES[dtype]
            }
            application = Application(op, {"x": argument, **options}, 0, "")
            self._constants[key] = Term(shape, TORCH_DTYPES[dtype], True, application)
        return self.input(Port(self._constants[key]), Role.INVARIANT, shape)

    def as_index(self, value: Value, width: int) -> Value:
        """Notes that a value is, by its construction, a position along an axis of this width."""
        self._index_bounds[value.index] = width
        return value

    def checked_index(self, index: Value, width: int) -> Value:
        if not self._is_within(index, width):
            self.fail_if(
                (index < 0) | (index >= width), f"an index is out of the range from 0 to {width - 1}"
            )
        return index

    def _is_within(self, index: Value, width: int) -> bool:
        if self._index_bounds.get(index.index, width + 1) <= width:
            return True
        is_moved = index.node.op in VIEWS or index.node.op is Op.JOIN
        return is_moved and all(self._is_within(arg, width) for arg in index.args)

    def fail_if(self, condition: Value, message: str) -> None:
        self.failures.append((condition, message, self._entry))

    def live_mask(self, slot: int) -> Value:
        term = Term(
            (self.batch,), torch.bool, False, None, Leaf(Spec((), torch.bool), Kind.SEQUENCE, 0), slot
        )
        return self.input(Port(term, Placement(0)), Role.SEQUENCE, ())

    def _shape(self, term: Term, placement: Placement | None) -> Shape:
        return row_shape(term.shape, placement, self.batch)


# Compiled in, these show that a norm's root is finite, which spares its derivatives the tracking of absence.
_EPSILONS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
TOO_MANY_OPS = f"has more than {MOST_TRACED_OPS:,} ops", "replace its Python loops by ops on whole tensors"
EMPTY = "uses an empty tensor", "skip that work where a size is zero"


def _rule_for(site: Site) -> Rule:
    application = site.application
    rule: Rule | None = entry_for(RULES, application.op)
    if rule is None and is_draw(application.op):
        reason = f"uses {application.name} with parameters that change from step to step, which is not fused"
        raise Unfusable(reason, "draw before the loop, if the state has no say in it")
    if rule is None:
        raise Unfusable(f"uses {application.name}, which is not fused", OUTSIDE_THE_STEP)
    parameters = _torch.schema_of(application.op).arguments
    for (name, value), parameter in zip(application.arguments.items(), parameters, strict=True):
        if name not in rule.parameters and name not in _NEVER_READ and value != parameter.default_value:
            raise site.refuse(f"with {name}")
    return rule


def _before_rounding(term: Term) -> Term:
    """A body takes half precision as it comes, and does not round to it, so neither cast need be made."""
    application = term.application
    if application is None or application.op is not _torch.TO_COPY.default:
        return term
    (source,) = application.operands
    return _before_rounding(source) if held_as(source.dtype) is held_as(term.dtype) else term
