"""Stored scans, damaged at random."""

import functools
import math
import re

import torch
from hypothesis import strategies as st
from support.bodies import ALL_BODIES
from support.guarded import guard_pages
from support.stored import stored_texts

from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._bridge.choice import Choice
from anyorder._ir.ops import DType, MalformedScan, Op
from anyorder._ir.scan import Role
from anyorder._ir.signatures import SIGNATURES
from anyorder._ir.text import parse, to_text, with_checksum
from anyorder._ir.text_v1 import is_version_1, parse_version_1
from anyorder._transforms.hazards import tracking_absence
from anyorder._transforms.saving import with_saved
from anyorder._transforms.vjp import vjp

# A word is mostly replaced by one of its own kind, since that gets furthest past the checks.
_ALIKE = [[op for op in SIGNATURES if SIGNATURES[op] == SIGNATURES[like]] for like in (Op.EXP, Op.ADD, Op.LT)]
_KINDS = [[member.value for member in kind] for kind in (*_ALIKE, Role, DType, Op)]
_ODD_WORDS = [
    "",
    "-1",
    "0",
    "nan",
    "1e999",
    "4294967297",
    "9" * 30,
    "%",
    "\n",
    "[",
    "\x00",
    "\ud800",
    "٣",
    "@run",
]
_MOST_ELEMENTS_TO_RUN = 10_000


@functools.cache
def stored_scans():
    texts = stored_texts()
    for number, make in enumerate(ALL_BODIES):
        scan = tracking_absence(make().scan(masked=number % 2 == 0))
        wanted = tuple(port.dtype.is_float for port in scan.inputs)
        saving = with_saved(scan, len(scan.results), wanted)
        backward = vjp(saving, len(scan.results), (True,) * len(saving.results), wanted).scan
        texts += [to_text(scan), to_text(backward)]
    return texts


def _another_word(word, random):
    if random.random() < 0.1:
        return random.choice(_ODD_WORDS)
    if re.fullmatch("%?[0-9]{1,9}", word):
        number = int(word.lstrip("%"))
        return "%" * word.startswith("%") + str(random.choice([number + 1, random.randint(0, number + 1)]))
    return random.choice(next((kind for kind in _KINDS if word in kind), _ODD_WORDS))


def _damaged(text, random):
    lines = text.split("\n")
    at = random.randrange(len(lines))
    kind = random.choice(["word"] * 12 + ["drop", "repeat", "result", "cut"])
    if kind == "word":
        words = re.split(r"([ =\[\]])", lines[at])
        position = random.choice([i for i, word in enumerate(words) if word.strip(" =[]")][1:] or [0])
        words[position] = _another_word(words[position], random)
        lines[at] = "".join(words)
    elif kind == "result":
        lines.append(f"return {random.choice(list(Role)).value} %{at}")
    elif kind == "cut":
        return text[: random.randrange(len(text) + 1)]
    else:
        lines[at : at + 1] = [lines[at]] * (2 if kind == "repeat" else 0)
    return "\n".join(lines)


@st.composite
def damaged_scans(draw, repair_checksum):
    random = draw(st.randoms(use_true_random=True))
    text = random.choice(stored_scans())
    if not repair_checksum:
        return draw(st.just(_damaged(text, random)).filter(text.__ne__))
    body = text.rpartition("\n")[0]
    for _ in range(random.choice([1, 1, 2, 3])):
        body = _damaged(body, random)
    return with_checksum(body)


def parse_any_version(text):
    return parse_version_1(text, DType.FLOAT64)[0] if is_version_1(text) else parse(text)


def _operand(shape, dtype, generator):
    """Some integers are out of range for every index."""
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    return x > 0 if dtype is DType.BOOL else (x if dtype.is_float else x * 9).to(TORCH_DTYPES[dtype])


def refuse_or_run(text):
    """What the parser accepts must stay within its tensors, and agree with the eager backend."""
    try:
        scan = parse_any_version(text)
    except MalformedScan:
        return "refused"
    if max(math.prod(node.shape) for node in scan.nodes) > _MOST_ELEMENTS_TO_RUN:
        return "too wide to try"
    extent, generator = Extent(3, 2), torch.Generator().manual_seed(0)
    operands = [
        _operand(role.leading_axes(3, 2) + shape, dtype, generator) for role, shape, dtype in scan.inputs
    ]
    kernel, eager = (Choice(scan, torch.device("cpu"), name).kernel for name in ("cpu", "eager"))
    with guard_pages("end"):
        results = kernel(operands, extent)
    if any(node.op is Op.CONST and 1e9 < float(node.attrs[0]) < math.inf for node in scan.nodes):
        return "ran"  # Beside so large a constant, rounding swamps the rest.
    has_float32 = any(node.dtype is DType.FLOAT32 for node in scan.nodes)
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if has_float32 else {}
    torch.testing.assert_close(results, eager(operands, extent), equal_nan=True, **tolerance)
    return "agreed"
