"""Runs any scan, on any device, with PyTorch's operators: a few for each step."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._backends.torch_ops import LEADING, evaluate
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role
from anyorder._ir.signatures import TERMS
from anyorder._transforms.schedule import Phase, Schedule

Values = dict[int, Tensor]
# Takes the values from before the loop. Gives the loop's values that are `kept`, for all steps, and the last
# value of each carry. Both are keyed by node.
Loop = Callable[[Values, Extent], tuple[Values, Values]]


class EagerKernel:
    """Another backend may pass its own `loop`, and leave the work around it to this one."""

    def __init__(self, schedule: Schedule, loop: Loop | None = None) -> None:
        self.scan = scan = schedule.scan
        self._loop = loop or self._step_by_step
        self._work: dict[Phase, list[int]] = {phase: [] for phase in Phase}
        for index, node in enumerate(scan.nodes):
            if node.args:
                self._work[schedule.phases[index]].append(index)
        self._returned = {term for role, terms in scan.results if role is not Role.CARRY for term in terms}
        read_later = self._returned | self._read_by(self._work[Phase.AFTER])
        self.kept = sorted(index for index in read_later if schedule.phases[index] is Phase.LOOP)
        read_in_loop = self._read_by(self._work[Phase.LOOP]) | set(map(scan.next_value, scan.carries))
        self.fed = sorted(index for index in read_in_loop if schedule.phases[index] is Phase.BEFORE)
        self._needed_later = read_later | read_in_loop

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        model = next(operand for operand in operands if operand is not None)
        with _without_autocast(model.device.type):
            values = self._leaves(operands, extent, model)
            self._run(Phase.BEFORE, values, extent, self._needed_later)
            kept, finals = self._loop(values, extent) if self.scan.carries else ({}, {})
            values |= kept
            self._run(Phase.AFTER, values, extent, self._returned)
            final_at = {position: finals[carry] for carry, position in self.scan.carries.items()}
            results = []
            for position, shape in enumerate(self.scan.result_shapes(extent.steps, extent.batch)):
                value = final_at[position] if position in final_at else self._result(position, values, extent)
                result = value.new_empty(extent.group_axis + shape)
                results.append(result.copy_(value.reshape(result.shape)))
        return results

    def _read_by(self, indices: Iterable[int]) -> set[int]:
        return {arg for index in indices for arg in self.scan.nodes[index].args}

    def _leaves(self, operands: Sequence[Tensor | None], extent: Extent, model: Tensor) -> Values:
        groups, values = extent.groups or 1, {}
        for index, ((role, shape, dtype), operand) in enumerate(zip(self.scan.inputs, operands, strict=True)):
            steps, batch = (1, 1, *role.leading_axes(extent.steps, extent.batch))[-2:]
            full = (groups, steps, batch, *shape)
            values[index] = (
                model.new_zeros(full, dtype=TORCH_DTYPES[dtype]) if operand is None else operand.reshape(full)
            )
        for index, node in enumerate(self.scan.nodes):
            if node.op is Op.CONST:
                number = model.new_full((), node.number, dtype=TORCH_DTYPES[node.dtype])
                values[index] = number.expand(groups, 1, 1, *node.shape)
        return values

    def _run(self, phase: Phase, values: Values, extent: Extent, keep: set[int]) -> None:
        """Values span the whole sequence here, so each is dropped after its last use."""
        nodes = self.scan.nodes
        last_use = {arg: index for index in self._work[phase] for arg in nodes[index].args}
        for index in self._work[phase]:
            node = nodes[index]
            args = [values[arg] for arg in node.args]
            values[index] = evaluate(node, [_in_full(x, extent) for x in args] if node.op in TERMS else args)
            for arg in node.args:
                if last_use[arg] == index and arg not in keep:
                    values.pop(arg, None)

    def _step_by_step(self, before: Values, extent: Extent) -> tuple[Values, Values]:
        scan = self.scan
        order = slice(None, None, -1 if scan.reverse else 1)
        now = {index: before[index] for index in self.fed}
        slices = {index: value.split(1, 1) for index, value in now.items() if value.shape[1] > 1}
        carries = {carry: before[carry] for carry in scan.carries}
        history: dict[int, list[Tensor]] = {index: [] for index in self.kept}
        one_step = extent._replace(steps=1)
        for step in range(extent.steps)[order]:
            now |= carries | {index: steps[step] for index, steps in slices.items()}
            for index in self._work[Phase.LOOP]:
                node = scan.nodes[index]
                now[index] = evaluate(node, [now[arg] for arg in node.args])
            for index, steps_so_far in history.items():
                steps_so_far.append(now[index])
            carries = {carry: _in_full(now[scan.next_value(carry)], one_step) for carry in carries}
        return {index: torch.cat(steps[order], 1) for index, steps in history.items()}, carries

    def _result(self, position: int, values: Values, extent: Extent) -> Tensor:
        role, terms = self.scan.results[position]
        if role is Role.INVARIANT:
            first, *rest = [
                values[term]
                if self.scan.nodes[term].op in TERMS
                else _in_full(values[term], extent).sum((1, 2), keepdim=True)
                for term in terms
            ]
            return sum(rest, first)
        value = _in_full(values[terms[0]], extent)
        return value.sum(1) if role is Role.ROW else value


def _in_full(value: Tensor, extent: Extent) -> Tensor:
    return value.expand(-1, extent.steps, extent.batch, *value.shape[LEADING:])


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()
