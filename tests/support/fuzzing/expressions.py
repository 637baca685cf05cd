"""Random uses of the fused ops, as Python source.

In a template, `{a}` is the operand, and every other field is drawn by the `Operand` attribute of that name.
Fields that must agree, such as `{dim}` and `{size}`, are drawn once for each use. Values that differ in shape
from the operand are named by their shape: `{weight[last,n]}` is a new matrix, `{row[2,last]}` a constant of
each row, and `{value[last,n]}` an earlier value, made to fit.
"""

from typing import NamedTuple


class Family(NamedTuple):
    least_rank: int  # Of the operand, without its batch axis.
    templates: list[str]


def each(template, names):
    return [template.replace("OP", name) for name in names.split()]


_POSITIVE = "({a}.square() + 0.5)"
_WHOLE = "({a}.tanh() * 7.3 + 0.13).long()"
_LABEL = "{a}.argmax(-1)"
_DEFINITE = "(lambda m: m @ m.mT + torch.eye({k}, dtype=m.dtype))({value[k,2]}.tanh())"
_COMPLEX = "torch.complex({a}.tanh() + 1.5, {like}.sin())"
_ONE_LAYER = "False, 1, 0.0, False, False, True)[0]"  # No biases, no dropout, one direction, batch first.

UNARY = [
    *each("torch.OP({a})", "tanh sigmoid sin cos erf square abs absolute neg positive relu clone"),
    *each("{a}.tanh().OP()", "exp expm1 exp2 tan sinh cosh"),
    *each(_POSITIVE + ".OP()", "sqrt rsqrt log log1p log2 log10 reciprocal"),
    *each("({a} * 2.3 + 0.13).OP() * {b}", "floor ceil trunc round sign sgn"),
    *each("F.OP({a} * 3)", "relu6 leaky_relu elu celu selu gelu silu mish softplus logsigmoid softsign"),
    *each("F.OP({a} * 3)", "tanhshrink hardshrink softshrink hardtanh hardswish hardsigmoid"),
    *each(_POSITIVE + " ** OP", "-2 -1 -0.5 0 0.5 1 1.7 {number}"),
    *each("{a} ** OP", "2 3 4 5"),
    *each("({a} * 2).OP()", "atan asinh erfc sinc frac nan_to_num"),
    *each("({a}.tanh() * 0.9).OP()", "asin acos atanh"),
    "(" + _POSITIVE + " + 1).acosh()",
    *each("torch.special.OP({a}.tanh() * 0.4 + 0.5)", "logit entr"),
    "{a}.float().to({a}.dtype).sign() * {b} + ({a} > 0).float().to({a}.dtype)",
    "torch.special.expit({a})",
    "F.gelu({a}, approximate='tanh')",
    "F.softplus({a}, beta=2, threshold=1)",
    "F.threshold({a}, 0.1, {number})",
    "F.prelu({a}, {weight[1]})",
    "F.dropout({a}, 0.5, training=False)",
    "1.5 ** {a}.tanh()",
    "{number} - {a}",
    "{a} / {number}",
    "{a}.clamp(-0.4, 0.6)",
    "{a}.detach() * {b}",
    "Surrogate.apply({a} + 0.13) * {b}",
    "{a}.contiguous().to({a}.dtype).type_as({a}).type({a}.dtype)",
    "({a} * 2).add_({b}).tanh_()",
    "({a} + 1).copy_({like})",
    *each("torch.OP({a}) + {b}", "zeros_like ones_like"),
    "torch.full_like({a}, {number}) * {b}",
    "torch.empty_like({a}).fill_({number}) * {b}",
    "{a}.new_empty({a}.shape).zero_() - {b}",
    *each("{a}.OP({a}.shape) + {b}", "new_zeros new_ones"),
    "{a}.new_full({a}.shape, 0.5) * {b}",
]

