"""Lets a CPU kernel read and write complex sequences where they lie, as pairs along a last axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.scan import Role, Scan
from anyorder._lowering.ports import Outlet, Port


class InPairs(NamedTuple):
    scan: Scan
    ports: tuple[Port, ...]
    outlets: tuple[Outlet, ...]
    are_complex: tuple[bool, ...]  # Those that still have an outlet for each part.


def in_pairs(
    scan: Scan, ports: Sequence[Port], outlets: Sequence[Outlet], are_complex: Sequence[bool]
) -> InPairs | None:
    """None if nothing is gained. Single numbers stay apart, since kernels read those at any stride."""
    graph, new_ports, args = Graph(), [], []
    wholes: dict[object, Value] = {}
    places: list[tuple[int, int]] = []
    for port, wanted in zip(ports, scan.inputs, strict=True):
        part, (role, shape, dtype) = port.term.part, wanted
        if part is None or role is not Role.SEQUENCE or not shape:
            new_ports.append(port)
            args.append(graph.input(*wanted))
            places.append((len(places), len(new_ports) - 1))
            continue
        key = port.term.position, port.placement, shape
        if key not in wholes:
            new_ports.append(
                port._replace(term=replace(port.term, dtype=port.term.dtype.to_complex(), part=None))
            )
            wholes[key] = graph.input(role, (*shape, 2), dtype)
        args.append(wholes[key].slice(len(shape), part, part + 1).reshape(shape))
        places.append((len(places), wholes[key].node.attrs[0]))
    found = list(zip([result.role for result in scan.results], graph.inline(scan, args), strict=True))
    new_outlets: list[Outlet] = []
    results, still_apart, at = [], [], 0
    for is_complex in are_complex:
        own, pair = outlets[at : at + 1 + is_complex], found[at : at + 1 + is_complex]
        at += len(own)
        (role, value), outlet = pair[0], own[0]
        is_joined = is_complex and role is Role.SEQUENCE and bool(value.shape) and own[0] == own[1]
        if is_joined:
            pair = [(role, graph.join([x.reshape((*x.shape, 1)) for _, x in pair], len(value.shape)))]
            own = [outlet._replace(dtype=outlet.dtype.to_complex())]
        results += pair
        new_outlets += own
        still_apart.append(len(own) == 2)
    if not wholes and len(new_outlets) == len(outlets):
        return None
    paired = graph.finish_like(
        scan, results + found[at:], live=None if scan.live is None else args[scan.live]
    )
    return InPairs(
        paired.borrowing_as(scan, places), tuple(new_ports), tuple(new_outlets), tuple(still_apart)
    )
