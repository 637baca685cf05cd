"""Matrix products. One with a weight is a MATMUL; one between rows' own values is a product and a sum."""

import math
from collections.abc import Hashable, Sequence

import torch

from anyorder._bridge.promotion import common_dtype
from anyorder._bridge.tracing.rules.arithmetic import add, elementwise_rule, mul
from anyorder._bridge.tracing.rules.broadcasting import pointwise, require_floats
from anyorder._bridge.tracing.rules.movement import sizes_of
from anyorder._bridge.tracing.symbols import MIXES_ROWS, Captured, Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value
from anyorder._ir.scan import Role

# One name for each axis, as in einsum.
Labels = Sequence[Hashable]
Sizes = dict[Hashable, int]


def contract(a: Symbol, a_labels: Labels, b: Symbol, b_labels: Labels, out: Labels) -> Symbol:
    """The einsum of two tensors."""
    require_floats(a, b)
    if a.dtype is not b.dtype and a.builder.context.autocast is None:
        raise Unfusable("multiplies matrices of different dtypes")
    if isinstance(a, Captured) or (a.axis is None and b.axis is not None):
        a, a_labels, b, b_labels = b, b_labels, a, a_labels
    sizes = _sizes([(a, a_labels), (b, b_labels)], out)
    batch = None if a.axis is None else a_labels[a.axis]
    if batch is not None and (batch not in out or sizes[batch] != a.builder.context.batch):
        if a.builder.context.batch > 1:
            raise Unfusable(MIXES_ROWS)
        batch = None
    kept = [label for label in out if label != batch]
    left, left_labels = _row(a, a_labels, batch)
    product = None
    if isinstance(b, Captured) and batch not in _long(b.shape, b_labels):
        product = _matrix_product(left, left_labels, b, b_labels, kept, sizes)
    if product is None:
        right, right_labels = _row(b, b_labels, batch)
        order = [
            label for label in _by_memory_order(left, left_labels, right, right_labels) if sizes[label] > 1
        ]
        terms = _arranged(left, left_labels, order) * _arranged(right, right_labels, order)
        product = terms.sum([axis for axis, label in enumerate(order) if label not in kept]), order
    # Autocast decides only the dtype that an output is given. The body rounds nothing.
    dtype = a.dtype if a.dtype is torch.float64 else a.builder.context.autocast or a.dtype
    return Symbol(a.builder, _arranged(*product, kept), None if batch is None else out.index(batch), dtype)


