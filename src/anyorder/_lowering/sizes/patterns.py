"""What the scans of one step have in common.

A pattern is a `Scan` with a `Symbol` for each size, offset or constant that has been seen to change. Numbers
share a symbol if they were equal every time. Attributes that only repeat the shape are left out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Input, Result, Role, Scan
from anyorder._ir.signatures import INVARIANT_ARGUMENT
from anyorder._transforms.keeping import owning_its_inputs


class Symbol(NamedTuple):
    number: int


class Unpaddable(Exception):
    """No one kernel can serve these scans."""


class Match(NamedTuple):
    pattern: Scan
    sources: tuple[int, ...]  # For each input of the pattern, the input of the scan that it stands for.
    values: tuple[Any, ...]  # Of each symbol, in the scan.
    origins: tuple[Any, ...]  # What the earlier pattern had in the place of each symbol.


def symbols_in(shape: Sequence[Any]) -> list[Symbol]:
    return [size for size in shape if type(size) is Symbol]


def outline(scan: Scan, is_backward: bool = False) -> int:
    """A hash of all but the sizes and numbers.

    It is that of the results written out as trees. Equal nodes are one node, so the graph itself changes
    whenever a length happens to equal a width.
    """
    hashes: list[int] = []
    carries = scan.positions[Role.CARRY]
    for index, node in enumerate(scan.nodes):
        own: Any = _fixed_attrs(node)
        if node.op is Op.INPUT:
            place = index if is_backward else carries.index(index) if index in carries else index == scan.live
            own = (scan.inputs[index].role, place)
        hashes.append(hash((node.op, node.dtype, len(node.shape), own, *[hashes[arg] for arg in node.args])))
    results = [(result.role, hashes[result.node]) for result in scan.results]
    return hash((_flags(scan), *results, *[hashes[carry] for carry in carries]))


def _flags(scan: Scan) -> Scan:
    return dataclasses.replace(scan, nodes=(), inputs=(), results=(), live=None if scan.live is None else 0)


def _fixed_attrs(node: Node) -> tuple[Any, ...]:
    if node.op is Op.CUSTOM:
        return outline(node.attrs[0], is_backward=True), node.attrs[1]
    if node.op is Op.SLICE:
        return node.attrs[0], node.attrs[3]
    return (
        () if node.op in (Op.INPUT, Op.CONST, Op.ALIAS, Op.BROADCAST, Op.RESHAPE, Op.SCATTER) else node.attrs
    )


def weight_shapes(scan: Scan) -> tuple[tuple[Any, ...], ...]:
    """Those of the matrices and tables."""
    uses = [node for node in scan.nodes if node.op in INVARIANT_ARGUMENT]
    return tuple([scan.nodes[node.args[INVARIANT_ARGUMENT[node.op]]].shape for node in uses])


def generalised(earlier: Scan, scan: Scan) -> Match:
    """The narrowest pattern for a scan and an earlier pattern or scan of the same outline."""
    symbols: dict[tuple[Any, Any], Symbol] = {}
    pattern, sources = _generalised(earlier, scan, symbols, is_backward=False)
    return Match(pattern, sources, tuple([new for _, new in symbols]), tuple([old for old, _ in symbols]))


def _generalised(
    old: Scan, new: Scan, symbols: dict[tuple[Any, Any], Symbol], is_backward: bool
) -> tuple[Scan, tuple[int, ...]]:
    def either(before: Any, now: Any) -> Any:
        return now if before == now else symbols.setdefault((before, now), Symbol(len(symbols)))

    positions = {pair: position for position, pair in enumerate(_pairs(old, new, is_backward))}
    nodes: list[Node] = []
    for before_at, now_at in positions:
        before, now = old.nodes[before_at], new.nodes[now_at]
        attrs: tuple[Any, ...]
        if now.op in (Op.INPUT, Op.ALIAS):
            attrs = (len(nodes),)
        elif now.op is Op.CONST:
            attrs = (either(before.attrs[0], now.attrs[0]),)
        elif now.op is Op.SLICE:
            attrs = (now.attrs[0], either(before.attrs[1], now.attrs[1]), None, now.attrs[3])
        elif now.op is Op.CUSTOM:
            attrs = (_generalised(before.attrs[0], now.attrs[0], symbols, is_backward=True)[0], now.attrs[1])
        else:
            attrs = _fixed_attrs(now)
        args = tuple([positions[pair] for pair in zip(before.args, now.args, strict=True)])
        nodes.append(Node(now.op, args, tuple(map(either, before.shape, now.shape)), now.dtype, attrs))

    sources = tuple([now_at for before_at, now_at in positions if before_at < len(old.inputs)])
    inputs = [
        Input(new.inputs[at].role, node.shape, node.dtype) for at, node in zip(sources, nodes, strict=False)
    ]
    results = [
        Result(now.role, (positions[before.node, now.node],))
        for before, now in zip(old.results, new.results, strict=True)
    ]
    live = None if old.live is None or new.live is None else positions[old.live, new.live]
    # What is kept for a backward is each scan's own affair.
    pattern = dataclasses.replace(
        owning_its_inputs(new), nodes=tuple(nodes), inputs=tuple(inputs), results=tuple(results), live=live
    )
    return pattern, sources


def _pairs(old: Scan, new: Scan, is_backward: bool) -> list[tuple[int, int]]:
    """The nodes that play the same part in both scans, in the earlier one's order."""
    partners: list[dict[int, None]] = [{} for _ in old.nodes]
    roots = [(before.node, now.node) for before, now in zip(old.results, new.results, strict=True)]
    roots += zip(old.positions[Role.CARRY], new.positions[Role.CARRY], strict=True)
    roots += [(at, at) for at in range(len(new.inputs)) if is_backward]
    roots += [] if old.live is None or new.live is None else [(old.live, new.live)]
    for before_at, now_at in roots:
        partners[before_at][now_at] = None
    for before, found in zip(old.nodes[::-1], partners[::-1], strict=True):
        for now_at in found:
            for before_arg, now_arg in zip(before.args, new.nodes[now_at].args, strict=True):
                partners[before_arg][now_arg] = None
    pairs = [(before_at, now_at) for before_at, found in enumerate(partners) for now_at in found]
    # Two copies of a node share its cotangent, which a backward of the user's own would notice.
    customs = [now_at for _, now_at in pairs if new.nodes[now_at].op is Op.CUSTOM]
    if len(customs) > len(set(customs)) or len(pairs) > 2 * len(new.nodes):
        raise Unpaddable
    return pairs
