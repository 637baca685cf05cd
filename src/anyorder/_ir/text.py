"""A scan as text, which is how exported programs store one.

    anyorder-scan 2 reverse live=%2
    %0 = carry float32[8]
    %1 = sequence int64[8]
    %2 = sequence bool[]
    %3 = cast %1 float32 float32[8]
    %4 = mul %0 %3 float32[8]
    %5 = slice %4 0 0 4 1 float32[4]
    return carry %4
    return sequence %5
    checksum bff93705

A node gives its op, or its role if it is an input, then its arguments, its attributes and its type. A
result lists its terms. The backward of a `custom` stands indented just before it, and is not repeated among
its attributes. The checksum is the CRC-32 of all that comes before its line.

Text of a released version must always parse, with the same meaning: new ops may be added, and any other
change needs a new version. `text_v1` reads the first.
"""

import contextlib
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from anyorder._ir.limits import MOST_NESTED_BACKWARDS
from anyorder._ir.ops import DType, MalformedScan, Node, Op
from anyorder._ir.scan import Input, Result, Role, Scan
from anyorder._ir.verify import verify

FORMAT_VERSION = 2

NUMBER = "[0-9]{1,12}"
# A node's position, name, arguments and attributes. Its type follows.
OPERATION = rf"%({NUMBER}) = (\w+)((?: %{NUMBER})*)((?: [\w.+-]+)*)"
SHAPE = rf"\[({NUMBER}(?: {NUMBER})*)?\]"
ROLES = {role.value: role for role in Role}

_FLAGS = ("reverse", "tracks_absence")
_INDENT = "  "
_VERSION = re.compile(rf"anyorder-scan ({NUMBER})\b")
_HEADER = re.compile(
    # Every scan keeps subnormal numbers, but stored ones may still ask for it.
    f"anyorder-scan {FORMAT_VERSION}( reverse)?(?: keep_subnormals)?( tracks_absence)?"
    f"(?: half_products=(b?float16))?(?: live=%({NUMBER}))?"
)
_NODE = re.compile(rf"{OPERATION} (\w+){SHAPE}", re.ASCII)
_RESULT = re.compile(rf"return (\w+)((?: %{NUMBER})+)")
_WITNESS = re.compile(rf"witness (input|result) ({NUMBER}) ({NUMBER})")


def to_text(scan: Scan) -> str:
    header = [f"anyorder-scan {FORMAT_VERSION}", *[flag for flag in _FLAGS if getattr(scan, flag)]]
    header += [] if scan.half_products is None else [f"half_products={scan.half_products}"]
    header += [] if scan.live is None else [f"live=%{scan.live}"]
    return with_checksum("\n".join([" ".join(header), *_lines_of(scan)]))


def _lines_of(scan: Scan) -> Iterator[str]:
    for index, node in enumerate(scan.nodes):
        name, attrs = node.op.value, node.attrs
        if node.op is Op.INPUT:
            name, attrs = scan.inputs[index].role.value, ()
        elif node.op is Op.CAST:
            attrs = (node.dtype.value,)
        elif node.op is Op.CUSTOM:
            yield from (_INDENT + line for line in _lines_of(attrs[0]))
            attrs = attrs[1:]
        words = [name, *[f"%{arg}" for arg in node.args], *map(str, attrs)]
        yield f"%{index} = {' '.join(words)} {node.dtype.value}[{' '.join(map(str, node.shape))}]"
    for role, terms in scan.results:
        yield " ".join(["return", role.value, *[f"%{term}" for term in terms]])
    for side, pairs in (("input", scan.input_witnesses), ("result", scan.result_witnesses)):
        yield from (f"witness {side} {value} {witness}" for value, witness in pairs)


def with_checksum(body: str) -> str:
    return f"{body}\nchecksum {zlib.crc32(body.encode(errors='replace')):08x}"


@contextlib.contextmanager
def reading(text: str) -> Iterator[list[str]]:
    """Gives the lines before the checksum, and reports any ValueError as damage."""
    body = text.rpartition("\n")[0]
    try:
        if with_checksum(body) != text:
            raise MalformedScan("its checksum does not match")
        yield body.split("\n")
    except ValueError as error:
        raise MalformedScan(f"this stored scan is damaged: {error}") from error


def node_positions(words: str) -> tuple[int, ...]:
    return tuple([int(word[1:]) for word in words.split()])


def parse(text: str) -> Scan:
    """Raises MalformedScan unless the text is a whole, valid scan of the current version."""
    version = _VERSION.match(text)
    if version and int(version[1]) > FORMAT_VERSION:
        raise MalformedScan(
            f"this stored scan has format version {version[1]}, but this release of anyorder reads only up "
            f"to version {FORMAT_VERSION}: upgrade anyorder"
        )
    with reading(text) as (first, *lines):
        header = _HEADER.fullmatch(first)
        if header is None:
            raise MalformedScan(f"cannot read the header {first[:80]!r}")
        *flags, half, live = header.groups()
        options = dict(zip(_FLAGS, map(bool, flags), strict=True), half_products=half)
        return verify(_parse_body(lines, 0, live=None if live is None else int(live), **options))


def _parse_body(lines: Sequence[str], depth: int, **options: Any) -> Scan:
    if depth > MOST_NESTED_BACKWARDS:
        raise MalformedScan(f"its backwards are nested more than {MOST_NESTED_BACKWARDS} deep")
    nodes: list[Node] = []
    inputs: list[Input] = []
    results: list[Result] = []
    pairs: dict[str, tuple[tuple[int, int], ...]] = {"input": (), "result": ()}
    for backward, line in _with_indented(lines):
        match = _NODE.fullmatch(line)
        if bool(backward) != (match is not None and match[2] == Op.CUSTOM.value):
            raise MalformedScan(f"each custom, and nothing else, must follow a backward: {line[:80]!r}")
        if result := _RESULT.fullmatch(line):
            results.append(Result(Role(result[1]), node_positions(result[2])))
        elif pair := _WITNESS.fullmatch(line):
            pairs[pair[1]] += ((int(pair[2]), int(pair[3])),)
        elif match is None or int(match[1]) != len(nodes):
            raise MalformedScan(f"expected %{len(nodes)}, got {line[:80]!r}")
        else:
            name, args, words, kind, sizes = match.groups("")[1:]
            shape, dtype = tuple(map(int, sizes.split())), DType(kind)
            if name in ROLES and not args and not words:
                nodes.append(Node(Op.INPUT, (), shape, dtype, (len(inputs),)))
                inputs.append(Input(ROLES[name], shape, dtype))
            else:
                attrs = [_parse_body(backward, depth + 1)] if backward else []
                attrs += [_attribute(Op(name), dtype, word) for word in words.split()]
                nodes.append(Node(Op(name), node_positions(args), shape, dtype, tuple(attrs)))
    options |= {"input_witnesses": pairs["input"], "result_witnesses": pairs["result"]}
    return Scan(tuple(nodes), tuple(inputs), tuple(results), **options)


def _with_indented(lines: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """Each line that is not indented, after those just before it that are."""
    ends = [at for at, line in enumerate(lines) if at == len(lines) - 1 or not line.startswith(_INDENT)]
    for previous, end in itertools.pairwise([-1, *ends]):
        yield [line.removeprefix(_INDENT) for line in lines[previous + 1 : end]], lines[end]


def _attribute(op: Op, dtype: DType, word: str) -> Any:
    if op is Op.CONST:
        return repr(float(word) if dtype.is_float else int(word))
    return DType(word) if op is Op.CAST else int(word)
