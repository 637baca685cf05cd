"""A scan as text, which is how exported programs store one.

    anyorder-scan 1 reverse live=%2
    %0 = carry [8]
    %1 = sequence [8]
    %2 = sequence []
    %3 = mul %0 %1 [8]
    %4 = slice %3 0 0 4 1 [4]
    return carry %3
    return sequence %4
    checksum 6a4a0bbf

A node gives its op, or its role if it is an input, then its arguments, its attributes and its shape. The
checksum is the CRC-32 of all that comes before its line. Text of a released version must always parse, with
the same meaning: new ops may be added, and any other change needs a new version.
"""

import re
import zlib

from anyorder._ir.ops import MalformedScan, Node, Op
from anyorder._ir.scan import Input, Result, Role, Scan
from anyorder._ir.verify import verify

FORMAT_VERSION = 1

_NUMBER = "[0-9]{1,12}"
_VERSION = re.compile(rf"anyorder-scan ({_NUMBER})\b")
_HEADER = re.compile(rf"anyorder-scan {_NUMBER}( reverse)?( keep_subnormals)?(?: live=%({_NUMBER}))?")
_NODE = re.compile(rf"%({_NUMBER}) = (\w+)((?: %{_NUMBER})*)((?: [\w.+-]+)*) \[({_NUMBER}(?: {_NUMBER})*)?\]")
_RESULT = re.compile(rf"return (\w+) %({_NUMBER})")
_ROLES = {role.value: role for role in Role}


def to_text(scan: Scan) -> str:
    header = [f"anyorder-scan {FORMAT_VERSION}"]
    header += [flag for flag in ("reverse", "keep_subnormals") if getattr(scan, flag)]
    header += [] if scan.live is None else [f"live=%{scan.live}"]
    lines = [" ".join(header)]
    for index, node in enumerate(scan.nodes):
        if node.op is Op.INPUT:
            words = [scan.inputs[index].role.value]
        else:
            words = [node.op.value, *[f"%{arg}" for arg in node.args], *map(str, node.attrs)]
        lines.append(f"%{index} = {' '.join(words)} [{' '.join(map(str, node.shape))}]")
    lines += [f"return {role.value} %{node}" for role, node in scan.results]
    return with_checksum("\n".join(lines))


def with_checksum(body: str) -> str:
    return f"{body}\nchecksum {zlib.crc32(body.encode(errors='replace')):08x}"


def parse(text: str) -> Scan:
    """Raises MalformedScan unless the text is a whole, valid scan."""
    version = _VERSION.match(text)
    if version and int(version[1]) != FORMAT_VERSION:
        raise MalformedScan(
            f"this stored scan has format version {version[1]}, but this release of anyorder reads only "
            f"version {FORMAT_VERSION}: upgrade anyorder"
        )
    body = text.rpartition("\n")[0]
    try:
        if with_checksum(body) != text:
            raise MalformedScan("its checksum does not match")
        return verify(_parse_lines(*body.split("\n")))
    except ValueError as error:
        raise MalformedScan(f"this stored scan is damaged: {error}") from error


def _parse_lines(first: str, *lines: str) -> Scan:
    header = _HEADER.fullmatch(first)
    if header is None:
        raise MalformedScan(f"cannot read the header {first[:80]!r}")
    nodes: list[Node] = []
    inputs: list[Input] = []
    results: list[Result] = []
    for line in lines:
        if result := _RESULT.fullmatch(line):
            results.append(Result(Role(result[1]), int(result[2])))
            continue
        match = _NODE.fullmatch(line)
        if match is None or int(match[1]) != len(nodes):
            raise MalformedScan(f"expected %{len(nodes)}, got {line[:80]!r}")
        name, args, attrs, sizes = match.groups("")[1:]
        shape = tuple(map(int, sizes.split()))
        if name in _ROLES and not args and not attrs:
            nodes.append(Node(Op.INPUT, (), shape, (len(inputs),)))
            inputs.append(Input(_ROLES[name], shape))
        else:
            op = Op(name)
            values = tuple(repr(float(word)) if op is Op.CONST else int(word) for word in attrs.split())
            nodes.append(Node(op, tuple(int(arg[1:]) for arg in args.split()), shape, values))
    live = None if header[3] is None else int(header[3])
    return Scan(tuple(nodes), tuple(inputs), tuple(results), bool(header[1]), live, bool(header[2]))
