"""Reads `anyorder-scan 1`, which release 0.1.0 stored.

All its values had the one float dtype of the operands. Truth values were 0 and 1, indices were whole numbers,
and the terms of a total were joined by `add`.
"""

import re
from collections.abc import Sequence

from anyorder._ir.graph import Graph, Value
from anyorder._ir.limits import MOST_COMPILED_OPS
from anyorder._ir.ops import DType, MalformedScan, Op, Shape
from anyorder._ir.scan import Role, Scan
from anyorder._ir.text import NUMBER, OPERATION, ROLES, SHAPE, node_positions, reading
from anyorder._ir.verify import verify

_HEADER = re.compile(rf"anyorder-scan 1( reverse)?(?: keep_subnormals)?(?: live=%({NUMBER}))?")
_VERSION = re.compile(r"anyorder-scan 1\b")
_NODE = re.compile(f"{OPERATION} {SHAPE}")
_RESULT = re.compile(rf"return (\w+) %({NUMBER})")
_OPS = re.compile(
    "neg|abs|sign|floor|sqrt|exp|expm1|log|log1p|tanh|sigmoid|sin|cos|erf|detach|add|sub|mul|div|pow|maximum|"
    "minimum|lt|le|eq|ne|where|broadcast|reshape|transpose|slice|join|sum|max|matmul|outer|argsort|gather|"
    "scatter|recur"
)

# A value, or the terms of a total that holds an outer product.
_Entry = Value | list[Value]


def is_version_1(text: str) -> bool:
    return _VERSION.match(text) is not None


def parse_version_1(text: str, dtype: DType) -> tuple[Scan, int | None]:
    """The scan, whose ports are all of that dtype, and the input that marked its live steps, if any did.

    In that case the scan has one more input, which is true wherever that one is not zero.
    """
    with reading(text) as (first, *lines):
        header = _HEADER.fullmatch(first)
        if header is None:
            raise MalformedScan(f"cannot read the header {first[:80]!r}")
        graph = Graph()
        results = _read_body(graph, lines, dtype)
        mask = None if header[2] is None else int(header[2])
        masks = [x.index for x in graph.inputs if graph.roles[x.index] is Role.SEQUENCE and not x.shape]
        if mask is not None and mask not in masks:
            raise MalformedScan("the live steps must be an input sequence of scalars")
        live = None if mask is None else graph.input(Role.SEQUENCE, (), DType.BOOL)
        scan = graph.finish(results, reverse=bool(header[1]), live=live)
        return verify(scan), mask


def _read_body(graph: Graph, lines: Sequence[str], dtype: DType) -> list[tuple[Role, list[Value]]]:
    entries: list[_Entry] = []
    returned: list[tuple[Role, int]] = []
    for line in lines:
        if result := _RESULT.fullmatch(line):
            returned.append((Role(result[1]), int(result[2])))
            continue
        match = _NODE.fullmatch(line)
        if match is None or int(match[1]) != len(entries):
            raise MalformedScan(f"expected %{len(entries)}, got {line[:80]!r}")
        name, args, words, sizes = match.groups("")[1:]
        shape, attrs = tuple(map(int, sizes.split())), words.split()
        if name in ROLES and not args and not attrs and len(entries) == len(graph.inputs):
            entries.append(graph.input(ROLES[name], shape, dtype))
        elif name == "const" and not args and len(attrs) == 1:
            entries.append(graph.const(float(attrs[0]), shape, dtype))
        elif _OPS.fullmatch(name):
            given = [_entry(entries, arg) for arg in node_positions(args)]
            entries.append(_node(graph, Op(name), given, tuple(map(int, attrs)), shape, dtype))
        else:
            raise MalformedScan(f"cannot read {line[:80]!r}")
    return [(role, _terms(_entry(entries, index), dtype)) for role, index in returned]


def _entry(entries: Sequence[_Entry], index: int) -> _Entry:
    if index >= len(entries):
        raise MalformedScan(f"%{index} is read, but is not before its reader")
    return entries[index]


def _terms(entry: _Entry, dtype: DType) -> list[Value]:
    return entry if isinstance(entry, list) else [entry.cast(dtype)]


def _node(
    graph: Graph, op: Op, given: Sequence[_Entry], attrs: tuple[int, ...], shape: Shape, dtype: DType
) -> _Entry:
    """Comparisons and sorts keep their new dtypes, and become floats only where they are read as floats."""
    values = [entry for entry in given if isinstance(entry, Value)]
    if len(values) == len(given):
        args = [_argument(op, position, value, dtype) for position, value in enumerate(values)]
        terms = [graph.add(op, args, attrs)]
    elif op is Op.ADD and len(given) == 2 and not attrs:
        terms = [term for entry in given for term in _terms(entry, dtype)]
    else:
        raise MalformedScan("an outer product may feed only totals")
    if len(terms) > MOST_COMPILED_OPS:  # A sum that is added to itself doubles its terms.
        raise MalformedScan("a total adds up too many outer products")
    if {term.shape for term in terms} != {shape}:
        raise MalformedScan(f"{op.value} gives shape {terms[0].shape}, not {shape}")
    return terms if op is Op.OUTER or len(terms) > 1 else terms[0]


def _argument(op: Op, position: int, value: Value, dtype: DType) -> Value:
    if op is Op.WHERE and position == 0:
        return value if value.dtype is DType.BOOL else value.differs(0)
    return value.cast(DType.INT64 if op in (Op.GATHER, Op.SCATTER) and position == 1 else dtype)
