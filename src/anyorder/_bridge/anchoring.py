"""Makes a compiled backward save the raw parameters behind a scan's weights.

PyTorch cannot differentiate compiled code twice, and puts a node that raises in the way. That node is linked
only to graph inputs that the backward saved as they came. If it saved a view or a cast of a parameter, or has
no use for it, `autograd.grad` prunes the node, and a gradient penalty silently adds nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge import torch_private
from anyorder._bridge.capture import LIBRARY
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import inputs_behind


def with_anchor(scan: Scan, operands: Operands) -> Operands:
    """The smallest weight's gradient passes through an operator that takes all the parameters."""
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    if not is_compiled or not torch.is_grad_enabled() or torch_private.transforms_active():
        return operands
    weights = {
        position: weight
        for position in inputs_behind(scan, (True,) * len(scan.results))
        if scan.inputs[position].role is Role.INVARIANT
        and (weight := operands[position]) is not None
        and weight.requires_grad
    }
    if not weights:
        return operands
    smallest = min(weights, key=lambda position: math.prod(scan.inputs[position].shape))
    anchored = _Anchored.apply(weights[smallest], torch_private.graph_inputs_behind(list(weights.values())))
    return [*operands[:smallest], anchored, *operands[smallest + 1 :]]


class _Anchored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, parameters: list[Tensor]) -> Tensor:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or torch.is_grad_enabled():
            return gradient, None
        return torch.ops.anyorder.anchor.default(gradient, ctx.parameters), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.view_as(tangent)


def _anchor(gradient: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    return gradient.clone()


# Only compiled backward graphs hold this operator. Exported programs never do.
LIBRARY.define("anchor(Tensor gradient, Tensor[] parameters) -> Tensor")
LIBRARY.impl("anchor", _anchor, "CompositeExplicitAutograd")
torch.library.register_fake("anyorder::anchor", _anchor, lib=LIBRARY)
