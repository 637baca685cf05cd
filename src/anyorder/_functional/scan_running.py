"""Runs a checked call of `scan`: as one launch if its step can be fused, and otherwise as a plain loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.launch import launch
from anyorder._bridge.tracing.program import (
    LIVE,
    RESET,
    Program,
    mask_operand,
    number_operand,
    output_axis,
    reset_origins,
)
from anyorder._bridge.tracing.proxy import first_proxy
from anyorder._functional.devices import on_device
from anyorder._functional.loop import Masks, plain_steps
from anyorder._functional.results import standalone
from anyorder._functional.scan_arguments import Problem
from anyorder._functional.scan_tracing import Recording, trace_step
from anyorder._functional.trees import Structure, flatten


def run_problem(problem: Problem) -> tuple[Any, Any]:
    if problem.batch == 0 or first_proxy(problem.carries + problem.inputs) is not None:
        # With no rows there is nothing to fuse. Within another step, the loop unrolls into that one's body.
        return _run_plain(problem, None)
    traced = trace_step(problem)
    return _run_plain(problem, traced) if isinstance(traced, str) else _run_fused(problem, *traced)


def _run_fused(problem: Problem, recording: Recording, program: Program) -> tuple[Any, Any]:
    dtype, device, count = program.dtype, problem.device, len(problem.carries)
    live, reset, restart = problem.masks
    given: dict[Any, Tensor] = {slot: _operand(x, dtype, device) for slot, x in recording.given.items()}
    restart_origins = reset_origins(len(restart or ()))
    for origin, carry in zip(restart_origins, restart or (), strict=True):
        given[origin] = _operand(carry, dtype, device)
    for origin, mask in ((LIVE, live), (RESET, reset)):
        if mask is not None:
            given[origin] = mask_operand(mask, dtype)
    if problem.batch is None:
        given |= {origin: given[origin].unsqueeze(0) for origin in (*range(count), *restart_origins)}
        sequences = (*range(count, count + len(problem.inputs)), LIVE, RESET)
        given |= {origin: given[origin].unsqueeze(1) for origin in sequences if origin in given}

    batch = 1 if problem.batch is None else problem.batch
    operands = program.operands(given, problem.steps, batch, dtype, device)
    results = launch(program.scan, operands, problem.steps, batch)

    finals = [
        _as(standalone(final.squeeze(0)) if problem.batch is None else final, carry.dtype)
        for final, carry in zip(results, problem.carries, strict=False)
    ]
    outputs = []
    for output, spec in zip(results[count:], recording.output_specs, strict=False):
        axis = output_axis(spec, recording.trace.context)
        if axis != 0:
            output = standalone((output[:, 0] if axis is None else output.movedim(1, axis + 1)).contiguous())
        outputs.append(_as(output, spec.dtype))
    return problem.carry_structure.build(finals), recording.output_structure.build(outputs)


def _operand(value: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return number_operand(value, dtype, device)
    return value if value.dtype is dtype and value.device == device else on_device(value, device).to(dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _run_plain(problem: Problem, reason: str | None) -> tuple[Any, Any]:
    structure: Structure | None = None

    def step(carries: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal structure
        leaving, y = problem.take_step(carries, inputs)
        if structure is None:
            structure = flatten(y, "y")[1]
            if reason is not None:  # Only now, so that a mistake in the step raises its own error first.
                report_plain_loop(reason)
        return leaving, structure.leaves_of(y, "y")

    finals: Sequence[Tensor]
    outputs: Sequence[Tensor]
    if problem.steps:
        finals, outputs = plain_steps(
            step, problem.carries, problem.inputs, problem.steps, problem.reverse, problem.masks
        )
    else:  # Only a step can tell what its outputs look like.
        blanks = [x.new_zeros((1, *x.shape[1:])) for x in problem.inputs]
        _, samples = plain_steps(step, problem.carries, blanks, 1, False, Masks())
        finals, outputs = [carry.clone() for carry in problem.carries], [y[:0].clone() for y in samples]
    assert structure is not None
    return problem.carry_structure.build(finals), structure.build(outputs)
