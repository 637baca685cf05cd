"""Layer norm over whole sequences, for the layers that apply it outside their recurrence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyorder._functional.equations import run_equations
from anyorder.nn._equations import Tensors


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` of a (T, B, features) tensor, as a scan with no state.

    PyTorch's derivative formulas for layer norm treat the saved mean and variance as constants, so its third
    derivative is silently wrong, and so is any derivative of its forward mode.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return super().forward(input)
        x = input if input.dim() == 3 else input.reshape(1, -1, input.shape[-1])
        weights = {"weight": self.weight, "bias": self.bias}
        _, (output,) = run_equations(
            _normalize, None, (x,), weights, state_shapes=(), settings=(float(self.eps),)
        )
        return output if input.dim() == 3 else output.view(input.shape)


def _normalize(state: Tensors, inputs: Tensors, w: Any, eps: float) -> tuple[Tensors, Tensors]:
    (x,) = inputs
    return (), (F.layer_norm(x, x.shape[-1:], w.weight, w.bias, eps),)
