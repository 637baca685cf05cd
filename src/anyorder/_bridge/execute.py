"""Runs one scan on plain tensors, outside autograd."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from anyorder._backends.kernel import TORCH_DTYPES, Extent, Prepared
from anyorder._bridge import derivatives
from anyorder._bridge.capture import as_operator
from anyorder._bridge.choice import Choice, backend, choose, report_fallback
from anyorder._bridge.explain import Launch, Recorder, record, recorders
from anyorder._bridge.settings import setting
from anyorder._bridge.vetting import Operands, Spans, check_storage, spans_of, vet
from anyorder._bridge.warm import keep, recall
from anyorder._ir.ops import DType
from anyorder._ir.scan import Scan
from anyorder._torch import (
    below_autograd,
    count_dispatch_modes,
    forward_mode_active,
    is_profiling,
)

_META = torch.device("meta")


@dataclass(slots=True)
class Call:
    """All that a launch needs but its tensors."""

    scan: Scan
    visible: int  # The results from here on are saved for the backward, and never reach the user.
    extent: Extent
    order: int
    forced: str | None
    recorders: tuple[Recorder, ...]
    rows_first: int = 0  # The sequences among this many results are best laid out with time after the rows.
    # A warm launch uses one `Call` again and again, and so do its derivatives. This holds their decisions.
    decided: dict[Any, Any] = field(init=False, default_factory=dict)
    # Whether the operands of all its launches are known to look alike, so that `ready` serves them all.
    is_settled: bool = field(init=False, default=False)
    ready: "Ready | None" = field(init=False, default=None)

    def of(self, scan: Scan, visible: int) -> "Call":
        return Call(scan, visible, self.extent, self.order, self.forced, self.recorders, self.rows_first)

    def kept(self, scan: Scan, copied: Hashable = ()) -> "Call":
        """`of`, for a scan that is launched at once on this call's operands, but for some `copied` ones."""
        call: Call | None = self.decided.get((id(scan), copied))
        if call is None:
            call = self.decided[id(scan), copied] = self.of(scan, self.visible)
            call.is_settled = self.is_settled
        return call

    def constant_results(self, varying: tuple[bool, ...]) -> list[int]:
        found: list[int] | None = self.decided.get(varying)
        if found is None:
            found = self.decided[varying] = derivatives.constant_results(self.scan, *self._linking(), varying)
        return found

    def inputs_behind(self, chosen: tuple[bool, ...]) -> list[bool]:
        return derivatives.inputs_behind(self.scan, *self._linking(), chosen)

    def _linking(self) -> tuple[int, int | None]:
        steps = self.extent.steps  # A compiler may have left it free.
        return 0 if self.order else self.visible, steps if type(steps) is int else None


def execute(call: Call, operands: Operands) -> list[Tensor]:
    if not count_dispatch_modes():
        return (_execute_all if call.ready else execute_directly)(call, operands)
    # Something is watching PyTorch's operators, and would not see a kernel.
    forcing = contextlib.nullcontext() if call.forced is None else backend(call.forced)
    with forcing, setting(recorders, recorders.get() or call.recorders), below_autograd():
        return as_operator(
            call.scan, operands, call.extent, call.order, len(call.scan.results) - call.visible
        )


def execute_directly(call: Call, operands: Operands) -> list[Tensor]:
    if not call.scan.input_witnesses and not call.scan.result_witnesses:
        return _execute_all(call, operands)
    lean = derivatives.without_idle_witnesses(call.scan, call.visible)
    results = _execute_all(call.kept(lean.scan), [operands[position] for position in lean.inputs])
    shape = (*call.extent.group_axis, call.extent.steps, call.extent.batch)
    for position in lean.blank_results:
        dtype, device = TORCH_DTYPES[call.scan.result_dtypes[position]], results[0].device
        if forward_mode_active():  # A tangent is given the strides of its tensor.
            blank = torch.empty(shape, dtype=dtype, device=device)
        else:
            blank = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        results.insert(position, blank)
    return results


class Ready(NamedTuple):
    """A kernel, for operands like some that it can read as they are."""

    run: Prepared
    spans: Spans
    choice: Choice


def _key(call: Call) -> Hashable:
    return call.scan, call.extent, call.forced, call.rows_first, get_num_threads()


def _execute_all(call: Call, operands: Operands) -> list[Tensor]:
    ready = call.ready
    if ready is None:
        ready = recall(_key(call), operands)
        if ready is None:
            return _vet_and_run(call, operands)
        if call.is_settled:
            call.ready = ready
    check_storage(operands, ready.spans)
    if call.recorders or recorders.get() or is_profiling():
        return _run_watched(call, ready.choice, ready.run, operands)
    return ready.run(operands)


def _vet_and_run(call: Call, operands: Operands) -> list[Tensor]:
    scan, extent = call.scan, call.extent
    operands, device, obstacle = vet(scan, extent, operands)
    if 0 in extent or device == _META:
        return _without_work(scan, extent, operands, device)
    if obstacle is not None:
        if call.forced != "eager":
            report_fallback(obstacle, "the eager backend", call.forced)
        choice, reason = choose(scan, device, "eager"), None if call.forced == "eager" else obstacle
        return _run_watched(call, choice, functools.partial(choice.run, extent=extent), operands, reason)
    ready: Ready | None = recall(_key(call), operands)  # Vetting may have made copies that are known.
    if ready is None:
        choice = choose(scan, device, call.forced)
        ready = Ready(choice.prepared(operands, extent, call.rows_first), spans_of(operands), choice)
        keep(_key(call), operands, ready)
    return _run_watched(call, ready.choice, ready.run, operands)


def _run_watched(
    call: Call, choice: Choice, run: Prepared, operands: Operands, reason: str | None = None
) -> list[Tensor]:
    """Shows the launch to a profiler and to `explain`, if either is on."""
    if is_profiling():  # A range costs microseconds even with no profiler to record it.
        with torch.profiler.record_function(f"anyorder: {choice.backend} scan, order {call.order}"):
            results = run(operands)
    else:
        results = run(operands)
    if call.recorders or recorders.get():
        scan, extent = call.scan, call.extent
        saved = tuple(tuple(result.shape) for result in results[call.visible :])
        sizes = f"{extent.steps} steps × {extent.batch} rows" + "".join(
            f" × {n} groups" for n in extent.group_axis
        )
        dtypes = {node.dtype for node in scan.nodes}
        widest = TORCH_DTYPES[max(dtypes, key=list(DType).index)]
        launch = Launch(choice.backend, call.order, saved, reason or choice.reason, f"{sizes} of {widest}")
        record(launch, call.recorders)
    return results


def _without_work(scan: Scan, extent: Extent, operands: Operands, device: torch.device) -> list[Tensor]:
    results = [
        torch.zeros(extent.group_axis + shape, dtype=TORCH_DTYPES[dtype], device=device)
        for shape, dtype in zip(
            scan.result_shapes(extent.steps, extent.batch), scan.result_dtypes, strict=True
        )
    ]
    for carry, position in scan.carries.items():
        initial = operands[carry]
        if initial is not None:
            results[position].copy_(initial)
    return results
