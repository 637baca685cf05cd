"""Writes one direction of one layer as ONNX's own RNN, GRU or LSTM operator, which runtimes fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.onnx_export import mark_of_our_nodes
from anyorder.nn._equations import Step, Tensors

# For each of torch.nn's modes: the operator, where its gates are among torch.nn's, and its attributes.
_OPERATORS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "RNN_TANH": ("RNN", (0,), {"activations": ["Tanh"]}),
    "RNN_RELU": ("RNN", (0,), {"activations": ["Relu"]}),
    "GRU": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "LSTM": ("LSTM", (0, 3, 1, 2), {}),
}


def has_onnx_operator(weights: dict[str, Any], reset: Tensor | None) -> bool:
    """Any other layer is exported as a scan. ONNX Runtime has these operators in no other dtype."""
    is_plain = reset is None and weights["weight_hr"] is None
    return is_plain and weights["weight_hh"].dtype in (torch.float32, torch.float16)


def run_as_onnx(
    mode: str,
    step: Step,
    state: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    weights: dict[str, Any],
    *,
    state_shapes: Sequence[Sequence[int]],
    reverse: bool,
    live: Tensor | None,
    **unused: Any,
) -> tuple[Tensors, Tensors]:
    """Stands in for `run_equations`, once it has the mode."""
    name, gates, attributes = _OPERATORS[mode]

    def reordered(key: str) -> Tensor:
        blocks = weights[key].chunk(len(gates))
        return torch.cat([blocks[gate] for gate in gates]).unsqueeze(0)

    (x,), (hidden,), count = inputs, state_shapes[0], len(state_shapes)
    steps, batch = x.shape[:2]
    bias = None if weights["bias_ih"] is None else torch.cat([reordered("bias_ih"), reordered("bias_hh")], 1)
    lengths = None if live is None else live.sum(0).to(torch.int32)
    initial = [member.unsqueeze(0) for member in state or ()]
    output, *finals = torch.onnx.ops.symbolic_multi_out(
        name,
        [x, reordered("weight_ih"), reordered("weight_hh"), bias, lengths, *initial],
        {**attributes, "hidden_size": hidden, "direction": "reverse" if reverse else "forward"},
        dtypes=[x.dtype] * (1 + count),
        shapes=[(steps, 1, batch, hidden), *[(1, batch, hidden)] * count],
        metadata_props=mark_of_our_nodes(),
    )
    final = [member.squeeze(0) for member in finals]
    if lengths is not None and state is not None:  # ONNX gives an empty row zeros.
        final = [torch.where(lengths[:, None] > 0, new, old) for new, old in zip(final, state, strict=True)]
    return tuple(final), (output.squeeze(1),)