BINARY = [
    *each("{a} OP {b}", "+ - * * *"),
    *each("{b} OP {a}", "+ - *"),
    *each("torch.OP({a}, {b})", "maximum minimum logaddexp rsub"),
    *each("{a}.OP({b})", "clamp_min clamp_max"),
    *each("torch.where({a} OP {b}, {c}, {a})", "< <= > >="),
    *each("torch.where({a}.relu() OP 0, {b}, {number})", "== !="),
    *each("(({a} > 0) OP ({b} < 0)) * {c}", "& | ^"),
    *each("{a}.masked_fill(torch.logical_OP({a} > 0, {b} > 0), {number})", "and or xor"),
    *each("{a}.where(~{a}.OP(), {b})", "isnan isinf"),
    "{a}.isfinite() * {a}.lt(0).logical_not() * {b}",
    *each("({a} > 0).OP() * {a}", "half bfloat16 float"),
    "({a} > 0).double().gt(0.5) * {a}",
    "({a} * 2.3).long().bool().int() * {b}",
    *each("torch.OP({a} + 0.13, {b} - 0.17)", "atan2 hypot copysign fmax fmin"),
    *each("torch.OP({a} * 5 + 0.13, {b}.square() + 0.7)", "fmod remainder"),
    "({a}.detach() * 5 + 0.13) // 0.7 * {b}",
    "({a} * 5 + 0.13).div(0.7, rounding_mode='trunc') * {b}",
    *each("torch.OP({b}, " + _POSITIVE + ")", "xlogy special.xlog1py"),
    *each(f"({_WHOLE} OP) * {{b}}", "//3 %3 //-2 %-2 *3-1 **2 &5 |2 ^6"),
    *each(f"torch.OP({_WHOLE}, ({{b}} > 0).long() + 2) * {{a}}", "fmod floor_divide maximum"),
    f"({_WHOLE}.to(torch.uint8) + 200 > 100) * {{b}}",
    "{a}.signbit() * {b}",
    "{b} / " + _POSITIVE,
    _POSITIVE + " ** {b}.tanh()",
    "torch.add({a}, {b}, alpha={number})",
    "torch.addcmul({b}, {a}, {c}, value={number})",
    "torch.addcdiv({a}, {b}, {c}.square() + 1)",
    "torch.lerp({a}, {b}, {c}.sigmoid())",
    "{a}.clamp(min={b}.tanh() - 1.1, max={c}.tanh() + 1.1)",
]

PRODUCTS = [
    "{a} @ {weight[last,n]}",
    "{a} @ {weight[n,last]}.T",
    "{a} @ {weight[last]}",
    "F.linear({a}, {weight[n,last]}, {weight[n]})",
    "F.linear({a}, {square}).tanh() @ {square}",
    "({a} @ {square}) * {square}[0]",
    "({weight[n,last]} @ {a}.unsqueeze(-1)).squeeze(-1)",
    "{value[last]}.mm({weight[last,n]})",
    "{value[last]}.mv({weight[last]})",
    "torch.outer({value[1]}[:, 0], {weight[n]})",
    "torch.addmm({weight[n]}, {value[last]}, {weight[last,n]}, beta=0.5, alpha={number})",
    "torch.einsum('bhi,hio->bho', {value[k,last]}, {weight[k,last,n]})",
    "torch.einsum('hoi,bhi->bho', {weight[k,n,last]}, {value[k,last]})",
    "torch.einsum('bhgi,hio->bhgo', {value[k,2,last]}, {weight[k,last,n]})",
    "torch.einsum('bhi,hgoi->bgho', {value[k,last]}, {weight[k,2,n,last]})",
    "torch.bmm({value[k,last]}.transpose(0, 1), {weight[k,last,n]}).transpose(0, 1)",
    "torch.einsum('bi,bj->bij', {value[last]}, {value[k]})",
    "torch.bmm({value[k,last]}, {row[last,2]})",
    "{value[k,last]} @ {value[2,last]}.mT",
    "torch.baddbmm({weight[2]}, {value[last,k]}, {value[k,2]})",
    "torch.linalg.vecdot({a}, {like})",
    "F.bilinear({value[last]}, {value[k]}, {weight[2,last,k]}, {weight[2]})",
    "F.scaled_dot_product_attention({value[2,last]}, {row[k,last]}, {value[k,3]})",
    *each(
        "torch.rnn_OP_cell({value[last]}, {value[n]}, {weight[n,last]}, {weight[n,n]}, {weight[n]})",
        "tanh relu",
    ),
    "torch.gru_cell({value[last]}, {value[k]}, {weight[3*k,last]}, {weight[3*k,k]})",
    "torch.lstm_cell({value[last]}, ({value[k]}, {value[k]}), {weight[4*k,last]}, {weight[4*k,k]})[0]",
    *each(
        "torch.rnn_OP({value[2,last]}, {value[k]}[None], [{weight[k,last]}, {weight[k,k]}], " + _ONE_LAYER,
        "tanh relu",
    ),
    "torch.gru({value[2,last]}, {value[k]}[None], [{weight[3*k,last]}, {weight[3*k,k]}], " + _ONE_LAYER,
    "torch.lstm({value[2,last]}, [{value[k]}[None]] * 2, [{weight[4*k,last]}, {weight[4*k,k]}], "
    + _ONE_LAYER,
]

