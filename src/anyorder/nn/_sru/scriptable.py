"""What TorchScript compiles, or traces, in place of SRU and SRUCell: the same modules in stock ops.

The step is traced from the equations. Only the layout round it is said again, in TorchScript's Python.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from anyorder._bridge.capture import refuse_torchscript
from anyorder._functional.classes import twin_of
from anyorder._torch import outside_jit_trace, script_if_tracing
from anyorder.nn._checks import check_is_tensor
from anyorder.nn._sru.cell_base import SRUCellBase
from anyorder.nn._sru.equations import Form, sru_step_given_u


class _Twin(nn.Module):
    if TYPE_CHECKING:  # Its attributes are those of the module that it stands for.

        def __getattr__(self, name: str) -> Any: ...


class SRUCell(_Twin):
    def forward(
        self, input: Tensor, c0: Tensor | None = None, mask_pad: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        one_step = input.dim() == 2
        x = input.unsqueeze(0) if one_step else _time_major(input, self.batch_first)
        steps, batch, width = x.size(0), x.size(1), self.output_size
        dead = torch.zeros_like(x[:, :, :1], dtype=torch.bool)
        if mask_pad is not None:
            marks = torch.atleast_2d(mask_pad) if one_step else _time_major(mask_pad, self.batch_first)
            dead = _shaped_like("mask_pad", marks, x[:, :, 0]).unsqueeze(2) != 0
        c = x.new_zeros(batch, width)
        if c0 is not None:
            c = _shaped_like("c0", c0, c)

        x = features = x.masked_fill(dead, 0)
        if self.layer_norm is not None and not self.normalize_after:
            features = self.layer_norm(x).masked_fill(dead, 0)
        if self.training and self.rnn_dropout > 0:
            features = features * F.dropout(x.new_ones(batch, self.input_size), float(self.rnn_dropout))
        gate_mask = x.new_ones(batch, width)
        if self.training and self.dropout > 0:
            gate_mask = F.dropout(gate_mask, float(self.dropout))

        u, v = self._u_and_v(features)
        u = u.reshape(steps, batch, width, self.num_matrices)
        skip = x if self.input_size == width else torch.zeros_like(u[:, :, :, 0])
        sequences = [skip, u, v.expand(steps, batch, width, 2), dead.expand(steps, batch, width)]
        scale_x = self.scale_x.to(x.dtype) if self.rescale else x.new_ones(1)
        h, c = self.recurrence([self._in_own_time(s) for s in sequences], c, self.bias, scale_x, gate_mask)
        h = self._in_own_time(h)
        if self.layer_norm is not None and self.normalize_after:
            h = self.layer_norm(h)
        return h.squeeze(0) if one_step else _time_major(h, self.batch_first), c

    def _u_and_v(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """V has the two gates on its last axis."""
        v = self.weight_c.view(2, -1).t()
        if self.custom_m is None:
            if self.weight_proj is not None:
                features = features @ self.weight_proj
            u = features @ self.weight
        else:
            result = self.custom_m(features)
            if isinstance(result, Tensor):
                u = result
            else:
                u, v = result[0], result[1] + self.weight_c
                v = v.view(2, -1).t() if v.dim() == 1 else v.unflatten(-1, [-1, 2])
        return u, v

    def _in_own_time(self, x: Tensor) -> Tensor:
        """Reverses the channels that run backwards, so that one loop serves both directions."""
        if not self.bidirectional:
            return x
        return torch.cat([x[:, :, : self.hidden_size], x[:, :, self.hidden_size :].flip(0)], 2)


class SRU(_Twin):
    def forward(
        self, input: Tensor, c0: Tensor | None = None, mask_pad: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if input.dim() != 3:
            raise ValueError(f"input: expected 3-D, got {input.dim()}-D")
        x = _time_major(input, self.batch_first)
        padding = None if mask_pad is None else _time_major(mask_pad, self.batch_first)
        if self.input_to_hidden is not None:
            x = self.input_to_hidden(x if padding is None else x.masked_fill(padding.unsqueeze(2) != 0, 0))
        by_direction = self.nn_rnn_compatible_return and self.bidirectional
        initial = x.new_zeros(self.num_layers, x.size(1), self.output_size)
        if c0 is not None:
            initial = _shaped_like("c0", _by_layer(c0, int(self.num_layers)) if by_direction else c0, initial)
        finals: list[Tensor] = []
        for layer, cell in enumerate(self.rnn_lst):
            x, c = cell(x, initial[layer], mask_pad=padding)
            finals.extend(c.chunk(2 if by_direction else 1, 1))
        return _time_major(x, self.batch_first), torch.stack(finals)


def scriptable_twin(module: Any) -> Any:
    """It shares the module's tensors and submodules."""
    if not isinstance(module, SRUCellBase):
        twin = twin_of(module, SRU)
    elif _overrides_a_method(module):
        refuse_torchscript(f"{type(module).__name__}, which overrides a method of SRUCell")
    else:
        twin = twin_of(module, SRUCell)
        skips_input = bool(module.has_skip_term and module.num_matrices == 3)
        twin.recurrence = _recurrence(
            Form(0, 1, module.activation_type == 1, skips_input), module.num_matrices
        )
    twin.batch_first = bool(module.batch_first)
    return twin


