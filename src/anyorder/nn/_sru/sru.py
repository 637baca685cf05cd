"""SRU and SRUCell, with the arguments, initialisation and checkpoints of the `sru` package, 2.6.0."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._functional.lengths import Lengths
from anyorder._functional.options import with_plain_options
from anyorder.nn._driver import Device, Input
from anyorder.nn._sru.cell_base import CellCall, SRUCellBase
from anyorder.nn._sru.equations import PARTS, sru_step
from anyorder.nn._sru.scriptable import traced_forward
from anyorder.nn._sru.stack_base import SRUStackBase


class SRUCell(SRUCellBase):
    """One SRU layer, run over a whole sequence. For each channel, with c' the state before the step:

        u0, u1, u2, u3 = x @ weight
        f = σ(u1 + v_f c' + b_f)        r = σ(u2 + v_r c' + b_r)
        c = f c' + (1 − f) u0           h = r c + (1 − r) z

    The skip term z is x where the input is as wide as the output, and otherwise u3. The arguments mean what
    they do in `SRU`, where `n_proj` is called `projection_size`.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        n_proj: int = 0,
        use_tanh: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        layer_norm: bool = False,
        rescale: bool = True,
        v1: bool = False,
        custom_m: nn.Module | None = None,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
        *,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            dropout=dropout,
            rnn_dropout=rnn_dropout,
            bidirectional=bidirectional,
            use_tanh=use_tanh,
            highway_bias=highway_bias,
            has_skip_term=has_skip_term,
            rescale=rescale,
            v1=v1,
            amp_recurrence_fp16=amp_recurrence_fp16,
            normalize_after=normalize_after,
            weight_c_init=weight_c_init,
            batch_first=batch_first,
        )
        if not isinstance(custom_m, (nn.Module, type(None))):
            raise TypeError(f"custom_m: expected a Module or None, got {type(custom_m).__name__}")
        if not hasattr(n_proj, "__index__") and n_proj != 0:
            raise TypeError(f"projection_size (n_proj): expected an integer, got {n_proj!r}")
        self.projection_size = n_proj if 0 < n_proj < min(input_size, self.output_size) else 0
        self.custom_m = custom_m
        if custom_m is None:
            empty = partial(torch.empty, device=device, dtype=dtype)
            self.weight_proj = nn.Parameter(empty(input_size, n_proj)) if self.projection_size else None
            rows = self.projection_size or input_size
            self.weight = nn.Parameter(empty(rows, self.output_size * self.num_matrices))
        else:
            custom_m.to(device=device, dtype=dtype)
        self._add_gate_parameters(layer_norm, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws what the `sru` package draws from the same seed. The layer norm is left as it is."""
        if self.custom_m is None:
            self._reset_matrices()
        else:
            self._reset_module(self.custom_m)
        self._reset_gate_parameters()

    def forward(
        self,
        input: Tensor,
        c0: Tensor | None = None,
        mask_pad: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        reset_state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `SRU.forward`, but states are (B, output_size), and a (B, input_size) input is one step."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return traced_forward(self, input, c0, mask_pad, lengths, reset, reset_state)
        return self._run(self._recur_on, input, c0, mask_pad, lengths, reset, reset_state)

    def compute_U(self, input: Tensor) -> Tensor:
        """U for every step and row, as (T · B, output_size · num_matrices)."""
        x, weight_proj = input.reshape(-1, self.input_size), self.weight_proj
        return (x if weight_proj is None else x @ weight_proj) @ self.weight

    def compute_UV(self, input: Tensor, c0: Tensor | None, mask_pad: Tensor | None) -> tuple[Tensor, Tensor]:
        """U, and the weights of the state in the two gates."""
        return self._u_and_v(self.compute_U(input) if self.custom_m is None else self.custom_m(input))

    def _recur_on(self, call: CellCall, features: Tensor) -> tuple[Tensor, Tensor]:
        if self.custom_m is not None or self._overrides_a_stage():
            return self._recur_through(
                lambda a, mask_pad: self.compute_UV(a, call.c0, mask_pad), call, features
            )
        shared = {"skip": None, "weight_proj": self.weight_proj, "weight_c": self.weight_c}
        matrices = self._deinterleave(self.weight, self.num_matrices)
        weights = [{**shared, **dict(zip(PARTS, own, strict=False))} for own in matrices]
        inputs = (call.x,) if features is call.x else (call.x, features)
        return self._recur(sru_step, call, [inputs] * len(weights), weights)

    def _overrides_a_stage(self) -> bool:
        """The fused path calls none of these methods, so it would ignore a subclass's version, or a patch."""
        cls, own = type(self), self.__dict__
        return (
            "compute_U" in own
            or "compute_UV" in own
            or "apply_recurrence" in own
            or cls.compute_U is not SRUCell.compute_U
            or cls.compute_UV is not SRUCell.compute_UV
            or cls.apply_recurrence is not SRUCell.apply_recurrence
        )

    @torch.no_grad()
    def _reset_matrices(self) -> None:
        for matrix in (self.weight, self.weight_proj):
            if matrix is not None:
                bound = math.sqrt(3 / matrix.shape[0])  # Unit variance in gives unit variance out.
                matrix.uniform_(-bound, bound)
        parts = self.weight.unflatten(1, (self.output_size, self.num_matrices))
        parts[..., 0] *= math.sqrt(1 - self.dropout)
        parts *= math.sqrt(1 - self.rnn_dropout)
        if self.layer_norm is not None:
            parts *= 0.1
        parts[..., 3:] *= self._skip_scale()
        if not self.v1:
            parts[..., 1:3] *= math.sqrt(0.5)  # The state's term brings the other half of a gate's variance.


class SRU(SRUStackBase):
    """A stack of Simple Recurrent Units (Lei et al., 2018), fused at every order of derivative.

    Args:
        input_size: The input's width.
        hidden_size: The width of the state and of the output, in each direction.
        num_layers: How many layers. The default is 2, unlike torch.nn's.
        dropout: The share of each sequence's channels that output only their skip term, below the top layer.
        rnn_dropout: Dropout on each layer's input, with one mask for each sequence.
        bidirectional: Whether a second set of channels runs backwards in time.
        projection_size: The rank of the weight, in layers whose input and output are both wider than this.
        use_tanh: Whether the state passes through tanh on its way to the output.
        layer_norm: Whether each layer normalises its input.
        highway_bias: The highway gate's initial bias.
        has_skip_term: Whether the output has a skip term.
        rescale: Whether the skip term is scaled to keep the variance.
        v1: Whether the state's weights in the gates are fixed at zero.
        nn_rnn_compatible_return: Whether the final state is (layers · directions, B, hidden_size).
        custom_m: A module that computes U, or U and V, in place of the weight. It is copied for each layer,
            unless a list gives one for each.
        proj_input_to_hidden_first: Whether a linear map first brings the input to the output's width.
        amp_recurrence_fp16: Ignored: half-precision recurrences are always computed in float32.
        normalize_after: Whether the layer norm applies to the output instead.
        weight_c_init: The bound of the state's initial weights in the gates, by default √1.5.
        batch_first: Whether input, output and masks have the batch as their first axis.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 2,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        projection_size: int = 0,
        use_tanh: bool = False,
        layer_norm: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        rescale: bool = False,
        v1: bool = False,
        nn_rnn_compatible_return: bool = False,
        custom_m: nn.Module | list[nn.Module] | None = None,
        proj_input_to_hidden_first: bool = False,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
        *,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers=num_layers,
            dropout=dropout,
            bidirectional=bidirectional,
            layer_norm=layer_norm,
            nn_rnn_compatible_return=nn_rnn_compatible_return,
            batch_first=batch_first,
        )
        self.rnn_dropout = rnn_dropout
        self.projection_size = projection_size
        self.has_skip_term = has_skip_term
        self.amp_recurrence_fp16 = amp_recurrence_fp16
        modules = _module_for_each_layer(custom_m, num_layers)
        widths = self._add_input_projection(proj_input_to_hidden_first, device, dtype)
        self.rnn_lst = nn.ModuleList(
            SRUCell(
                width,
                hidden_size,
                dropout=dropout if layer < num_layers - 1 else 0.0,
                rnn_dropout=rnn_dropout,
                bidirectional=bidirectional,
                n_proj=projection_size,
                use_tanh=use_tanh,
                highway_bias=highway_bias,
                has_skip_term=has_skip_term,
                layer_norm=layer_norm,
                rescale=rescale,
                v1=v1,
                custom_m=modules[layer],
                amp_recurrence_fp16=amp_recurrence_fp16,
                normalize_after=normalize_after,
                weight_c_init=weight_c_init,
                device=device,
                dtype=dtype,
            )
            for layer, width in enumerate(widths)
        )

    def reset_parameters(self) -> None:
        for cell in self._cells():
            cell.reset_parameters()
        if self.input_to_hidden is not None:
            self.input_to_hidden.reset_parameters()

    def forward(
        self,
        input: Input,
        c0: Tensor | None = None,
        mask_pad: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Input | None = None,
        reset_state: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns the top layer's output, (T, B, output_size), and the final state of every layer.

        Args:
            input: (T, B, input_size), or (B, T, input_size) with `batch_first`, or a PackedSequence.
            c0: The initial state, (layers, B, output_size) or laid out like the final state. Zero by default.
            mask_pad: Non-zero at padding, in any pattern, laid out like the input's first two axes.
            lengths: How many steps of each row are real. An empty row keeps its initial state.
            reset: A 0/1 mask laid out like `mask_pad`. Before a marked step the row's state returns to
                `reset_state`. The reverse direction is cut at the same boundaries.
            reset_state: Shaped like `c0`, and zero by default.
        """
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return traced_forward(self, input, c0, mask_pad, lengths, reset, reset_state)
        timeline = self._arrange(input, lengths, reset, reset_state)
        h, c, _ = self._run(timeline, c0, mask_pad, reset_state, [{} for _ in range(self.num_layers)])
        return h, c


def _module_for_each_layer(
    custom_m: nn.Module | list[nn.Module] | None, layers: int
) -> Sequence[nn.Module | None]:
    if not isinstance(custom_m, (list, tuple)):
        return [copy.deepcopy(custom_m) for _ in range(layers)]
    if len(custom_m) < layers:
        raise ValueError(f"custom_m: expected one module for each of {layers} layers, got {len(custom_m)}")
    return custom_m
