"""The equations of the Simple Recurrent Unit (Lei et al., 2018), for one direction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder.nn._equations import Tensors

# The parts of U, in the order in which the weight's columns interleave them. The fourth may be absent.
PARTS = ("candidate", "forget", "highway", "skip")


class Form(NamedTuple):
    """The options that change the equations."""

    direction: int
    directions: int
    use_tanh: bool
    skips_input: bool  # The skip term is the layer's input, which is then as wide as its output.

    def own(self, channels: Tensor) -> Tensor:
        """This direction's share of something that has all the layer's channels."""
        return channels.chunk(self.directions, -1)[self.direction]

    def own_pair(self, blocks: Tensor) -> list[Tensor]:
        """Its shares of the forget gate's block and of the highway gate's."""
        return [self.own(block) for block in blocks.chunk(2, -1)]


def sru_step(state: Tensors, inputs: Tensors, w: Any, form: Form) -> tuple[Tensors, Tensors]:
    """`inputs` is the layer's input, and then its normalised form if there is one."""
    x, features = inputs[0], inputs[-1]
    if w.input_mask is not None:
        features = features * w.input_mask
    if w.weight_proj is not None:
        features = features @ w.weight_proj
    parts = [features @ matrix for matrix in (w.candidate, w.forget, w.highway, w.skip) if matrix is not None]
    return _update(state[0], x, parts, form.own_pair(w.weight_c), w, form)


def sru_step_given_u(state: Tensors, inputs: Tensors, w: Any, form: Form) -> tuple[Tensors, Tensors]:
    """`inputs` is the layer's input, the parts of U, and then V's two parts unless `weight_c` is given."""
    x, *parts = inputs
    if w.weight_c is None:
        return _update(state[0], x, parts[:-2], parts[-2:], w, form)
    return _update(state[0], x, parts, form.own_pair(w.weight_c), w, form)


def _update(
    c: Tensor, x: Tensor, u: list[Tensor], v: list[Tensor], w: Any, form: Form
) -> tuple[Tensors, Tensors]:
    bias = form.own_pair(w.bias)
    forget = torch.sigmoid(u[1] + v[0] * c + bias[0])
    highway = torch.sigmoid(u[2] + v[1] * c + bias[1])
    c = u[0] + forget * (c - u[0])
    content = torch.tanh(c) if form.use_tanh else c
    if w.gate_mask is not None:
        highway = highway * form.own(w.gate_mask)
    if len(u) == len(PARTS):
        skip = u[3]
    elif form.skips_input:
        skip = form.own(x) if w.scale_x is None else form.own(x) * w.scale_x
    else:
        return (c,), (highway * content,)
    return (c,), (skip + highway * (content - skip),)