def _sizes(operands: Sequence[tuple[Symbol, Labels]], out: Labels) -> Sizes:
    sizes: Sizes = {}
    for symbol, labels in operands:
        if len(set(labels)) != symbol.rank or len(labels) != symbol.rank:
            raise Unfusable("takes a diagonal in einsum, or gives it the wrong number of axes")
        for label, size in zip(labels, symbol.shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise Unfusable("multiplies matrices whose shapes do not match")
            sizes[label] = max(size, sizes.get(label, 1))
    if len(set(out)) != len(out) or not set(out) <= set(sizes):
        raise Unfusable("names an output axis of einsum twice, or one that no input has")
    return sizes


def _row(x: Symbol, labels: Labels, batch: Hashable) -> tuple[Value, Labels]:
    return x.per_row(labels.index(batch) if batch in labels else None), [n for n in labels if n != batch]


def _long(shape: Sequence[int], labels: Labels) -> list[Hashable]:
    """The labels of the axes longer than one. The others broadcast."""
    return [label for label, size in zip(labels, shape, strict=True) if size > 1]


def _by_memory_order(a: Value, a_labels: Labels, b: Value, b_labels: Labels) -> list[Hashable]:
    """All the labels, in an order that leaves the larger operand untransposed."""
    large, small = _long(a.shape, a_labels), _long(b.shape, b_labels)
    if math.prod(a.shape) < math.prod(b.shape):
        large, small = small, large
    return [label for label in small if label not in large] + large


def _arranged(value: Value, labels: Labels, order: Labels) -> Value:
    """The value with one axis for each label of `order`. Axes of size one come and go as needed."""
    sizes = dict(zip(labels, value.shape, strict=True))
    present = [labels.index(label) for label in order if label in labels]
    others = [axis for axis in range(len(labels)) if axis not in present]
    return value.transpose(others + present).reshape([sizes.get(label, 1) for label in order])


def _matrix_product(
    x: Value, x_labels: Labels, weight: Captured, weight_labels: Labels, kept: Labels, sizes: Sizes
) -> tuple[Value, Labels] | None:
    """The product as a MATMUL, with its labels, unless the weight is only a vector."""
    # Axes are taken in the weight's own order, so that it is seldom permuted before the launch.
    stored = weight.permuted(sorted(range(weight.rank), key=weight.order.__getitem__))
    stored_labels = [weight_labels[weight.order.index(axis)] for axis in range(weight.rank)]
    own, theirs = _long(stored.shape, stored_labels), _long(x.shape, x_labels)
    heads = [label for label in own if label in theirs and label in kept]
    inner = [label for label in own if label in theirs and label not in kept]
    outer = [label for label in own if label not in theirs]
    rows = [label for label in theirs if label not in own]
    if not inner or not outer or not set(outer + rows) <= set(kept):
        return None

    def merged(*groups: Labels) -> tuple[int, ...]:
        return tuple([math.prod([sizes[label] for label in group]) for group in groups if group])

    transposed = own[-1] in inner
    groups = (heads, outer, inner) if transposed else (heads, inner, outer)
    wanted = [label for group in groups for label in group]
    if wanted != own:
        short = [label for label in stored_labels if label not in own]
        stored = stored.permuted([stored_labels.index(label) for label in short + wanted])
    matrix = stored.as_input(Role.INVARIANT, merged(*groups))
    left = _arranged(x, x_labels, heads + rows + inner).reshape(
        merged(heads, *[[row] for row in rows], inner)
    )
    labels = heads + rows + outer
    return left.matmul(matrix, transposed).reshape([sizes[label] for label in labels]), labels


@rule("matmul")
def matmul(x: Symbol, other: Symbol) -> Symbol:
    if x.shape[-1] != other.shape[-min(2, other.rank)] or not other.rank:
        raise Unfusable("multiplies matrices whose shapes do not match")
    rows, columns = ["row"][: x.rank - 1], ["column"][: other.rank - 1]
    stacks, other_stacks = range(2 - x.rank, 0), range(2 - other.rank, 0)
    out = [*max(stacks, other_stacks, key=len), *rows, *columns]
    return contract(x, [*stacks, *rows, "inner"], other, [*other_stacks, "inner", *columns], out)


def _require_ranks(x: Symbol, other: Symbol, ranks: tuple[int, int]) -> None:
    if (x.rank, other.rank) != ranks or x.shape[:-2] != other.shape[:-2]:
        raise Unfusable("multiplies matrices whose shapes do not match")


@rule("mm")
def mm(x: Symbol, mat2: Symbol) -> Symbol:
    _require_ranks(x, mat2, (2, 2))
    return matmul(x, mat2)


@rule("bmm")
def bmm(x: Symbol, mat2: Symbol) -> Symbol:
    _require_ranks(x, mat2, (3, 3))
    return matmul(x, mat2)


@rule("mv")
def mv(x: Symbol, vec: Symbol) -> Symbol:
    _require_ranks(x, vec, (2, 1))
    return matmul(x, vec)


@rule("dot")
def dot(x: Symbol, tensor: Symbol) -> Symbol:
    _require_ranks(x, tensor, (1, 1))
    return matmul(x, tensor)


@rule("outer")
def outer(x: Symbol, vec2: Symbol) -> Symbol:
    product = contract(x, ["row"], vec2, ["column"], ["row", "column"])
    return product.holding(product.value, common_dtype(x.dtype, vec2.dtype))  # Autocast spares it.


def _added(x: Symbol, product: Symbol, beta: Operand, alpha: Operand) -> Symbol:
    if beta == 0:  # As in PyTorch, a NaN in `x` is then ignored.
        return mul(product, alpha)
    return pointwise(
        lambda x, product, beta, alpha: x * beta + product * alpha,
        x,
        product,
        beta,
        alpha,
        dtype=product.dtype,
    )


@elementwise_rule("addmm")
def addmm(x: Symbol, mat1: Symbol, mat2: Symbol, *, beta: Operand = 1, alpha: Operand = 1) -> Symbol:
    return _added(x, mm(mat1, mat2), beta, alpha)


@elementwise_rule("baddbmm")
def baddbmm(x: Symbol, batch1: Symbol, batch2: Symbol, *, beta: Operand = 1, alpha: Operand = 1) -> Symbol:
    return _added(x, bmm(batch1, batch2), beta, alpha)


@rule("linear")
def linear(x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    product = matmul(x, weight.permuted((1, 0)) if weight.rank > 1 else weight)
    if bias is None:
        return product
    total = add(product, bias)
    return total.holding(total.value, product.dtype)


@rule("bilinear")
def bilinear(input1: Symbol, input2: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    product = einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else add(product, bias)


@rule("einsum")
def einsum(equation: str, *operands: Symbol) -> Symbol:
    tensors: Sequence[Symbol] = sizes_of(*operands)  # type: ignore[assignment]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(inputs.split(","), tensors, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(n for n in inputs if n.isalpha() and inputs.count(n) == 1))
    unnamed = max([sum(isinstance(label, int) for label in term) for term in terms])
    out = _labels(output, unnamed + len(output.replace("...", "")))
    pending = list(zip(tensors, terms, strict=True))
    if len(pending) == 1:
        x = tensors[0]
        pending.append((Symbol(x.builder, x.builder.graph.const(1), None, x.dtype), []))
    # Starting from a tensor of the step's own keeps two weights from being multiplied in the loop.
    pending.sort(key=lambda pair: isinstance(pair[0], Captured))
    result, labels = pending.pop(0)
    while pending:
        shares = [not set(labels).isdisjoint(set(term) - set(out)) for _, term in pending]
        other, other_labels = pending.pop(shares.index(True) if any(shares) else 0)
        needed = {*out, *[label for _, term in pending for label in term]}
        kept = [n for n in dict.fromkeys([*labels, *other_labels]) if n in needed] if pending else out
        result, labels = contract(result, labels, other, other_labels, kept), kept
    return result


def _labels(term: str, rank: int) -> list[Hashable]:
    """An einsum term's labels. The axes under `...` are numbered from the end, so that they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]
