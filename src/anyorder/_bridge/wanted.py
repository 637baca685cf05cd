"""Which gradients the running backward will read.

`needs_input_grad` alone would have a penalty's inner backward compute weight gradients for nobody. The engine
knows better, but a question about a leaf that `autograd.grad` was asked for raises, which takes as long as a
small kernel. So questions are skipped where the answer is plain. A needless yes costs only time.
"""

from collections.abc import Sequence
from typing import Any

import torch

from anyorder import _torch
from anyorder._ir.scan import Role, Scan

# The last backward that was asked for a weight. When one is asked for, the others nearly always are.
_asked_for_weights: int | None = None


def wanted_gradients(ctx: Any, scan: Scan, operands: Sequence[object]) -> tuple[bool, ...]:
    global _asked_for_weights
    wanted, inputs = list(ctx.needs_input_grad[1:]), scan.positions
    if not inputs[Role.SEQUENCE] and not torch.is_grad_enabled():
        return tuple(wanted)  # For one call of a cell, the questions would cost more than they save.
    nodes, backward = _torch.input_nodes(ctx, operands), _torch.running_backward()
    for position in inputs[Role.INVARIANT]:
        if wanted[position] and backward != _asked_for_weights:
            answer = _torch.will_execute(nodes[position])
            wanted[position] = answer is not False
            _asked_for_weights = backward if answer is None else _asked_for_weights
    rest = [] if backward == _asked_for_weights else inputs[Role.ROW] + inputs[Role.CARRY]
    for position in rest + inputs[Role.SEQUENCE]:
        # The engine would not have come here for nothing.
        if wanted[position] and wanted.count(True) > 1:
            wanted[position] = _torch.will_execute(nodes[position]) is not False
    return tuple(wanted)
