"""SRUpp and SRUppCell, with the arguments, initialisation and checkpoints of `sru` 3.0.0.dev6."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._functional.lengths import Lengths
from anyorder._functional.options import with_plain_options
from anyorder.nn._checks import check_is_tensor, check_sizes
from anyorder.nn._driver import Device, Input
from anyorder.nn._sru.cell_base import SRUCellBase
from anyorder.nn._sru.stack_base import SRUStackBase
from anyorder.nn._sru.transforms import Attention, LowRank


class SRUppCell(SRUCellBase):
    """One SRU++ layer, run over a whole sequence: SRU's recurrence on the U that `transform_module` computes.

    The module is called as `module(input, mask_pad=, attn_mask=, memory=, memory_mask_pad=)`. The default is
    a linear map, of rank `projection_size` if that is not 0. The other arguments are `SRU`'s.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        projection_size: int = 0,
        highway_bias: float = 0.0,
        layer_norm: bool = False,
        normalize_after: bool = True,
        transform_module: nn.Module | None = None,
        rescale: bool = False,
        has_skip_term: bool = True,
        use_tanh: bool = False,
        v1: bool = False,
        amp_recurrence_fp16: bool = True,
        weight_c_init: float = 1.0,
        *,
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
            batch_first=False,
        )
        self.projection_size = projection_size
        if transform_module is None:
            linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
            width = self.output_size * self.num_matrices
            transform_module = (
                nn.Sequential(linear(input_size, projection_size), linear(projection_size, width))
                if projection_size
                else linear(input_size, width)
            )
        self.transform_module = transform_module.to(device=device, dtype=dtype)
        self._add_gate_parameters(layer_norm, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        transform = self.transform_module
        for module in transform if isinstance(transform, nn.Sequential) else (transform,):
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            else:
                self._reset_module(module)
        self._reset_gate_parameters()

    def forward(
        self,
        input: Tensor,
        c0: Tensor | None = None,
        mask_pad: Tensor | None = None,
        attn_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask_pad: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `SRUpp.forward`, with one (B, output_size) state and one memory. Returns `(h, c)`."""
        module = self.transform_module

        def transform(features: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
            # These take no keywords, and nor does what quantisation makes of them.
            if isinstance(module, (nn.Linear, nn.Sequential)) or module.__module__.startswith("torch.ao."):
                return self._u_and_v(module(features))
            return self._u_and_v(
                module(
                    features,
                    mask_pad=padding,
                    attn_mask=attn_mask,
                    memory=memory,
                    memory_mask_pad=memory_mask_pad,
                )
            )

        return self._run(partial(self._recur_through, transform), input, c0, mask_pad, lengths, None, None)


class SRUpp(SRUStackBase):
    """A stack of SRU++ layers (Lei, 2021): SRU's recurrence fed by attention, differentiable to any order.

    Args:
        proj_size: The width in which attention works.
        dropout: Dropout before the product that gives U and, below the top layer, as in `SRU`.
        attn_dropout: Dropout on the attention weights.
        num_heads: How many heads share `proj_size`.
        attn_layer_norm: Whether the attention's result is normalised.
        attention_every_n_layers: Every n-th layer has attention. The others have a low-rank linear map.
        attention_last_n_layers: If not -1, this many top layers have attention instead.

    The other arguments are `SRU`'s.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        proj_size: int,
        num_layers: int = 2,
        dropout: float = 0.0,
        attn_dropout: float = 0.0,
        num_heads: int = 1,
        bidirectional: bool = False,
        layer_norm: bool = False,
        normalize_after: bool = False,
        attn_layer_norm: bool = True,
        highway_bias: float = -2.0,
        attention_every_n_layers: int = 1,
        attention_last_n_layers: int = -1,
        rescale: bool = False,
        nn_rnn_compatible_return: bool = False,
        proj_input_to_hidden_first: bool = False,
        weight_c_init: float = 1.0,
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
        check_sizes(proj_size=proj_size)
        attends = _layers_with_attention(num_layers, attention_every_n_layers, attention_last_n_layers)
        self.proj_size = proj_size
        self.num_heads = num_heads
        self.rnn_lst = nn.ModuleList()  # Before `input_to_hidden`, as in the package's order of parameters.
        widths = self._add_input_projection(proj_input_to_hidden_first, device, dtype)
        self._reset_input_projection()
        attention = partial(Attention, num_heads=num_heads, attn_dropout=attn_dropout)
        for layer, width in enumerate(widths):
            make: Callable[..., nn.Module] = attention if layer in attends else LowRank
            u_width = self.output_size * (3 if width == self.output_size else 4)
            cell = SRUppCell(
                width,
                hidden_size,
                dropout=dropout if layer < num_layers - 1 else 0.0,
                bidirectional=bidirectional,
                highway_bias=highway_bias,
                layer_norm=layer_norm,
                normalize_after=normalize_after,
                transform_module=make(width, u_width, proj_size, dropout, attn_layer_norm, device, dtype),
                rescale=rescale,
                weight_c_init=weight_c_init,
                device=device,
                dtype=dtype,
            )
            self.rnn_lst.append(cell)

    def __getitem__(self, layer: int) -> nn.Module:
        return self.rnn_lst[layer]

    def reset_parameters(self) -> None:
        for cell in self._cells():
            cell.reset_parameters()
        self._reset_input_projection()

    def forward(
        self,
        input: Input,
        c0: Tensor | None = None,
        mask_pad: Tensor | None = None,
        attn_mask: Tensor | None = None,
        memory: Sequence[Tensor | None] | None = None,
        memory_mask_pad: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Any, Tensor, dict[str, list[Tensor]]]:
        """Returns the output, the final state, and `{"saved_inputs": each layer's input}`.

        Args:
            attn_mask: (T, M + T), added to the scores. Attention is causal only if this makes it so.
            memory: For each layer, None or M earlier steps of its input, which attention also sees.
            memory_mask_pad: (M, B), non-zero at the memory's padding.

        The other arguments are those of `SRU.forward`. With `batch_first`, the memory, its mask and the saved
        inputs have the batch first too.
        """
        timeline = self._arrange(input, lengths, None, None).padded()
        if memory is None:
            memory = [None for _ in range(self.num_layers)]
        elif not isinstance(memory, (list, tuple)) or len(memory) != self.num_layers:
            found = len(memory) if isinstance(memory, (list, tuple)) else type(memory).__name__
            raise ValueError(f"memory: expected a list of {self.num_layers}, one for each layer, got {found}")
        masks = {"attn_mask": attn_mask, "memory_mask_pad": self._swap("memory_mask_pad", memory_mask_pad)}
        keywords = [{**masks, "memory": self._swap("memory", own)} for own in memory]
        for cell, own in zip(self._cells(), keywords, strict=True):
            if isinstance(cell.transform_module, Attention):
                cell.transform_module.check_arguments(timeline.x, **own)
        h, c, layer_inputs = self._run(timeline, c0, mask_pad, None, keywords)
        return h, c, {"saved_inputs": [x.transpose(0, 1) if self.batch_first else x for x in layer_inputs]}

    def _swap(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """The time-major form of something that follows `batch_first`."""
        if tensor is None or not self.batch_first:
            return tensor
        check_is_tensor(name, tensor)
        return tensor.transpose(0, 1)

    def _reset_input_projection(self) -> None:
        if self.input_to_hidden is not None:
            nn.init.xavier_uniform_(self.input_to_hidden.weight)


def _layers_with_attention(layers: int, every: int, last: int) -> range:
    check_sizes(attention_every_n_layers=every)
    if last == -1:
        return range(every - 1, layers, every)
    if every != 1:
        raise ValueError(
            f"expected attention_every_n_layers or attention_last_n_layers, got both: {every} and {last}"
        )
    return range(layers - last, layers)
