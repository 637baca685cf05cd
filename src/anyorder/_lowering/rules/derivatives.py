"""Ops that shape or take derivatives within a step: a backward of the user's own, and a gradient."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role
from anyorder._lowering.axes import (
    LAYOUTS,
    MixesRows,
    Placement,
    Placements,
    broadcasting,
    unrelated,
)
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.rows import Site
from anyorder._lowering.table import rule
from anyorder._lowering.terms import Application, Term
from anyorder._transforms.unit_axes import without_unit_axes
from anyorder._transforms.vjp import gradients


@rule("own", axes=broadcasting)
def own(site: Site, x: Value) -> Value:
    return x.graph.add(Op.ALIAS, [x], (len(x.graph.nodes),))


@rule("only_if", axes=broadcasting)
def only_if(site: Site, x: Value, flag: Value) -> Value:
    if flag.shape:
        raise site.refuse("on a condition for each sample")
    return x.graph.add(Op.GUARD, [x, flag])


@rule("keep", axes=unrelated)
def keep(site: Site, x: Value) -> None:
    """`terms` has already seen to it that nothing changes the tensor."""


@rule("flag", axes=unrelated)
def flag(site: Site, x: Value) -> None:
    """`terms` has already noted it, for `needs`."""


def _placed(found: Placements, application: Application, terms: Sequence[Term]) -> list[Placement | None]:
    """The cotangent of a tensor that rows share is a sum over the rows."""
    if not all(term in found for term in terms):
        raise MixesRows(application)
    return [found[term] for term in terms]


def _custom_layout(found: Placements, application: Application) -> list[Placement | None]:
    outputs, sources = [_placed(found, application, application.arguments[name]) for name in ("x", "sources")]
    return outputs * 3 + sources * 2 + outputs


def _gradient_layout(found: Placements, application: Application) -> list[Placement | None]:
    outputs = _placed(found, application, application.arguments["x"])
    return outputs * 2 + _placed(found, application, [application.arguments["source"]]) * 2


LAYOUTS[torch.ops.anyorder.custom.default] = _custom_layout
LAYOUTS[torch.ops.anyorder.inner_gradient.default] = _gradient_layout


@rule("inner_gradient", axes=unrelated)
def gradient(site: Site, x: Sequence[Value], seeds: Sequence[Value], source: Value) -> Value:
    (found,) = gradients([(y, seed.cast(y.dtype)) for y, seed in zip(x, seeds, strict=True)], [source])
    return source.full(0) if found is None else found


@rule("custom", axes=unrelated)
def custom(
    site: Site,
    x: Sequence[Value],
    cotangents: Sequence[Value],
    selves: Sequence[Value],
    sources: Sequence[Value],
    shares: Sequence[Value],
) -> list[Value]:
    """The backward is in the graph already, computed from stand-ins for the cotangents and the results.

    What depends on those moves into a body of its own. The rest stays, and becomes that body's arguments.
    """
    graph, whole = site.graph, _joined(x)
    moved = {value.index for value in (*cotangents, *selves)}
    for index in range(min(moved), len(graph.nodes)):
        if not moved.isdisjoint(graph.nodes[index].args):
            moved.add(index)
    if any(failed.index in moved for failed, *_ in site.rows.failures):
        raise Unfusable(
            "uses an autograd.Function whose backward checks a gradient's values",
            "select with torch.where, or check the gradients afterwards",
        )

    body, args = Graph(), list(sources)
    values: dict[int, Value] = {}
    for stand_ins in (cotangents, selves):
        pieces = _apart(body.input(Role.ROW, whole.shape, whole.dtype), x)
        values |= {value.index: piece for value, piece in zip(stand_ins, pieces, strict=True)}

    def take(value: Value) -> Value:
        is_weight = value.node.op is Op.INPUT and graph.roles[value.node.attrs[0]] is Role.INVARIANT
        return body.input(Role.INVARIANT if is_weight else Role.ROW, value.shape, value.dtype)

    values |= {source.index: take(source) for source in sources}
    inner = sorted(moved - values.keys())
    read = {arg for index in inner for arg in graph.nodes[index].args} | {share.index for share in shares}
    for index in sorted(read - moved - values.keys()):
        if graph.nodes[index].op is not Op.CONST:
            args.append(Value(graph, index))
            values[index] = take(args[-1])
    body.replay(graph.nodes, values, read | moved)
    backward = without_unit_axes(body.finish([(Role.ROW, values[share.index]) for share in shares]))
    # Two equal calls must stay two nodes, since each one's backward gets only its own cotangent.
    return _apart(graph.add(Op.CUSTOM, [own(site, whole), *args], (backward, len(sources))), x)


def _joined(values: Sequence[Value]) -> Value:
    """A node has one result, so a Function's several lie end to end."""
    if len(values) == 1:
        return values[0]
    dtype = DType.FLOAT64 if any(value.dtype is DType.FLOAT64 for value in values) else DType.FLOAT32
    return values[0].graph.join([value.cast(dtype).reshape([_size(value)]) for value in values], 0)


def _apart(whole: Value, like: Sequence[Value]) -> list[Value]:
    if len(like) == 1:
        return [whole]
    ends = zip(accumulate(map(_size, like)), like, strict=True)
    return [whole.slice(0, end - _size(x), end).reshape(x.shape).cast(x.dtype) for end, x in ends]


def _size(value: Value) -> int:
    return torch.Size(value.shape).numel()
