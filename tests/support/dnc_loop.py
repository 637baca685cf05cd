"""The DNC's equations in float64, one row, step and head at a time. It shares no code with the module."""

import torch
from support.nesting import leaves

import anyorder
from anyorder.nn import DNCState

# Sizes that fill no vector. Tests share them, since each new size compiles.
STEPS, BATCH, INPUTS, HIDDEN, OUTPUTS, SLOTS, WIDTH, HEADS = 5, 3, 4, 19, 2, 5, 3, 2
CONTROLLERS = ("lstm", "gru", "feedforward")


def make(controller="lstm", dtype=torch.float64, **options):
    sizes = {"memory_slots": SLOTS, "slot_size": WIDTH, "read_heads": HEADS, "output_size": OUTPUTS}
    return anyorder.nn.DNC(INPUTS, HIDDEN, controller=controller, dtype=dtype, **(sizes | options))


def map_state(function, state):
    return DNCState(tuple(map(function, state.controller)), *map(function, state[1:]))


def random_state(model, batch=BATCH):
    """Usages are far apart, so that neither rounding nor a finite difference changes their order."""
    state = map_state(torch.rand_like, model.initial_state(batch))
    slots = state.usage.shape[1]
    state = state._replace(
        memory=torch.randn_like(state.memory),
        usage=(state.usage.argsort(1).to(state.usage) + 0.5) / slots,
        precedence=state.precedence / slots,
        links=state.links / slots,
        write_weights=state.write_weights / slots**2,
        read_weights=state.read_weights / slots,
    )
    return map_state(torch.Tensor.requires_grad_, state)


def piece_of_interface(model, name):
    """The rows of `model.interface` that give one piece of the interface."""
    heads, width, start = model.read_heads, model.slot_size, 0
    sizes = {
        "read keys": heads * width,
        "read strengths": heads,
        "write key": width,
        "write strength": 1,
        "erase": width,
        "write vector": width,
        "free gates": heads,
        "allocation gate": 1,
        "write gate": 1,
        "read modes": 3 * heads,
    }
    for piece, size in sizes.items():
        if piece == name:
            return slice(start, start + size)
        start += size
    raise KeyError(name)


def allocation(usage):
    weights, product = {}, 1
    for slot in sorted(range(len(usage)), key=lambda slot: usage[slot].item()):
        weights[slot] = (1 - usage[slot]) * product
        product = product * usage[slot]
    return torch.stack([weights[slot] for slot in range(len(usage))])


def lookup(memory, key, raw_strength):
    lengths = torch.sqrt((memory * memory).sum(1) + 1e-6) * torch.sqrt(key @ key + 1e-6)
    scores = torch.exp((1 + torch.log1p(raw_strength.exp())) * (memory @ key) / (lengths + 1e-6))
    return scores / scores.sum()


def control(kind, weights, x, state):
    if kind == "feedforward":
        return torch.tanh(weights["controller.weight"] @ x + weights["controller.bias"]), ()
    from_x = weights["controller.weight_ih"] @ x + weights["controller.bias_ih"]
    from_h = weights["controller.weight_hh"] @ state[0] + weights["controller.bias_hh"]
    if kind == "lstm":
        i, f, g, o = (from_x + from_h).view(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)
    r, z, _ = (from_x + from_h).sigmoid().view(3, -1)
    h = (1 - z) * torch.tanh(from_x.view(3, -1)[2] + r * from_h.view(3, -1)[2]) + z * state[0]
    return h, (h,)


def step(model, weights, state, x):
    controller, M, u, p, L, w, rho, r = state
    o, controller = control(model.controller_type, weights, torch.cat([x, *r]), controller)
    xi = weights["interface.weight"] @ o + weights["interface.bias"]

    def piece(name):
        return xi[piece_of_interface(model, name)]

    u = u + w - u * w
    for gate, read in zip(piece("free gates").sigmoid(), rho, strict=True):
        u = u * (1 - gate * read)
    g_a, g_w = piece("allocation gate").sigmoid(), piece("write gate").sigmoid()
    w = g_w * (g_a * allocation(u) + (1 - g_a) * lookup(M, piece("write key"), piece("write strength")))
    M = M * (1 - torch.outer(w, piece("erase").sigmoid())) + torch.outer(w, piece("write vector"))
    L = ((1 - w[:, None] - w[None, :]) * L + torch.outer(w, p)) * (1 - torch.eye(len(w)))
    p = (1 - w.sum()) * p + w
    reads = []
    for head, before in enumerate(rho):
        modes = piece("read modes").view(-1, 3)[head].exp()
        content = lookup(M, piece("read keys").view(len(rho), -1)[head], piece("read strengths")[head])
        reads.append((modes[0] * (L.T @ before) + modes[1] * content + modes[2] * (L @ before)) / modes.sum())
    r = torch.stack([M.T @ read for read in reads])
    y = weights["output.weight"] @ torch.cat([o, *r]) + weights["output.bias"]
    return DNCState(controller, M, u, p, L, w, torch.stack(reads), r), y


def loop(model, x, state=None, lengths=None, weights=None):
    """`(output, final state, (read weightings, write weightings))` for (T, B, features) input."""
    weights = {name: w.double() for name, w in (weights or dict(model.named_parameters())).items()}
    state = model.initial_state(x.shape[1]) if state is None else state
    finals, columns = [], []
    for row in range(x.shape[1]):
        own, records = map_state(lambda part, row=row: part[row].double(), state), []
        for t in range(len(x)):
            if lengths is None or t < lengths[row]:
                own, y = step(model, weights, own, x[t, row].double())
                records.append((y, own.read_weights, own.write_weights))
            else:
                shapes = (model.output_size, own.read_weights.shape, own.write_weights.shape)
                records.append([torch.zeros(shape, dtype=torch.float64) for shape in shapes])
        finals.append(leaves(own))
        columns.append([torch.stack(series) for series in zip(*records, strict=True)])
    parts = [torch.stack(rows) for rows in zip(*finals, strict=True)]
    output, read, write = [torch.stack(rows, 1) for rows in zip(*columns, strict=True)]
    return output, DNCState(tuple(parts[:-7]), *parts[-7:]), (read, write)
