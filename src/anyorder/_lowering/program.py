"""The one way from a recorded step to a scan, and from there to a launch."""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.checkpointing import as_first_decided
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.launch import launch
from anyorder._bridge.onnx_export import failing_at_run_time
from anyorder._bridge.padded_launch import launch_padded
from anyorder._ir.graph import Value
from anyorder._ir.limits import MOST_TRACED_OPS
from anyorder._ir.ops import DType
from anyorder._ir.scan import Role, Scan
from anyorder._lowering.axes import MixesRows, Placement
from anyorder._lowering.blocks import launch_in_blocks
from anyorder._lowering.complex.in_place import in_pairs
from anyorder._lowering.complex.parts import JOIN, parts_of, rejoined
from anyorder._lowering.devices import is_capturing, keep_for_graphs
from anyorder._lowering.dtypes import HALF_NAMES
from anyorder._lowering.gathering import Gathering, write_gathering
from anyorder._lowering.layouts import MAKE_CONTIGUOUS, OUT_OF_ORDER, Layouts, layouts_of_draws
from anyorder._lowering.needs import Needs, needs_of
from anyorder._lowering.noise import draw_steps, is_draw, remember
from anyorder._lowering.operators import CUSTOM, GRADIENT, PART
from anyorder._lowering.ports import Outlet, Port
from anyorder._lowering.refusal import KeepsChanging, Unfusable
from anyorder._lowering.rows import EMPTY, TOO_MANY_OPS, Rows
from anyorder._lowering.sizes.history import history_of
from anyorder._lowering.sizes.padded import Padded
from anyorder._lowering.sources import prepare_gradients, results_apart
from anyorder._lowering.table import RULES, entry_for
from anyorder._lowering.tape import ANY_BATCH, Entry, Kind, Leaf, Trace
from anyorder._lowering.terms import Application, Obstacle, Term, Terms
from anyorder._transforms.analysis import closure
from anyorder._transforms.transposes import with_fewer_transposes
from anyorder._transforms.unit_axes import without_unit_axes

_NEVER_ALONE = (CUSTOM, GRADIENT, JOIN, PART)  # These have a meaning only with the ops around them.
_MOST_TRIED = 500  # Of the ops of a refused step, for further obstacles. A huge one must be refused quickly.
LIVE = -1  # The slot of the (T, B) mask that is false at padding.
# Unless a backward needs it, noise is made this much at a time, since the plain loop's does not pile up.
_MOST_NOISE_BYTES = 4 << 20


class Looping(NamedTuple):
    """How a step is run over time."""

    reverse: bool = False
    padded: bool = False
    is_one_step: bool = False  # Then the step has no carries, and its outputs have no axis of time.
    static_numbers: bool = False  # All its Python numbers are compiled in.
    product_dtype: torch.dtype | None = None  # For a step that is recorded in float32, whatever it is run in.
    rows_first: bool = False  # The outputs will be stacked along axis 1, which then need not copy them.


class Obstacles(Exception):
    """All that keeps a tape from being fused."""

    def __init__(self, found: Sequence[Unfusable]) -> None:
        self.found = found


class CheckFailed(Exception):
    """The kernel met values at which the plain loop raises, or does what the body does not."""

    results: Sequence[Tensor] = ()  # If it ran. From the step that failed on, they may be anything.
    remedy: str | None = None


