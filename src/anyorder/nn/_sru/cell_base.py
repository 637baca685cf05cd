"""What SRUCell and SRUppCell share. Despite the name, such a cell is one layer over a whole sequence."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyorder._functional.equations import run_equations
from anyorder._functional.lengths import Lengths
from anyorder.nn._checks import (
    check_device,
    check_dtype,
    check_is_tensor,
    check_rate,
    check_sizes,
    check_state,
)
from anyorder.nn._driver import (
    Device,
    State,
    arrange,
    dropout_mask,
    run_layers,
    zero_padding,
)
from anyorder.nn._equations import Step
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._sru.equations import Form, sru_step_given_u


class CellCall(NamedTuple):
    """The checked arguments of one call of a cell, and its dropout masks."""

    x: Tensor  # (T, B, input_size)
    c0: Tensor | None  # (B, output_size), like the next
    reset_state: Tensor | None
    live: Tensor | None  # (T, B), like the next
    reset: Tensor | None
    input_mask: Tensor | None  # (B, input_size)
    gate_mask: Tensor | None  # (B, output_size)
    scale_x: Tensor | None


class SRUCellBase(nn.Module):
    """Attributes keep the `sru` package's names, so that `convert` need only change the class."""

    scale_x: Tensor
    batch_first = False  # The package's modules, once converted, have no such attribute of their own.

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        dropout: float,
        rnn_dropout: float,
        bidirectional: bool,
        use_tanh: bool,
        highway_bias: float,
        has_skip_term: bool,
        rescale: bool,
        v1: bool,
        amp_recurrence_fp16: bool,
        normalize_after: bool,
        weight_c_init: float | None,
        batch_first: bool,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.output_size = 2 * hidden_size if bidirectional else hidden_size
        self.num_matrices = 4 if has_skip_term and input_size != self.output_size else 3
        self.dropout = check_rate("dropout", float(dropout))  # The package takes False.
        self.rnn_dropout = check_rate("rnn_dropout", float(rnn_dropout))
        self.bidirectional = bidirectional
        self.activation_type = int(use_tanh)
        self.activation = "tanh" if use_tanh else "none"
        self.highway_bias = highway_bias
        self.has_skip_term = has_skip_term
        self.rescale = rescale
        self.v1 = v1
        self.amp_recurrence_fp16 = amp_recurrence_fp16
        self.normalize_after = normalize_after
        self.weight_c_init = weight_c_init
        self.batch_first = batch_first

    def get_dropout_mask_(self, size: tuple[int, int], p: float) -> Tensor:
        return dropout_mask(self.bias, size, float(p))

    def apply_recurrence(
        self,
        U: Tensor,
        V: Tensor,
        residual: Tensor,
        c0: Tensor | None,
        scale_val: Tensor | None,
        mask_c: Tensor | None,
        mask_pad: Tensor | None,
        *,
        reset: Tensor | None = None,
        reset_state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The recurrence alone, given the U and V of `compute_UV`. `residual` is (T, B, input_size)."""
        live = None if mask_pad is None else mask_pad == 0
        call = CellCall(residual, c0, reset_state, live, reset, None, mask_c, scale_val)
        leading = residual.shape[:2]
        parts = self._deinterleave(U.reshape(*leading, U.shape[-1]), self.num_matrices)
        if V.dim() > 1:
            pairs = self._deinterleave(V.expand(*leading, -1), 2)
            parts = [u + v for u, v in zip(parts, pairs, strict=True)]
        weights = {"weight_c": None if V.dim() > 1 else V}
        return self._recur(
            sru_step_given_u, call, [(residual, *own) for own in parts], [weights] * len(parts)
        )

    def extra_repr(self) -> str:
        options = (
            "projection_size",
            "dropout",
            "rnn_dropout",
            "bidirectional",
            "highway_bias",
            "rescale",
            "v1",
        )
        shown = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        shown += ["use_tanh=True"] * self.activation_type + ["has_skip_term=False"] * (not self.has_skip_term)
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *shown])

    def _add_gate_parameters(self, layer_norm: bool, device: Device, dtype: torch.dtype | None) -> None:
        """Comes after the subclass's own parameters, since optimisers' checkpoints go by order."""
        self.weight_c = nn.Parameter(torch.empty(2 * self.output_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(2 * self.output_size, device=device, dtype=dtype))
        self.register_buffer("scale_x", torch.empty(1, device=device, dtype=dtype))
        width = self.output_size if self.normalize_after else self.input_size
        self.layer_norm = LayerNorm(width, device=device, dtype=dtype) if layer_norm else None

    def _skip_scale(self) -> float:
        """The factor on the skip term that keeps the output's variance near the input's."""
        return math.sqrt(1 + 2 * math.exp(self.highway_bias)) if self.rescale and self.has_skip_term else 1.0

    @torch.no_grad()
    def _reset_gate_parameters(self) -> None:
        self.bias[: self.output_size] = 0
        self.bias[self.output_size :] = self.highway_bias
        self.scale_x.fill_(self._skip_scale())
        if self.v1:
            self.weight_c.zero_().requires_grad_(False)
        elif self.weight_c_init is None:
            self.weight_c.uniform_(-math.sqrt(3), math.sqrt(3)).mul_(math.sqrt(0.5))
        else:
            self.weight_c.uniform_(-self.weight_c_init, self.weight_c_init)

    def _reset_module(self, module: nn.Module) -> None:
        reset_parameters = getattr(module, "reset_parameters", None)
        if reset_parameters is None:
            warnings.warn(
                f"{type(module).__name__} has no reset_parameters(), so it keeps its weights", stacklevel=5
            )
        else:
            reset_parameters()

    def _run(
        self,
        recur: Callable[[CellCall, Tensor], tuple[Tensor, Tensor]],
        input: Tensor,
        c0: Tensor | None,
        mask_pad: Tensor | None,
        lengths: Lengths | None,
        reset: Tensor | None,
        reset_state: Tensor | None,
    ) -> tuple[Any, Tensor]:
        """Everything around `recur(call, normalised input)`: checks, masks and the layer norm."""
        check_is_tensor("input", input)
        one_step = input.dim() == 2
        if one_step:
            input = input.unsqueeze(0)
            mask_pad, reset = [m if m is None else torch.atleast_2d(m) for m in (mask_pad, reset)]
        batch_first = self.batch_first and not one_step
        timeline = arrange(
            input,
            self.input_size,
            batch_first,
            lengths,
            reset,
            reset_state,
            ValueError,
            may_be_empty=True,
        )
        x, batch, bias = timeline.x, timeline.x.shape[1], self.bias
        check_dtype("input", x, bias, ValueError)
        check_device("input", x, bias)
        for name, state in (("c0", c0), ("reset_state", reset_state)):
            if state is not None:
                check_state(name, state, (batch, self.output_size), x, ValueError)
        live = timeline.live_except(mask_pad)
        input_mask = self._mask((batch, self.input_size), self.rnn_dropout)
        gate_mask = self._mask((batch, self.output_size), self.dropout)
        scale_x = self.scale_x.to(bias.dtype) if self.rescale else None
        call = CellCall(x, c0, reset_state, live, timeline.reset, input_mask, gate_mask, scale_x)

        norm = self.layer_norm
        h, c = recur(call, x if norm is None or self.normalize_after else norm(zero_padding(x, live)))
        if norm is not None and self.normalize_after:
            h = zero_padding(norm(h), timeline.live)  # Under `mask_pad` the norm's bias stays, as in `sru`.
        if h.dtype != x.dtype:  # Autocast let a narrow input meet wide weights.
            h = h.to(x.dtype)
        return h.squeeze(0).clone() if one_step else timeline.restore(h, is_shared=True), c

    def _mask(self, size: tuple[int, int], rate: float) -> Tensor | None:
        return self.get_dropout_mask_(size, rate) if self.training and rate else None

    def _recur_through(
        self,
        transform: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]],
        call: CellCall,
        features: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The recurrence, where `transform(features, mask_pad)` gives U and V by ordinary PyTorch."""
        mask_pad = None if call.live is None else ~call.live
        features = zero_padding(features, call.live)
        U, V = transform(features if call.input_mask is None else features * call.input_mask, mask_pad)
        resets = only_given(reset=call.reset, reset_state=call.reset_state)
        return self.apply_recurrence(U, V, call.x, call.c0, call.scale_x, call.gate_mask, mask_pad, **resets)

    def _u_and_v(self, result: Any) -> tuple[Tensor, Tensor]:
        """Checks what a user's module returned."""
        members = result if isinstance(result, (tuple, list)) else (result,)
        if len(members) not in (1, 2):
            raise ValueError(f"expected the cell's module to return U or (U, V), got {len(members)} values")
        for name, member, parts in zip("UV", members, (self.num_matrices, 2), strict=False):
            if member.shape[-1] != parts * self.output_size:
                raise ValueError(
                    f"expected the cell's module to return {name} with a last axis of "
                    f"{parts * self.output_size}, got shape {tuple(member.shape)}"
                )
        return members[0], self.weight_c if len(members) == 1 else members[1] + self.weight_c

    def _deinterleave(self, tensor: Tensor, parts: int) -> list[tuple[Tensor, ...]]:
        """For each direction, strided views of the parts that alternate along the last axis."""
        return [own.unflatten(-1, (self.hidden_size, parts)).unbind(-1) for own in self._by_direction(tensor)]

    def _by_direction(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.chunk(2, -1) if self.bidirectional else (tensor,)

    def _recur(
        self, step: Step, call: CellCall, inputs: Sequence[State], weights: Sequence[dict[str, Any]]
    ) -> tuple[Tensor, Tensor]:
        """Runs `step` in each direction, on that direction's `inputs` and `weights`."""
        initial, after_reset = [
            c if c is None else self._by_direction(c) for c in (call.c0, call.reset_state)
        ]
        shared = {"bias": self.bias, "scale_x": call.scale_x}
        skips_input = bool(self.has_skip_term and self.num_matrices == 3)

        def unit(index: int, x: Tensor, reverse: bool) -> tuple[Tensor, State]:
            final, (output,) = run_equations(
                step,
                None if initial is None else (initial[index],),
                inputs[index],
                {**weights[index], **shared},
                state_shapes=((int(self.hidden_size),),),
                rows={"input_mask": call.input_mask, "gate_mask": call.gate_mask},
                settings=(Form(index, len(inputs), self.activation_type == 1, skips_input),),
                reverse=reverse,
                live=call.live,
                reset=call.reset,
                reset_state=None if after_reset is None else (after_reset[index],),
            )
            return output, final

        h, finals = run_layers(unit, call.x, 1, self.bidirectional)
        return h, torch.cat([c for (c,) in finals], -1) if self.bidirectional else finals[0][0]


def only_given(**keywords: Any) -> dict[str, Any]:
    """Overrides written for the `sru` package lack our keywords, and work so long as those are not used."""
    return {name: value for name, value in keywords.items() if value is not None}
