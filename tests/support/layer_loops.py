"""The layers as plain loops, written from their published equations. Weights come as a dict by name."""

import math

import torch

from anyorder import nn

STEPS, BATCH, INPUT, HIDDEN = 5, 3, 7, 19
KINDS = ["RNN", "GRU", "LSTM", "SRU"]


def make_layer(kind, dtype=torch.float64, input_size=INPUT, hidden_size=HIDDEN, **options):
    """One layer by default, and a state laid out as in torch.nn, for SRU too."""
    extra = {"nn_rnn_compatible_return": True} if kind == "SRU" else {}
    return getattr(nn, kind)(input_size, hidden_size, **{"num_layers": 1, **extra, **options}, dtype=dtype)


def twins(kind, width, dtype=torch.float64):
    """Our layer, and torch's with the same weights."""
    ours, theirs = (getattr(home, kind)(width, width, dtype=dtype) for home in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def as_state(members):
    return tuple(members) if len(members) > 1 else members[0]


def random_state(layer, batch=BATCH):
    dtype = next(layer.parameters()).dtype
    widths = [getattr(layer, "proj_size", 0) or layer.hidden_size]
    widths += [layer.hidden_size] * isinstance(layer, torch.nn.LSTM)
    units = layer.num_layers * (1 + layer.bidirectional)
    return as_state([torch.randn(units, batch, width, dtype=dtype, requires_grad=True) for width in widths])


def loop(layer, weights, x, state=None):
    """What a layer from `make_layer` should return with these weights."""
    if not isinstance(layer, nn.SRU):
        return stock_loop(layer, weights, x, state)
    c0 = (
        None
        if state is None
        else torch.stack([torch.cat(tuple(c), -1) for c in state.chunk(layer.num_layers)])
    )
    y, c = sru_loop(layer, weights, x, c0)
    return y, torch.stack([part for own in c for part in own.split(layer.hidden_size, -1)])


def stock_loop(layer, weights, x, state):
    is_lstm, finals = layer.mode == "LSTM", []
    for depth in range(layer.num_layers):
        outputs = []
        for end in ["", "_reverse"][: 1 + layer.bidirectional]:
            w = {
                name[: name.index("_l")]: t for name, t in weights.items() if name.endswith(f"_l{depth}{end}")
            }
            if state is None:
                h = c = x.new_zeros(x.shape[1], layer.hidden_size)
            else:
                h, c = [member[len(finals)] for member in (state if is_lstm else (state, state))]
            ys = []
            for x_t in x.flip(0) if end else x:
                h, c = stock_step(layer.mode, w, x_t, h, c)
                ys.append(h)
            outputs.append(torch.stack(ys[::-1] if end else ys))
            finals.append((h, c))
        x = torch.cat(outputs, -1)
    h, c = [torch.stack(member) for member in zip(*finals, strict=True)]
    return x, (h, c) if is_lstm else h


def stock_step(mode, w, x, h, c=None):
    a, b = x @ w["weight_ih"].T + w.get("bias_ih", 0), h @ w["weight_hh"].T + w.get("bias_hh", 0)
    if mode == "LSTM":
        i, f, g, o = (a + b).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    if mode == "GRU":
        r, z, _ = (a + b).sigmoid().chunk(3, -1)
        return (1 - z) * (a.chunk(3, -1)[2] + r * b.chunk(3, -1)[2]).tanh() + z * h, c
    return (a + b).tanh() if mode == "RNN_TANH" else (a + b).relu(), c


def layer_norm(x, weights, prefix):
    """Spelled out, because the third derivative of PyTorch's own is wrong."""
    if prefix + "weight" not in weights:
        return x
    centred = x - x.mean(-1, keepdim=True)
    normalised = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return normalised * weights[prefix + "weight"] + weights[prefix + "bias"]


def sru_loop(layer, weights, x, c0=None, mask_pad=None, compute_u=None):
    """SRU without dropout. `compute_u(depth, the layer's weights, its input)` turns it into SRU++."""
    if "input_to_hidden.weight" in weights:
        x = x @ weights["input_to_hidden.weight"].T
    finals = []
    for depth, cell in enumerate(layer.rnn_lst):
        prefix = f"rnn_lst.{depth}."
        w = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        a = x if cell.normalize_after else layer_norm(x, w, "layer_norm.")
        if compute_u is None:
            u = (a @ w["weight_proj"] if "weight_proj" in w else a) @ w["weight"]
        else:
            u = compute_u(depth, w, a)
        u = u.unflatten(-1, (cell.output_size, -1))
        scale = cell.scale_x.item() if cell.rescale else 1
        skip = u[..., 3] if u.shape[-1] == 4 else x * scale if cell.has_skip_term else 0 * u[..., 0]
        c = x.new_zeros(x.shape[1], cell.output_size) if c0 is None else c0[depth]
        x, c = sru_recurrence(cell, w, u, skip, c, mask_pad)
        x = layer_norm(x, w, "layer_norm.") if cell.normalize_after else x
        finals.append(c)
    return x, torch.stack(finals)


def sru_recurrence(cell, w, u, skip, c0, mask_pad):
    outputs, finals = [], []
    for direction in range(1 + cell.bidirectional):
        own = slice(direction * cell.hidden_size, (direction + 1) * cell.hidden_size)
        (v_f, v_r), (b_f, b_r) = w["weight_c"].view(2, -1)[:, own], w["bias"].view(2, -1)[:, own]
        c, ys = c0[:, own], {}
        for t in range(len(u))[:: -1 if direction else 1]:
            f, r = (u[t, :, own, 1] + v_f * c + b_f).sigmoid(), (u[t, :, own, 2] + v_r * c + b_r).sigmoid()
            new = f * c + (1 - f) * u[t, :, own, 0]
            h = r * (new.tanh() if cell.activation == "tanh" else new) + (1 - r) * skip[t, :, own]
            padded = torch.tensor(False) if mask_pad is None else mask_pad[t, :, None] != 0
            c, ys[t] = torch.where(padded, c, new), torch.where(padded, 0, h)
        outputs.append(torch.stack([ys[t] for t in sorted(ys)]))
        finals.append(c)
    return torch.cat(outputs, -1), torch.cat(finals, -1)


def srupp_loop(layer, weights, x, c0=None, mask_pad=None, attn_mask=None, memory=None, memory_mask_pad=None):
    """SRU++ without dropout, with attention for one row and one head at a time."""

    def compute_u(depth, w, a):
        w = {name.removeprefix("transform_module."): t for name, t in w.items() if "transform_module" in name}
        if "alpha" not in w:
            return layer_norm(a @ w["linear1.weight"].T, w, "layer_norm.") @ w["linear2.weight"].T
        z = (a if memory is None else torch.cat((memory[depth], a))) @ w["linear1.weight"].T
        q, (k, v) = z[-len(a) :], (z @ w["linear2.weight"].T).chunk(2, -1)
        hidden = torch.zeros(z.shape[:2], dtype=torch.bool)
        if mask_pad is not None:
            hidden[-len(a) :] = mask_pad
        if memory_mask_pad is not None:
            hidden[: -len(a)] = memory_mask_pad
        rows = []
        for row in range(a.shape[1]):
            heads = []
            for q_h, k_h, v_h in zip(*[t[:, row].chunk(layer.num_heads, -1) for t in (q, k, v)], strict=True):
                scores = q_h @ k_h.T / math.sqrt(q_h.shape[-1]) + (0 if attn_mask is None else attn_mask)
                seen = ~hidden[:, row]
                odds = scores[:, seen].exp()
                heads.append(odds / odds.sum(-1, keepdim=True) @ v_h[seen])
            rows.append(torch.cat(heads, -1))
        return layer_norm(q + w["alpha"] * torch.stack(rows, 1), w, "layer_norm.") @ w["linear3.weight"].T

    return sru_loop(layer, weights, x, c0, mask_pad, compute_u)


def weights_of(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@torch.no_grad()
def perturbed(module):
    """Moves every parameter off its initial value, which is often 0 or 1 and would hide a mistake."""
    for weight in module.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return module