@dataclass
class Program:
    """The scan's results are the carries, the outputs, and then a count of failed checks if it makes any."""

    scan: Scan
    ports: tuple[Port, ...]
    outlets: tuple[Outlet, ...]
    is_one_row: bool
    checks: str  # What can go wrong, in words.
    are_complex: tuple[bool, ...]  # For each carry and output. A complex one has two outlets.
    draws: tuple[Application, ...]  # In the step's order. Even one that nothing reads moves its generator.
    rows: int  # The batch size in the terms' shapes.
    rows_first: bool
    padded: Padded | None = None  # If it shares its kernels with other sizes.
    needs: Needs | None = None  # If the step sets `requires_grad`, or asks for it.
    layouts: Layouts | None = None  # If it draws numbers for a tensor.
    _gatherings: dict[tuple[torch.device, bool], Gathering] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        results = zip(self.outlets, self.scan.results, strict=False)
        # For each result that is not yet as the step returned it: its position, and its axes of time.
        self._to_restore = [
            (position, int(result.role is Role.SEQUENCE))
            for position, (outlet, result) in enumerate(results)
            if outlet.changes((node := self.scan.nodes[result.node]).shape, TORCH_DTYPES[node.dtype])
        ]
        has_complex = True in self.are_complex or any(port.term.part is not None for port in self.ports)
        has_complex &= not self.scan.apart  # Joining pairs would renumber the results.
        pairs = in_pairs(self.scan, self.ports, self.outlets, self.are_complex) if has_complex else None
        self._in_pairs = pairs and replace(self, **pairs._asdict())

    @property
    def noise_bytes(self) -> int:
        """For one step."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for draw in self.draws for x in draw.results)

    def generators(self, given: Mapping[int, Any], device: torch.device) -> Callable[[], None]:
        """A function that puts the generators that `run` draws from back as they are now."""
        leaves = [draw.arguments["generator"] for draw in self.draws]
        return remember([leaf and given[leaf.position] for leaf in leaves], device)

    def run(self, given: Mapping[int, Any], steps: int, batch: int, device: torch.device) -> list[Tensor]:
        """`given` holds what is in each leaf's slot. A carry that starts at zero may be None.

        It draws what the plain loop would. If it raises CheckFailed, the generators are as they were.
        """
        self.check_layouts(given, device)
        if self.needs is None or not torch.is_grad_enabled():
            return self._run(given, steps, batch, device)
        if not self.needs.are_answers_right(given, steps):
            raise CheckFailed("a tensor is asked whether it requires grad, which differs between steps")
        return self.needs.flagged(self._run(given, steps, batch, device), steps)

    def check_layouts(
        self, given: Mapping[int, Any], device: torch.device, changed: Tensor | None = None
    ) -> None:
        if self.layouts is None or device.type != "cpu" or _torch.is_recording():
            return
        if not self.layouts.draws_in_order(given, changed):
            failure = CheckFailed(f"random numbers are drawn for {OUT_OF_ORDER}")
            failure.remedy = MAKE_CONTIGUOUS
            raise failure

    def _run(self, given: Mapping[int, Any], steps: int, batch: int, device: torch.device) -> list[Tensor]:
        is_recording = _torch.is_recording()
        if self._in_pairs is not None and device.type == "cpu" and not (is_recording or self.padded):
            return self._in_pairs._run(given, steps, batch, device)
        gathering = self._gatherings.get((device, is_recording))
        if gathering is None:
            gathering = write_gathering(self.ports, self.scan.inputs, self.draws, self.rows, device)
            if not is_capturing(device):  # Its constants would be blank until the graph is replayed.
                self._gatherings[device, is_recording] = gathering
        keep_for_graphs(self, device)
        batch = 1 if self.is_one_row else batch
        put_back = self.generators(given, device) if self.draws and self.checks else None
        if self.draws:
            results = self._launch_with_noise(gathering, given, steps, batch, device)
        else:
            results = self._launch(gathering.operands(given, steps, batch), steps, batch)
        if self.checks:
            failures = results.pop()
            try:
                self._check(failures)
            except CheckFailed as failure:
                if put_back is not None:
                    put_back()
                failure.results = () if torch.is_grad_enabled() else self._restored(results, batch)
                raise
            if torch.compiler.is_exporting():  # Any exported program may go on to become ONNX.
                results = failing_at_run_time(results, failures)
        return self._restored(results, batch)

    def _restored(self, results: list[Tensor], batch: int) -> list[Tensor]:
        for position, lead in self._to_restore:
            results[position] = self.outlets[position].restore(results[position], lead, batch)
        return rejoined(results, self.are_complex) if True in self.are_complex else results

    def _launch(self, operands: Sequence[Tensor | None], steps: int, batch: int) -> list[Tensor]:
        way = launch if self.scan.live is None else launch_padded
        if self.padded is not None:
            return self.padded.launch(way, operands, steps, batch, self.rows_first)
        return way(self.scan, operands, steps, batch, self.rows_first)

    def _launch_with_noise(
        self, gathering: Gathering, given: Mapping[int, Any], steps: int, batch: int, device: torch.device
    ) -> list[Tensor]:
        scan, draws = self.scan, gathering.draws(given, steps, batch)
        operands = gathering.operands(given, steps, batch)

        def with_noise(operands: list[Any], steps: int) -> list[Tensor]:
            with _torch.without_autocast():
                noise = draw_steps(draws, steps, scan.reverse, device)
            for position, operand in gathering.noise(noise, steps, batch).items():
                operands[position] = operand
            return self._launch(operands, steps, batch)

        is_saved = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
        length = max(1, _MOST_NOISE_BYTES // max(1, self.noise_bytes))
        if is_saved or _torch.is_recording() or steps <= length:
            return with_noise(operands, steps)
        return launch_in_blocks(with_noise, scan, operands, steps, length)

    def _check(self, failures: Tensor) -> None:
        # While a graph is recorded the values are not known yet, so the graph checks them.
        if _torch.is_recording() or is_capturing(failures.device):
            _torch.assert_in_graph((failures == 0).all(), f"anyorder: in a step, {self.checks}")
        elif not failures.is_meta and _torch.any_in_any_sample(failures):
            raise CheckFailed(self.checks)


def assemble(trace: Trace, looping: Looping, place: Hashable = None) -> Program:
    """`place` tells the step from others that call the same functions, but have sizes of their own."""
    is_exact = looping.static_numbers or _torch.is_recording() or _torch.is_compiling()
    found = as_first_decided(_decided, trace, looping, place, is_exact)
    if not isinstance(found, Program):
        raise Obstacles(found)
    return found


def _decided(trace: Trace, looping: Looping, place: Hashable, is_exact: bool) -> Program | list[Unfusable]:
    try:
        return _assemble(trace, looping, place, is_exact)
    except KeepsChanging as refusal:
        return [refusal.with_traceback(None)]


@functools.lru_cache(maxsize=256)
def _assemble(trace: Trace, looping: Looping, place: Hashable, is_exact: bool) -> Program | list[Unfusable]:
    """Refusals are remembered too, so that falling back costs little. `KeepsChanging` alone is not."""
    if is_exact:
        return _lowered(trace, looping)
    history, may_refuse = history_of(trace, looping, place), forced_backend() is None
    if may_refuse:
        history.check(trace)
    found = _lowered(trace, looping)
    if isinstance(found, Program):
        found.padded = history.padded(trace, found.scan, may_refuse)
    return found


def _lowered(trace: Trace, looping: Looping) -> Program | list[Unfusable]:
    terms = Terms()
    needed: list[Application] = []
    try:
        for at, entry in enumerate(trace.tape):
            if at in trace.paths[:-1]:
                terms.begin_path()
            terms.replay(entry)
        terms.end_path()
        carries, outputs = [
            [part for slot in slots for part in parts_of(terms, terms[slot])]
            for slots in (trace.next_carries, trace.outputs)
        ]
        results = carries + outputs
        needs = needs_of(terms, trace)
        if needs is not None and needs.answers and looping.padded:
            raise Unfusable("asks whether a tensor requires grad, and some rows may have ended")
        prepare_gradients(terms, carries)
        number = [] if trace.path_number is None else [terms[trace.path_number]]
        needed = _needed(terms, results + number)
        if _lacks_rules(needed):
            return _obstacles(terms, needed)
        if any(0 in term.shape and not term.is_invariant for each in needed for term in each.results):
            raise Unfusable(*EMPTY)
        with _torch.undisturbed():
            try:
                program = _close(terms, needed, results, trace, looping, as_one_row=False)
            except MixesRows as mixing:
                if looping.padded or trace.batch == ANY_BATCH:
                    raise _mixes_rows(mixing.application) from None
                program = _close(terms, needed, results, trace, looping, as_one_row=True)
        program.needs, program.layouts = needs, layouts_of_draws(trace) if program.draws else None
        return program
    except Unfusable as refusal:
        return [*_obstacles(terms, needed or terms.applications), refusal.with_traceback(None)]


@functools.lru_cache(maxsize=256)
def obstacles_in(tape: tuple[Leaf | Entry, ...]) -> list[Unfusable]:
    """Those that show in the start of a step whose recording was cut short."""
    terms = Terms()
    try:
        for entry in tape[:_MOST_TRIED]:
            terms.replay(entry)
    except Obstacle as obstacle:
        return [*_obstacles(terms, terms.applications), obstacle.with_traceback(None)]
    return _obstacles(terms, terms.applications)


def _needed(terms: Terms, results: Sequence[Term]) -> list[Application]:
    def producers(operands: Sequence[Term]) -> list[int]:
        return [order[term.application] for term in operands if term.application is not None]

    order = {application: position for position, application in enumerate(terms.applications)}
    checks = [at for application, at in order.items() if _may_fail(application.op)]
    reached = closure(producers(results) + checks, lambda at: producers(terms.applications[at].operands))
    return [terms.applications[at] for at in sorted(reached)]


def makes_checks(tape: Sequence[Leaf | Entry]) -> bool:
    calls = [entry.call for entry in tape if isinstance(entry, Entry)]
    return any(x.op is not None and _may_fail(x.op) for call in calls for x in call.instructions)


def _may_fail(op: Any) -> bool:
    rule = entry_for(RULES, op)
    return rule is None or bool(rule.may_fail)


def _varies(application: Application) -> bool:
    return not all(term.is_invariant for term in application.operands)


def _lacks_rules(applications: Sequence[Application]) -> bool:
    return any(_varies(each) and not entry_for(RULES, each.op) for each in applications)


def _obstacles(terms: Terms, applications: Sequence[Application]) -> list[Unfusable]:
    """Each op is tried by itself, so that no obstacle hides another."""
    found: dict[int, Unfusable] = {}
    for position, application in enumerate(applications):
        is_tried = position < _MOST_TRIED or not entry_for(RULES, application.op)
        if is_tried and _varies(application) and application.op not in _NEVER_ALONE:
            rows = Rows(1, False, terms.storage_dtypes)
            try:
                rows.restate_alone(application)
            except Obstacle as obstacle:
                found.setdefault(obstacle.entry, obstacle.with_traceback(None))
    return list(found.values())


def _mixes_rows(application: Application | None) -> Unfusable:
    remedy = "leave out lengths, or use an op that keeps rows apart, such as layer norm"
    if application is None:
        return Unfusable("mixes batch rows, some of which may have ended", remedy)
    return Obstacle(
        application.entry, f"mixes batch rows in {application.name}, and some may have ended", remedy
    )


def _close(
    terms: Terms,
    applications: Sequence[Application],
    results: Sequence[Term],
    trace: Trace,
    looping: Looping,
    as_one_row: bool,
) -> Program:
    rows = Rows(1 if as_one_row else trace.batch or 1, looping.static_numbers, terms.storage_dtypes)
    arguments = [term for term in terms.leaves if not term.is_invariant]
    arguments.sort(key=lambda term: term.leaf is None or term.leaf.kind is not Kind.CARRY)
    axes = [None if as_one_row or term.leaf is None else term.leaf.axis for term in arguments]
    for term, axis in zip(arguments, axes, strict=True):
        rows.declare(term, axis)
    _restate_all(rows, applications, arguments)

    are_complex = tuple([terms[slot].dtype.is_complex for slot in (*trace.next_carries, *trace.outputs)])
    carries = len(trace.next_carries) + sum(are_complex[: len(trace.next_carries)])
    values: list[tuple[Role, Value]] = []
    outlets = []
    for position, term in enumerate(results):
        is_carry = position < carries
        if is_carry:
            axis = axes[position]
            placement = None if axis is None else Placement(axis)
        elif rows.batch > 1:
            placement = rows.likely(term)
            if looping.padded and term not in rows.natural and term.shape.count(rows.batch) > 1:
                raise Unfusable(
                    "has a y that no row enters, so it cannot tell which axis lengths cut",
                    "compute that y outside the loop",
                )
        else:  # A batch of one then shares its kernel with any other.
            placement = Placement(0) if trace.batch == 1 and term.shape[:1] == (1,) else None
        if placement is None and looping.padded and rows.batch > 1:
            raise Unfusable(
                f"has a {'carry' if is_carry else 'y'} with no batch axis, which lengths cannot cut",
                "keep a value for each row, and reduce it after the loop",
            )
        value = rows.value(term, placement if rows.batch > 1 else None)
        if placement is not None and value.shape[placement.axis] == 1:
            value = value.reshape(value.shape[: placement.axis] + value.shape[placement.axis + 1 :])
        values.append((Role.CARRY if is_carry else Role.ROW if looping.is_one_step else Role.SEQUENCE, value))
        outlets.append(Outlet(term.shape, term.dtype, placement))
    counts = []
    for failed, _, entry in rows.failures:
        count = failed.cast(DType.FLOAT32).sum(range(len(failed.shape))).reshape(())
        if trace.path_number is not None and entry < trace.paths[-1]:
            is_taken = rows.value(terms[trace.path_number], None).equals(bisect.bisect(trace.paths, entry))
            count = is_taken.where(count, 0)
        counts.append(count)
    values += [(Role.ROW, sum(counts[1:], counts[0]))] if counts else []

    live = rows.live_mask(LIVE) if looping.padded else None
    asked = {looping.product_dtype or dtype for dtype in rows.product_dtypes}
    half = HALF_NAMES.get(asked.pop()) if len(asked) == 1 else None
    scan = without_unit_axes(
        rows.graph.finish(values, reverse=looping.reverse, live=live, half_products=half)
    )
    scan = with_fewer_transposes(scan)
    borrowed = frozenset([at for at, port in enumerate(rows.ports) if port.is_borrowed and at != scan.live])
    apart = results_apart(scan, dict(zip(arguments[:carries], results, strict=False)), results)
    scan = replace(scan, borrowed=borrowed, copied=borrowed & rows.copied, apart=apart)
    if len(scan.nodes) > MOST_TRACED_OPS:
        raise Unfusable(*TOO_MANY_OPS)
    if trace.batch == ANY_BATCH and any(size >= ANY_BATCH for node in scan.nodes for size in node.shape):
        raise Unfusable("has a width that depends on the batch size")
    checks = ", or ".join(dict.fromkeys(message for _, message, _ in rows.failures))
    draws = tuple([application for application in applications if is_draw(application.op)])
    is_one_row = as_one_row or trace.batch is None
    return Program(
        scan,
        tuple(rows.ports),
        tuple(outlets),
        is_one_row,
        checks,
        are_complex,
        draws,
        rows.batch,
        looping.rows_first,
    )


def _restate_all(rows: Rows, applications: Sequence[Application], arguments: Sequence[Term]) -> None:
    """Ops are taken in order where the batch's place is known. The rest wait until a use shows it."""
    settled = {term for term in arguments if rows.batch == 1 or term in rows.natural}
    for application in applications:
        rows.natural.follow(application)
    for application in applications:
        if not settled.isdisjoint(application.operands):
            settled.update(application.results)
            rows.restate(application)
        elif not application.results:  # A check of its one operand.
            placement = rows.likely(application.operands[0])
            rows.restate(application, None if placement is None else (0, placement))