MOVEMENT = [
    "{a}.narrow({dim}, {start}, {length})",
    "{a}.select({dim}, {start})",
    "{a}[..., {k}-1::{k}] if {a}.shape[-1] >= {k} else {a}[..., ::2]",
    "{a}[:, [0, -1, 0]]",
    "{a}[:, None]",
    "{a}.chunk({k}, {dim})[-1]",
    "{a}.split({length}, {dim})[-1]",
    "{a}.tensor_split(min({k}, {size}), {dim})[0]",
    "torch.cat([{a}, {like}], {dim}).split_with_sizes([{start} + 1, 2 * {size} - {start} - 1], {dim})[1]",
    "torch.mul(*({value[2*n]} + {value[2*n]}).sin().chunk(2, -1))",
    "F.glu({value[2*n]})",
    "{a}.unbind({dim})[-1]",
    "torch.cat([{a}.narrow({dim}, {start}, {length}), {like}, {a}], {dim})",
    "torch.hstack([{a}, {like}])",
    "torch.stack([{a}, {like}], {dim})",
    "torch.stack([{a}, {like}]).mean(0)",
    "F.pad({a}, ({k}, 1), value=0.5)",
    "F.pad({a}[:, None].flatten(2), (1, 1), 'circular')",
    "{a}.unsqueeze(1).expand(-1, {k}, *{a}.shape[1:])",
    "{a}[..., :1].expand_as({a})",
    "{a}.unsqueeze(-1).broadcast_to(*{a}.shape, {k})",
    "{a}.tile({k})",
    "{a}.repeat(1, {k}, *[1] * ({a}.ndim - 2))",
    "{a}.repeat_interleave({k}, {dim})",
    "{a}.roll({start} - 1, {dim})",
    "{a}.flip({dim})",
    "{a}.flatten(1)",
    "{value[k*last]}.unflatten(1, ({k}, -1))",
    "{a}.flatten(1).flip(1).reshape_as({a})",
    "({value[last]}.t() * {value[last]}.t()).t()",
    "{value[k]}.diag_embed()",
    "(lambda y, last: (y.__setitem__((..., -1), last), y)[1])({a} * 2, {like}[..., 0])",
]

MATRICES = [
    "{a}.transpose(1, -1)",
    "{a}.mT.reshape({a}.shape)",
    "{a}.movedim({dim}, 1)",
    "{a}.permute(0, *range({a}.ndim - 1, 0, -1))",
    "{a}.movedim(0, -1).sin().movedim(-1, 0)",
    "{a}.tril()",
    "{a}.triu(1)",
    "{a}.diagonal(0, -2, -1)",
    *each("{a}.OP((1, -1), keepdim={flag})", "sum mean amax logsumexp"),
    "{a} * {a}.mean({dim}, keepdim=True)",
    "{a}.mT @ {a}",
    "F.layer_norm({a}, {a}.shape[-2:], eps=0.1)",
]

REDUCTIONS = [
    *each("{a}.OP({dim}, keepdim={flag})", "sum sum mean amax amin logsumexp"),
    *each("{a} - {a}.OP({dim}, keepdim=True)", "sum amax"),
    *each("({a} > 0).OP({dim}, keepdim=True) * {a}", "any all sum"),
    "({a}.tanh() * 0.5 + 1).prod({dim})",
    "{a}.var({dim}, correction=0, keepdim={flag})",
    "torch.cat([{a}, {like} + 1], {dim}).std({dim})",
    "torch.mul(*torch.var_mean({a}, {dim}, correction=0))",
    "torch.mul(*torch.std_mean(torch.cat([{a}, {like} + 1], {dim}), {dim}))",
    *each("({a} + 0.13).norm(OP, dim={dim})", "1 2 3"),
    *each("torch.linalg.OP({a} + 0.13, dim={dim}, keepdim={flag})", "vector_norm norm"),
    *each("F.OP({a}, {dim})", "softmax softmax log_softmax softmin"),
    "F.normalize({a} + 0.13, dim={dim})",
    "F.cosine_similarity({a} + 0.13, {like} - 0.17, dim={dim})",
    "F.layer_norm({a}, ({last},), {weight[last]}, {weight[last]}, eps=0.1)",
    "F.rms_norm({a}, ({last},), {weight[last]}, eps=0.1)",
    "F.group_norm({value[2*k,last]}, 2, {weight[2*k]}, {weight[2*k]}, eps=0.1)",
    "F.batch_norm({value[last]}, {weight[last]}.detach(), {weight[last]}.detach().exp(), {weight[last]})",
]