def traced_forward(
    module: Any, input: Any, c0: Any, mask_pad: Any, *lengths_and_resets: object
) -> tuple[Any, Tensor]:
    if any(value is not None for value in lengths_and_resets):
        refuse_torchscript(f"{type(module).__name__} with lengths= or reset=")
    twin = scriptable_twin(module)
    if isinstance(input, PackedSequence) and isinstance(twin, SRU):
        return _on_packed(twin, input, c0)
    check_is_tensor("input", input)
    h, c = twin.forward(input, c0, mask_pad)
    return h, c


def _on_packed(twin: Any, input: PackedSequence, c0: Tensor | None) -> tuple[PackedSequence, Tensor]:
    twin.batch_first = False
    x, lengths = pad_packed_sequence(input)
    h, c = twin.forward(x, c0, (torch.arange(x.size(0)).unsqueeze(1) >= lengths).to(x.device))
    if input.sorted_indices is not None:
        h, lengths = h.index_select(1, input.sorted_indices), lengths[input.sorted_indices.cpu()]
    return input._replace(data=pack_padded_sequence(h, lengths).data), c


def _overrides_a_method(cell: Any) -> bool:
    draw_mask = getattr(cell.get_dropout_mask_, "__func__", None)
    return cell._overrides_a_stage() or draw_mask is not SRUCellBase.get_dropout_mask_


def _time_major(x: Tensor, batch_first: bool) -> Tensor:
    return x.transpose(0, 1) if batch_first else x


@script_if_tracing
def _shaped_like(name: str, x: Tensor, model: Tensor) -> Tensor:
    """It takes a tensor, since a trace would fix a list of sizes."""
    if x.size() != model.size():
        raise ValueError(f"{name}: expected shape {model.size()}, got {x.size()}")
    return x


@script_if_tracing
def _by_layer(state: Tensor, layers: int) -> Tensor:
    """A state may come with its directions apart, as it was returned."""
    return state.unflatten(0, [layers, 2]).transpose(1, 2).flatten(2) if len(state) == 2 * layers else state


@functools.cache
def _recurrence(form: Form, parts: int) -> Callable[..., tuple[Tensor, Tensor]]:
    """A compiled loop, which a trace takes in whole and so at any length."""

    def equations(
        c: Tensor, x: Tensor, u: Tensor, v: Tensor, bias: Tensor, scale: Tensor, mask: Tensor
    ) -> Any:
        w = SimpleNamespace(weight_c=None, bias=bias, scale_x=scale, gate_mask=mask)
        (c,), (h,) = sru_step_given_u((c,), (x, *u.unbind(-1), *v.unbind(-1)), w, form)
        return c, h

    def recurrence(
        sequences: list[Tensor], c: Tensor, bias: Tensor, scale_x: Tensor, gate_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, u, v, dead = [sequence.unbind(0) for sequence in sequences]
        outputs: list[Tensor] = []
        for t in range(len(x)):
            following, h = step(c, x[t], u[t], v[t], bias, scale_x, gate_mask)
            c = torch.where(dead[t], c, following)
            outputs.append(h.masked_fill(dead[t], 0))
        return (torch.stack(outputs) if len(outputs) > 0 else torch.zeros_like(sequences[0])), c

    with outside_jit_trace():
        shapes = [(2, 3), (2, 3), (2, 3, parts), (2, 3, 2), (6,), (1,), (2, 3)]
        example = tuple([torch.ones(shape, device="cpu") for shape in shapes])
        step = torch.jit.trace(equations, example, check_trace=False)
        return torch.jit.script(recurrence)
