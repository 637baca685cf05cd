"""Makes a compiled backward that holds a scan save every input of its graph that needs a gradient.

PyTorch cannot differentiate compiled code twice, and puts a node that raises in the way. That node is linked
only to graph inputs that the backward saved as they came. If it saved a view or a cast of a parameter, or has
no use for it, `autograd.grad` prunes the node, and a gradient penalty silently adds nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from anyorder._bridge.capture import LIBRARY
from anyorder._bridge.vetting import Operands
from anyorder._torch import is_compiling


def anchor_backward(results: Sequence[Tensor]) -> None:
    """Takes the results of a scan that is being traced."""
    if is_compiling() and not torch.compiler.is_exporting():
        for node in {torch.func.debug_unwrap(result).grad_fn for result in results}:
            if node is not None:
                node.register_hook(_with_anchor)


def _with_anchor(gradients: Operands, _: Operands) -> Operands | None:
    """The smallest gradient passes through an operator that takes all the inputs. One serves a graph."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Slow, unless a compiler has imported it.

    mode: Any = get_proxy_mode()
    anchor = torch.ops.anyorder.anchor.default
    present = {position: gradient for position, gradient in enumerate(gradients) if gradient is not None}
    if mode is None or not present or torch.is_grad_enabled():
        return None
    if mode.tracer.graph.find_nodes(op="call_function", target=anchor):
        return None
    inputs = [
        tensor
        for tensor, traced in mode.tracer.tensor_tracker.items()
        if tensor.requires_grad and _is_unchanged_input(traced.proxy.node)
    ]
    smallest = min(present, key=lambda position: _fixed_size(present[position]))
    return (*gradients[:smallest], anchor(present[smallest], inputs), *gradients[smallest + 1 :])


def _is_unchanged_input(node: fx.Node) -> bool:
    """An input that the graph changes in place may not be saved. The graph reads only a clone of it."""
    return node.op == "placeholder" and [user.target for user in node.users] != [torch.ops.aten.clone.default]


def _fixed_size(tensor: Tensor) -> float:
    """Comparing free sizes would fix them."""
    return math.prod(size if isinstance(size, int) else 1024 for size in tensor.shape)


def _anchor(gradient: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    return gradient.clone()


# Only compiled backward graphs hold this operator. Exported programs never do.
LIBRARY.define("anchor(Tensor gradient, Tensor[] inputs) -> Tensor")
LIBRARY.impl("anchor", _anchor, "CompositeExplicitAutograd")
torch.library.register_fake("anyorder::anchor", _anchor, lib=LIBRARY)
