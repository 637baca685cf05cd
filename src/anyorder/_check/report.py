"""What the checker found, and how it is printed."""

import textwrap
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

_WIDTH = 100
_MOST_DETAILS = 8  # One faulty op spoils the gradient of every parameter before it.


class Fault(str, Enum):
    """Each equals its text, so users need not import this."""

    WRONG_VALUE = "wrong value"
    NOT_DIFFERENTIABLE = "backward cannot be differentiated"
    CUT = "gradient cut from the graph"
    SECOND_BACKWARD = "second backward differs"
    MUTATION = "backward changes its inputs"
    STRIDES = "strided cotangent mishandled"
    FORWARD_MODE = "forward mode disagrees with reverse"
    NAN = "NaN or infinity"
    RAISES = "backward raises"
    UNREPEATABLE = "output is not repeatable"
    REFERENCE = "differs from the reference"

    def __str__(self) -> str:
        return self.value


class Finding(NamedTuple):
    """One fault of one input, parameter or output. Order 0 is the function's own value."""

    fault: Fault
    name: str
    order: int
    detail: str
    cause: str


@dataclass(repr=False)
class GradientReport:
    """The result of `check_gradients`. Print it, or read `ok`, `findings` and `notes`."""

    subject: str
    names: list[str]
    order: int
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For a name and order with no finding: "ok" or "unresolved". What is absent was not checked.
    statuses: dict[tuple[str, int], str] = field(default_factory=dict)
    # The type of each part of the result that may hold numbers, but could not be opened.
    unopened: dict[str, str] = field(default_factory=dict)
    # The trainable tensors that the function uses, but that are neither inputs nor in its modules.
    outside: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def is_unresolved(self) -> bool:
        """Whether some gradient was shown to be neither right nor wrong."""
        return "unresolved" in self.statuses.values()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "FAILED" if not self.ok else "unresolved" if self.is_unresolved else "ok"
        sections = [f"Gradients of {self.subject} up to order {self.order}: {verdict}", self._table()]
        groups: dict[tuple[Fault, int, str], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault((finding.fault, finding.order, finding.cause), []).append(finding)
        sections += map(_describe, groups.values())
        sections += [_wrap(f"Note: {note}", "") for note in self.notes]
        return "\n\n".join(sections)

    def _table(self) -> str:
        orders = range(1, self.order + 1)
        rows = [["", *(f"order {order}" for order in orders)]]
        names = dict.fromkeys([*self.names, *(finding.name for finding in self.findings if finding.order)])
        rows += [[name, *(self._cell(name, order) for order in orders)] for name in names]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _cell(self, name: str, order: int) -> str:
        faults = [each.fault.value for each in self.findings if (each.name, each.order) == (name, order)]
        return "; ".join(dict.fromkeys(faults)) or self.statuses.get((name, order), "-")


def list_unopened(unopened: dict[str, str]) -> str:
    names = [f"{name} ({kind})" for name, kind in unopened.items()]
    rest = len(names) - _MOST_DETAILS
    return ", ".join(names[:_MOST_DETAILS]) + (f" and {rest} more" if rest > 0 else "")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _describe(group: list[Finding]) -> str:
    fault, _, order, _, cause = group[0]
    lines = [f"Order {order}: {fault}" if order else f"Forward pass: {fault}"]
    lines += [_wrap(f"{finding.name}: {finding.detail}", "  ") for finding in group[:_MOST_DETAILS]]
    if len(group) > _MOST_DETAILS:
        lines.append(f"  and {len(group) - _MOST_DETAILS} more")
    return "\n".join([*lines, _wrap(f"Likely cause: {cause}", "  ")])


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
