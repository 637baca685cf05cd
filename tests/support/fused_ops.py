"""A use of every fused op, as a function of two (B, 6) tensors of the step and the tensors in `w`."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from support.steps import randn

import anyorder


def closed_over(batch, dtype=torch.float64):
    shapes = {
        "square": (6, 6),
        "wide": (4, 6),
        "vector": (6,),
        "bias": (6,),
        "scalar": (),
        "blocks": (2, 3, 3),
        "gates": (2, 4, 3, 3),
        "pairs": (4, 6, 6),
        "row": (batch, 6),
        "memory": (batch, 5, 6),
        "keys": (5, batch, 6),
        "triple": (18, 6),
        "quadruple": (24, 6),
    }
    return SimpleNamespace(**{name: randn(*shape, dtype=dtype, scale=0.5) for name, shape in shapes.items()})


def grid(x):
    return x.view(len(x), 2, 3)


def unary(*names, of=lambda a: a, owner=torch):
    return {name: lambda a, b, w, name=name: getattr(owner, name)(of(a)) for name in names}


def binary(*names, of=lambda a: a):
    return {name: lambda a, b, w, name=name: getattr(torch, name)(of(a), of(b)) for name in names}


def reducing(*names, of=lambda a: a):
    def use(a, name):
        return getattr(torch, name)(of(a), -1), getattr(of(grid(a)), name)(dim=1, keepdim=True)

    return {name: lambda a, b, w, name=name: use(a, name) for name in names}


def in_place(a, b, w):
    h = a * 2
    h += b
    h *= w.vector
    h -= 1
    h /= 3
    return h.clamp_(min=-0.5).tanh_(), F.relu(a + b, inplace=True), torch.relu_(a - b)


def folded_attention(a, b, w):
    query, keys = a.view(-1, 1, 3), w.memory.unflatten(2, (2, 3)).transpose(1, 2).flatten(0, 1)
    weights = F.softmax(torch.bmm(query, keys.transpose(1, 2)) / 2, dim=2)
    return (weights @ keys)[:, 0].view_as(a)


def folded_rows(a, b, w):
    rows = torch.cat([a.view(-1, 3), b.reshape(-1, 3) * w.row.view(-1, 3)], 1)
    gate, value = F.layer_norm(F.linear(rows, w.square, w.bias), (6,)).mm(w.square).chunk(2, 1)
    return (gate.sigmoid() * value / value.norm(dim=1).unsqueeze(1)).reshape(len(a), -1)


def folded_cells(a, b, w):
    x, h = a.view(-1, 3), b.view(-1, 3)
    h = torch.gru_cell(x, h, w.triple[:9, :3], w.triple[9:, 3:])
    h, c = torch.lstm_cell(x, (h, w.row.view(-1, 3)), w.quadruple[:12, :3], w.quadruple[12:, 3:])
    ranked = torch.max(h, c)[..., 1:].sort(1).values.unsqueeze(-2).permute(0, 2, 1)
    return F.scaled_dot_product_attention(ranked, ranked, ranked.cumprod(1)).reshape(len(a), -1)


def assignments(a, b, w):
    h = grid(a).roll(-1, 2)
    h[:, :, -1] = b[:, :2]
    h[:, 0, 1:2] = w.row[:, :1]
    h[..., 1, 0] = 0.5
    spiking = a + b
    spiking[spiking > 0] = w.scalar
    return h, spiking


def stock_layers(a, b, w):
    x, h = torch.stack([a, b]), torch.stack([b, w.row])
    lstm = [w.quadruple, -w.quadruple, w.quadruple[:, 0], w.quadruple[:, 1]]
    return (
        torch.lstm(x, (h, w.keys[:2]), lstm * 2, True, 2, 0.5, False, False, False),
        torch.gru(a[:, None], b[None], [w.triple, -w.triple], False, 1, 0.0, True, False, True),
        torch.rnn_tanh(x, h[:1], [w.square, w.pairs[0]], False, 1, 0.0, True, False, False),
        torch.rnn_relu(w.keys[:1], h[:1], [w.square, w.pairs[0]], False, 1, 0.0, True, False, False),
    )


ARITHMETIC = {
    **unary("exp", "expm1", "exp2", "tanh", "sigmoid", "sin", "cos", "tan", "sinh", "cosh", "erf", "square"),
    **unary("abs", "absolute", "neg", "negative", "positive", "sign", "sgn", "isnan", "isinf", "isfinite"),
    **unary("floor", "ceil", "trunc", "round", of=lambda a: a * 3),
    **unary("sqrt", "rsqrt", "log", "log1p", "log2", "log10", "reciprocal", of=lambda a: a * a + 0.5),
    **unary("expit", owner=torch.special),
    **unary("logical_not", "bitwise_not", of=lambda a: a > 0),
    **binary("add", "sub", "subtract", "rsub", "mul", "multiply", "maximum", "minimum", "logaddexp"),
    **binary("div", "divide", "true_divide", "pow", of=lambda a: a * a + 0.5),
    **binary(
        "lt", "le", "gt", "ge", "eq", "ne", "less", "less_equal", "greater", "greater_equal", "not_equal"
    ),
    **binary("logical_and", "logical_or", "logical_xor", of=lambda a: a > 0),
    **binary("bitwise_and", "bitwise_or", "bitwise_xor", of=lambda a: a > 0),
    "operators": lambda a, b, w: (1 - a) * 2.5 + 3 / (b**2 + 1) - (-a) / 7 + 2**b + abs(+a) + a * w.scalar,
    "reflected": lambda a, b, w: (
        w.vector - a,
        w.row / (2 + b * b),
        w.vector < a,
        w.scalar.abs() ** a,
        w.row * a + (w.bias + a),
    ),
    "masks": lambda a, b, w: (
        ((a > 0) & (b <= 0) | ~(a != b) ^ (a >= b)) * a + (a < 0).float() + (2 * (b > 0) - 1)
    ),
    "sums of masks": lambda a, b, w: ((a > 0) + (b > 0), ((a > 0) + (b > 0)) * a, (a > 0) + 1),
    "exponents": lambda a, b, w: [(a * a + 1) ** p for p in (-2, -1, -0.5, 0, 0.5, 1, 1.7, 2.0, 3, 4, 5)],
    "alpha": lambda a, b, w: torch.add(a, b, alpha=0.3).sub(b, alpha=2),
    "addcmul": lambda a, b, w: torch.addcmul(a, b, w.vector, value=0.5).addcdiv(w.row, w.row.exp()),
    "lerp": lambda a, b, w: (torch.lerp(a, b, 0.3), a.lerp(b, b.sigmoid())),
    "clamp": lambda a, b, w: (
        a.clamp(-0.5, 0.5),
        torch.clip(a, max=b),
        a.clamp_min(0),
        a.clamp_max(w.vector),
    ),
    "where": lambda a, b, w: (torch.where(a > 0, a, b), a.where(b > 0, 0.5), torch.where(a > b, 1.0, 0)),
    "masked_fill": lambda a, b, w: a.masked_fill(b > 0, -2).masked_fill(w.row > 0, w.scalar),
    "in place": in_place,
}

ACTIVATIONS = {
    **unary("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", owner=F),
    **unary("softplus", "logsigmoid", "softsign", "tanhshrink", "hardshrink", "softshrink", "glu", owner=F),
    **unary("hardtanh", "hardswish", "sigmoid", "tanh", of=lambda a: a * 3, owner=F),
    # PyTorch has no second derivative of hardsigmoid, and rounds its slope to float32.
    "hardsigmoid": lambda a, b, w: F.hardsigmoid(a.detach() * 3) * b,
    "options": lambda a, b, w: (
        F.leaky_relu(a, 0.2),
        F.elu(a, alpha=0.5),
        F.celu(a, 0.5),
        F.gelu(a, approximate="tanh"),
        F.softplus(a, beta=2, threshold=1),
        F.hardtanh(a, -0.5, 0.25),
        F.threshold(a, 0.1, -3.0),
        F.prelu(a, w.vector),
    ),
}

PRODUCTS = {
    "matmul": lambda a, b, w: (a @ w.square, a.matmul(w.wide.T), a @ w.vector, a @ w.square @ w.wide.t()),
    "weight on the left": lambda a, b, w: ((w.square @ a.T).T, (w.wide @ a.unsqueeze(-1)).squeeze(-1)),
    "linear": lambda a, b, w: F.linear(F.linear(a, w.square, w.bias).tanh(), weight=w.wide),
    "linear of several": lambda a, b, w: F.linear(torch.stack([a, b], 1), w.wide),
    "mm": lambda a, b, w: (
        a.mm(w.square),
        a.mv(w.vector),
        torch.addmm(w.bias, a, w.square, beta=0.5, alpha=2),
        torch.addmm(w.bias.expand_as(w.row), a, w.square),
    ),
    "blocks by einsum": lambda a, b, w: (
        torch.einsum("bhi,hio->bho", grid(a), w.blocks),
        torch.einsum("hoi,bhi->bho", w.blocks, grid(a)),
        torch.einsum("bhi,hgoi->bgho", grid(a), w.gates),
        torch.einsum("bhi,hgio->bhgo", grid(a), w.gates),
    ),
    "blocks by bmm": lambda a, b, w: (
        torch.bmm(grid(a).transpose(0, 1), w.blocks).transpose(0, 1).reshape(len(a), -1),
        grid(a).unsqueeze(2) @ w.blocks,
    ),
    "einsum": lambda a, b, w: (
        torch.einsum("...i,ij", a, w.square),
        torch.einsum("bi,bj->bij", [a, b]),
        torch.einsum("bij->bj", grid(a)),
        torch.einsum("bi,ij,bj->b", a, w.square, b),
        torch.einsum("sbi,bi->bs", w.keys, a),
    ),
    "per-row products": lambda a, b, w: (
        torch.bmm(w.memory, a.unsqueeze(2)),
        a[:, None, :5] @ w.memory,
        grid(a) @ grid(b).mT,
        torch.linalg.vecdot(a, w.row),
        torch.baddbmm(w.scalar, grid(a).mT, grid(b)),
    ),
    "attention": lambda a, b, w: (
        F.scaled_dot_product_attention(a[:, None], w.memory, w.memory.sin()),
        F.scaled_dot_product_attention(a[:, None], w.memory, w.memory, w.row[:, None, :5], scale=0.5),
        F.scaled_dot_product_attention(grid(a), grid(b), grid(b), attn_mask=grid(b)[..., :2] > 0),
    ),
    "bilinear": lambda a, b, w: F.bilinear(a, b, w.pairs, w.bias[:4]),
    "rnn cells": lambda a, b, w: (
        torch.rnn_tanh_cell(a, b, w.square, w.pairs[0], w.bias, w.vector),
        torch.rnn_relu_cell(a, b, w.square, w.pairs[0]),
    ),
    "stock layers": stock_layers,
    "gru_cell": lambda a, b, w: torch.gru_cell(a, b, w.triple, w.triple * 2, w.triple[:, 0], w.triple[:, 1]),
    "lstm_cell": lambda a, b, w: torch.lstm_cell(
        a, (b, a), w.quadruple, -w.quadruple, w.quadruple[:, 0], None
    ),
}

MOVEMENT = {
    "reshape": lambda a, b, w: (
        a.reshape(-1, 3, 2),
        a.view(a.size(0), -1, 2).view_as(b),
        grid(a).reshape_as(b),
    ),
    "folded attention": folded_attention,
    "folded rows": folded_rows,
    "folded cells": folded_cells,
    "assignments": assignments,
    "several axes moved": lambda a, b, w: grid(a).movedim((0, -1), (1, 0)).swapaxes(axis0=0, axis1=1),
    "flatten": lambda a, b, w: a.unflatten(-1, (3, -1)).mT.flatten(1),
    "squeeze": lambda a, b, w: (
        a.unsqueeze(0).squeeze(0),
        a[:, None, :, None].squeeze((1, 3)),
        a[:, :1].squeeze(),
    ),
    "permute": lambda a, b, w: (grid(a).permute(2, 0, 1), grid(a).movedim(0, -1).moveaxis(0, 1), a.t() * b.T),
    "transpose": lambda a, b, w: grid(a).transpose(1, 2).swapaxes(0, 1).swapdims(0, 2).contiguous().clone(),
    "slicing": lambda a, b, w: (
        a[:, 1:4],
        a[..., ::2],
        a[:, -1],
        grid(a)[:, 1, None, 1::2],
        a[:, [4, 0, -1]],
    ),
    "narrow": lambda a, b, w: (a.narrow(1, -3, 2), a.select(-1, 2)),
    "chunk": lambda a, b, w: (*a.chunk(4, dim=1), *a.split(4, -1), *torch.split(a, [1, 5], dim=1)),
    "unsafe_chunk": lambda a, b, w: (a * 2).unsafe_chunk(2, 1),
    "keywords": lambda a, b, w: (a.view(size=(-1, 2, 3)), a.repeat(repeats=(1, 2)), a.tile(dims=(2,))),
    "tensor_split": lambda a, b, w: (
        *a.tensor_split(4, 1),
        *a.split_with_sizes([2, 4], 1),
        *grid(a).unbind(1),
    ),
    "cat": lambda a, b, w: (torch.cat([a, w.row, b], -1), torch.concat((a, b), dim=1), torch.hstack([a, b])),
    "concatenate": lambda a, b, w: torch.concatenate([a[:, None], w.memory], axis=1),
    "stack": lambda a, b, w: (torch.stack([a, b]), torch.stack([a, w.row], -1), *torch.stack([a, b])),
    "expand": lambda a, b, w: (
        a[:, None].expand(-1, 2, -1),
        a[:, :1].expand_as(b),
        a.broadcast_to(2, *a.shape),
    ),
    "expand over memory": lambda a, b, w: a.unsqueeze(1).expand_as(w.memory) * w.memory,
    "repeat": lambda a, b, w: (a.repeat(1, 2), a.repeat(2, 1, 1), a.tile(2), a.repeat_interleave(2, dim=1)),
    "roll": lambda a, b, w: (
        a.roll(2, 1),
        grid(a).roll((1, -1), (1, 2)),
        a.flip(-1),
        torch.flip(grid(a), [1, 2]),
    ),
    "pad": lambda a, b, w: (
        F.pad(a, (1, 2)),
        F.pad(a, (0, 1), value=0.5),
        F.pad(grid(a), (1, 2), "circular"),
    ),
    "triangles": lambda a, b, w: (grid(a).tril(), grid(a).triu(1), a.diag_embed(), grid(a).diagonal(1, 1, 2)),
    "per-row constants": lambda a, b, w: (a * w.row, (w.keys + a).sum(0), a + w.vector.expand(len(a), 6)),
}

REDUCTIONS = {
    **reducing(
        "sum", "mean", "amax", "amin", "prod", "var", "std", "logsumexp", "max", "min", "argmax", "argmin"
    ),
    **reducing("any", "all", of=lambda a: a > 0),
    "several axes": lambda a, b, w: (grid(a).sum((1, 2)), grid(a).mean(dim=[-1, -2]), (a > 0).sum(1)),
    "long product": lambda a, b, w: torch.cat([a, b], 1).prod(1),
    "moments": lambda a, b, w: (a.var(1, unbiased=False), a.std(1, correction=0), *torch.var_mean(a, 1)),
    "std_mean": lambda a, b, w: torch.std_mean(a, 1, correction=0, keepdim=True),
    "max of two": lambda a, b, w: (torch.max(a, b), a.min(b)),
    "norm": lambda a, b, w: [a.norm(p, dim=1) for p in (1, 2, 3, math.inf, "fro")] + [torch.norm(a, dim=-1)],
    "vector_norm": lambda a, b, w: (torch.linalg.vector_norm(a, dim=1), torch.linalg.norm(a, 1, -1, True)),
    "normalize": lambda a, b, w: (F.normalize(a), F.cosine_similarity(a[:, None], w.memory, dim=-1)),
    "softmax": lambda a, b, w: (
        a.softmax(-1),
        F.softmax(grid(a), dim=1),
        F.log_softmax(a, 1),
        F.softmin(a, 1),
    ),
    "layer_norm": lambda a, b, w: (
        F.layer_norm(a, (6,), w.vector, w.bias),
        torch.layer_norm(grid(a), [2, 3]),
        torch.native_layer_norm(a, [6], w.vector, None, 1e-3)[0],
    ),
    "rms_norm": lambda a, b, w: (F.rms_norm(a, (6,), w.vector), F.rms_norm(a, [6], eps=0.1)),
    "group_norm": lambda a, b, w: F.group_norm(a, 2, w.vector, w.bias),
    "batch_norm": lambda a, b, w: F.batch_norm(a, w.bias.detach(), w.bias.detach().exp(), w.vector),
}

ORDERING = {
    "sort": lambda a, b, w: (*a.sort(), *torch.sort(grid(a), dim=1, descending=True), a.argsort(dim=1)),
    "topk": lambda a, b, w: (*a.topk(2), a.topk(3, largest=False).values),
    "gather": lambda a, b, w: (b.gather(1, a.argsort()), w.row.gather(1, a.argmax(1, keepdim=True))),
    "take_along_dim": lambda a, b, w: torch.take_along_dim(w.memory, a[:, :5].argsort()[..., None], 1),
    "index_select": lambda a, b, w: (a.index_select(1, torch.tensor([5, 0, 0])), a[:, torch.tensor([2, 1])]),
    "scatter": lambda a, b, w: (
        torch.zeros_like(a).scatter_(1, a.argsort(), b),
        a.scatter(1, a.topk(2).indices, 0.5),
        a.scatter(1, torch.tensor([[1, 4, 1]]).expand(len(a), 3), b[:, :3]),
        a.scatter_add(1, torch.tensor([[1, 4, 1]]).expand(len(a), 3), b[:, :3]),
    ),
    "one_hot": lambda a, b, w: F.one_hot(a.argmax(-1), 6).to(a.dtype) * b,
    "cumsum": lambda a, b, w: (a.cumsum(1), grid(a).cumsum(1), (a > 0).cumsum(-1), torch.cumprod(a, -1)),
    "cumprod": lambda a, b, w: [
        anyorder.cumprod(grid(a), 1 + i, exclusive=i, reverse=j) for i in (0, 1) for j in (0, 1)
    ],
    "linear_scan": lambda a, b, w: (
        anyorder.linear_scan(a, b, -1),
        anyorder.linear_scan(0.5, grid(b), 1, init=a[:, :3], reverse=True),
        anyorder.linear_scan(w.vector, w.row, 1, init=a[:, 0]),
    ),
    "allocation_weights": lambda a, b, w: anyorder.allocation_weights(a.sigmoid()),
}

CREATION = {
    "detach": lambda a, b, w: a.detach() * a + b.data,
    "casts": lambda a, b, w: (a.to(b), (a > 0).to(a.dtype), (a > 0).type_as(b), a.double(), a.type(a.dtype)),
    "outside tensors made alike": lambda a, b, w: (
        F.linear(w.row.type_as(a), w.square) + F.linear(w.row.to(a), w.square) + a,
        F.linear(w.row.flatten().view_as(a), w.square) * a.new_tensor([2.0]) + a.new_zeros(size=a.shape),
    ),
    "integer casts": lambda a, b, w: ((a * 3).long(), a.bool(), (a > 0).int(), a.to(a.device).to("cpu")),
    "half casts": lambda a, b, w: ((a > 0).half(), (a > 0).bfloat16()),
    "like": lambda a, b, w: (
        torch.zeros_like(a) + b,
        torch.ones_like(a, requires_grad=False),
        torch.full_like(a, 2.5),
    ),
    "new": lambda a, b, w: (a.new_zeros(len(a), 2), a.new_ones(6) * b, a.new_full((len(a), 1), 0.5) * b),
    "fill": lambda a, b, w: (
        torch.empty_like(a).fill_(3),
        a.new_empty(a.shape).zero_(),
        (a + 1).copy_(w.row),
    ),
    "constants": lambda a, b, w: (grid(a).mT @ grid(b)) * (1 - torch.eye(3, dtype=a.dtype, device=a.device)),
}

SPECIAL = {
    **unary("atan", "asinh", "erfc", "sinc", "signbit", "nan_to_num", "frac"),
    **unary("asin", "acos", "atanh", "erfinv", of=torch.tanh),
    **unary("logit", "ndtri", "entr", of=torch.sigmoid, owner=torch.special),
    **unary("ndtr", "log_ndtr", "erfcx", owner=torch.special),
    **binary("atan2", "hypot", "copysign", "fmax", "fmin", "fmod", "remainder"),
    "acosh": lambda a, b, w: (a * a + 1.1).acosh(),
    "xlogy": lambda a, b, w: (a.xlogy(b.exp()), torch.special.xlog1py(a, b * b)),
    # PyTorch's trigamma has nine digits, so these keep to where its series is better.
    "gamma": lambda a, b, w: ((a + 40).lgamma(), (a + 40).digamma(), b.exp().polygamma(2)),
}


def labels(a):
    return a.argmax(1)


def in_space(a, rank):
    return a.view(len(a), *(1, 1, 2, 3)[-1 - rank :])


def positive_definite(a):
    return grid(a) @ grid(a).mT + torch.eye(2, dtype=a.dtype)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].square())


def slope(a, b, w):
    h = a + b
    return torch.autograd.grad((h @ w.square).sin().sum(), h, create_graph=True)[0]


# Other files test these closely. Here each is shown to keep the rows apart.
OTHERS = {
    "integers": lambda a, b, w: (
        labels(a) // 2,
        labels(a).div(labels(b) + 1, rounding_mode="trunc"),
        labels(a) ** 2,
    ),
    "lookup": lambda a, b, w: (
        F.embedding(labels(a), w.square),
        w.vector.take(labels(b)),
        torch.isin(a, w.vector),
    ),
    "likelihoods": lambda a, b, w: (
        F.cross_entropy(a, labels(b), w.vector.detach().exp(), reduction="none"),
        F.binary_cross_entropy(a.detach().sigmoid(), b.sigmoid(), reduction="none"),
        F.binary_cross_entropy_with_logits(a, b.sigmoid(), reduction="none"),
        F.gaussian_nll_loss(a, b, w.row.exp(), reduction="none"),
    ),
    "distances": lambda a, b, w: (
        *[loss(a, b, reduction="none") for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)],
        F.multi_margin_loss(a.detach(), labels(b), reduction="none"),
        torch.cdist(grid(a).detach(), grid(b).detach()),
    ),
    "ranks": lambda a, b, w: (*a.median(1), *a.nanmedian(1), *a.kthvalue(2, 1), *a.cummax(1), *a.cummin(1)),
    "logcumsumexp": lambda a, b, w: a.logcumsumexp(1),
    "searches": lambda a, b, w: (
        torch.searchsorted(a.sort().values, b),
        torch.bucketize(a, w.vector.sort()[0]),
    ),
    "updates": lambda a, b, w: (
        a.index_add(1, torch.tensor([1, 4, 1]), b[:, :3]),
        a.index_fill(1, torch.tensor([1, 1]), w.scalar),
        a.index_reduce(1, torch.tensor([1, 4, 1]), b[:, :3], "amax"),
        a.scatter_reduce(1, (b > 0).long(), b, "mean"),
        grid(a).diagonal_scatter(b[:, :2], 0, 1, 2),
    ),
    "nothing drawn": lambda a, b, w: (F.dropout(a, 0.5, training=False), F.rrelu(a)),
    "convolution": lambda a, b, w: (F.conv1d(grid(a), w.blocks.transpose(0, 1)), a.unfold(1, 3, 2)),
    "fold": lambda a, b, w: F.fold(grid(a), (1, 4), (1, 2)),
    "addmv": lambda a, b, w: torch.addmv(b[:, 0], a, w.blocks.flatten()[:6], beta=0.5),
    "resampling": lambda a, b, w: (
        F.interpolate(in_space(a, 2), (3, 4), mode="bilinear"),
        *[
            F.pad(in_space(a, rank), (1, 1) + (0, 0) * (rank - 1), mode)
            for mode in ("reflect", "replicate")
            for rank in (1, 2, 3)
        ],
    ),
    "pooling": lambda a, b, w: [
        getattr(F, f"{kind}_pool{rank}d")(in_space(a, rank), (1, 1, 2)[-rank:])
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for rank in (1, 2, 3)
    ],
    "inverses": lambda a, b, w: (
        torch.linalg.inv(positive_definite(a)),
        torch.linalg.inv_ex(positive_definite(a))[0],
        torch.linalg.solve_ex(positive_definite(a), grid(b))[0],
        torch.linalg.solve_triangular(positive_definite(a).triu(), grid(b), upper=True),
        torch.cholesky_solve(grid(b), torch.linalg.cholesky_ex(positive_definite(a))[0]),
        torch.cholesky_inverse(torch.linalg.cholesky(positive_definite(a))),
        positive_definite(a).det(),
    ),
    "solves": lambda a, b, w: (
        torch.linalg.solve(positive_definite(a), grid(b)),
        torch.linalg.cholesky(positive_definite(a)),
        *torch.linalg.slogdet(positive_definite(a)),
    ),
    "complex": lambda a, b, w: (torch.complex(a, b) * torch.complex(b, w.row)).real,
    "own backward": lambda a, b, w: Spike.apply(a) * b,
    "inner gradient": slope,
}

GROUPS = {
    "arithmetic": ARITHMETIC,
    "activations": ACTIVATIONS,
    "products": PRODUCTS,
    "movement": MOVEMENT,
    "reductions": REDUCTIONS,
    "ordering": ORDERING,
    "creation": CREATION,
}
USES = {
    f"{group}: {name}": use
    for group, uses in (GROUPS | {"special": SPECIAL, "others": OTHERS}).items()
    for name, use in uses.items()
}

# These need a single row, as `batched=False` gives.
UNBATCHED = {
    "dot": lambda a, b, w: (a.dot(b), torch.outer(a, b), w.square @ a, a @ w.square, torch.mv(w.wide, a)),
    "medians": lambda a, b, w: (a.median(), a.nanmedian(), a.quantile(w.vector.sigmoid())),
    "placing": lambda a, b, w: (a.put(torch.tensor([4, 1]), b[:2]), a.masked_scatter(b > 0, b)),
    "addbmm": lambda a, b, w: torch.addbmm(w.scalar, a.view(2, 1, 3), w.blocks),
    "whole": lambda a, b, w: (a.sum(), a.norm(), a.max(), a.argmax(), a.prod(), a.var(), a[0] * b, a.roll(1)),
    "stack": lambda a, b, w: (
        torch.cat([a, b]),
        torch.stack([a, b]) @ w.square,
        F.softmax(a, 0),
        *a.chunk(2),
    ),
}

# Each with the mean and standard deviation of its values, when `a` is all ones.
RANDOM = {
    "rand_like": (lambda a: torch.rand_like(a), 0.5, 12**-0.5),
    "randn_like": (lambda a: torch.randn_like(a), 0.0, 1.0),
    "dropout": (lambda a: F.dropout(a, 0.2), 1.0, 0.5),
    "dropout at its default rate": (F.dropout, 1.0, 1.0),
    "bernoulli": (lambda a: torch.bernoulli(a * 0.2), 0.2, 0.4),
    "bernoulli_": (lambda a: a.new_empty(a.shape).bernoulli_(0.8), 0.8, 0.4),
    "uniform_": (lambda a: torch.empty_like(a).uniform_(-1, 3), 1.0, 4 * 12**-0.5),
    "normal_": (lambda a: torch.empty_like(a).normal_(2, 0.5), 2.0, 0.5),
}

# Their numbers are tested elsewhere.
SAMPLING = [
    lambda a, b, w: [getattr(a * 1, f"{name}_")() for name in ("exponential", "log_normal", "cauchy")],
    lambda a, b, w: (
        (a * 1).geometric_(0.5),
        (a * 1).random_(3),
        (a * 1).random_(1, 3),
    ),
    lambda a, b, w: (torch.normal(a, b.exp()), torch.normal(0.0, 1.0, a.shape), a.softmax(1).multinomial(1)),
    lambda a, b, w: (torch.randint_like(a, 3), torch.randint_like(a, 1, 3), torch.randint(3, a.shape)),
    lambda a, b, w: (torch.rand(a.shape), torch.randn(a.shape)),
    lambda a, b, w: (torch.randint(1, 3, a.shape), a[:, torch.randperm(6)]),
]

_COUNTS, _AXES = torch.tensor([3, 2, 2]), torch.tensor([[1], [1]])
READING_MEMORY = {
    "packed steps": lambda x: torch._pad_packed_sequence(x, _COUNTS, False, 0.0, 3)[0],
    "axes in a tensor": lambda x: torch.tensordot(x, x, _AXES),
}