ALONG_AN_AXIS = [
    "{a}.sort(dim={dim}, descending={flag}, stable=True).values",
    "{like}.gather({dim}, {a}.argsort(dim={dim}, stable=True))",
    "({a} + {noise}).topk({length}, {dim}, largest={flag}).values",
    *each("{a}.OP({dim}).values", "max min"),
    *each("torch.take_along_dim({like}, {a}.OP({dim}, keepdim=True), {dim})", "argmax argmin"),
    "{a}.index_select({dim}, torch.tensor([{start}, 0, {start}]))",
    *each("{a}.OP({dim}, {noise}.argsort(dim={dim}, stable=True), {like})", "scatter scatter_add"),
    "({a}.argmax(-1, keepdim=True) == torch.arange({last})) * {like}",
    "F.one_hot({a}.detach().argmax(-1), {last}) * {like}",
    "{a}.cumsum({dim})",
    "{a}.cos().cumprod({dim})",
    "anyorder.cumprod({a}.tanh(), {dim}, exclusive={flag}, reverse={start} > 0)",
    "anyorder.linear_scan({a}.tanh(), {like}, {dim}, reverse={flag})",
    "anyorder.allocation_weights(({a} + {noise}).sigmoid())",
]

LOOKUPS = [
    f"F.embedding({_LABEL}, {{weight[last,n]}})",
    f"{{weight[last]}}[{_LABEL}] * {{a}}[..., 0]",
    f"{{weight[last,k]}}[({_LABEL} + {{start}}) % {{last}}]",
    "F.cross_entropy({value[last]}, {value[last]}.argmin(1), reduction='none')",
    "{a}.median({dim}).values",
    "{a}.cummax({dim}).values",
    "{a}.index_add({dim}, torch.tensor([{start}] * {size}), {like})",
]

SOLVES = [
    f"torch.linalg.solve({_DEFINITE}.flip(1), {{value[k,3]}})",  # The flip makes it pivot.
    f"torch.linalg.solve_triangular({_DEFINITE}.triu(), {{value[k,2]}}, upper=True)",
    f"torch.linalg.cholesky({_DEFINITE})",
    f"torch.cholesky_solve({{value[k,1]}}, torch.linalg.cholesky({_DEFINITE}))",
    f"torch.linalg.inv({_DEFINITE})",
    f"torch.mul(*torch.linalg.slogdet({_DEFINITE}.flip(1)))",
]

WINDOWS = [
    "F.conv1d({value[k,last]}, {weight[2,k,3]}, {weight[2]}, padding=1)",
    "F.conv1d({value[2*k,last]}, {weight[2*k,1,2]}, padding=2, dilation=2, groups=2 * {k})",
    "F.conv2d({value[2,k,4]}, {weight[k,2,3,3]}, {weight[k]}, padding='same')",
    "F.conv2d({value[4,3,k]}, {weight[6,2,2,1]}, stride=2, padding=(1, 0), groups=2)",
    "F.conv_transpose1d({value[2,k]}, {weight[2,3,3]}, {weight[3]}, stride=2, output_padding=1)",
    "F.avg_pool2d({value[2,k,4]}, 2, padding=1)",
    "F.max_pool2d({value[k,2,4]} + {row[k,2,4]}, 2)",
    "F.pad({value[k,4]}, (2, 1), 'reflect')",
    "{value[last+2]}.unfold(1, 3, {k})",
]

COMPLEX = [
    *each(f"torch.view_as_real({_COMPLEX}.OP())", "exp square reciprocal"),
    *each(f"{_COMPLEX}.OP()", "abs angle"),
    *each(f"({_COMPLEX} OP torch.polar({{b}}.square() + 0.5, {{c}}.tanh())).imag", "* /"),
    f"({_COMPLEX}.conj() * (1 - 2j)).sqrt().real",
    f"({_COMPLEX} @ torch.complex({{weight[last,n]}}, {{weight[last,n]}})).real",
]

# Each is a long formula, so one line of these makes a large cell.
LONG = [
    "({a}.tanh() * 0.9).erfinv()",
    "torch.special.ndtri({a}.tanh() * 0.4 + 0.5)",
    *each("torch.special.OP({a}.tanh() * 4)", "erfcx log_ndtr"),
    *each("({a}.tanh() + 40).OP", "lgamma() digamma()"),  # Lower down, PyTorch's trigamma has nine digits.
    "(" + _POSITIVE + ").polygamma(2)",
]

FAMILIES = {
    "unary": Family(0, UNARY),
    "binary": Family(0, BINARY),
    "products": Family(1, PRODUCTS),
    "movement": Family(1, MOVEMENT),
    "matrices": Family(2, MATRICES),
    "reductions": Family(1, REDUCTIONS),
    "along an axis": Family(1, ALONG_AN_AXIS),
    "lookups": Family(1, LOOKUPS),
    "solves": Family(1, SOLVES),
    "windows": Family(1, WINDOWS),
    "complex": Family(1, COMPLEX),
    "long": Family(1, LONG),
}
