"""Keeps every complex term of a step the join of two real ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder._lowering.operators import PART
from anyorder._lowering.tape import Spec, mapped

if TYPE_CHECKING:
    from anyorder._lowering.terms import Term, Terms

aten = torch.ops.aten

JOIN = aten.complex.default
# These do the same to each part. Views are among them, and all that `terms` itself applies.
ON_EACH_PART = {
    *(aten.view.default, aten.permute.default, aten.slice.Tensor, aten.slice_scatter.default),
    *(aten.expand.default, aten.clone.default, aten.detach.default, torch.ops.anyorder.with_history.default),
}


def join(terms: Terms, real: Term, imaginary: Term) -> Term:
    return terms.apply(JOIN, {"x": real, "imag": imaginary}, [Spec(real.shape, real.dtype.to_complex())])[0]


def parts_of(terms: Terms, term: Term) -> list[Term]:
    """A real term is its only part."""
    if not term.dtype.is_complex:
        return [term]
    spec = Spec(term.shape, term.dtype.to_real())
    return [terms.apply(PART, {"x": term, "index": index}, [spec])[0] for index in range(2)]


def on_parts(terms: Terms, op: Any, arguments: dict[str, Any], specs: Sequence[Spec | Term]) -> Term | None:
    """The op's result, if it can be had from real terms alone."""
    if op is PART:
        made = arguments["x"].application
        return made.operands[arguments["index"]] if made is not None and made.op is JOIN else None
    if op not in ON_EACH_PART or not specs[0].dtype.is_complex:
        return None

    def part(index: int) -> Term:
        given = {
            name: mapped(value, type(arguments["x"]), lambda term: parts_of(terms, term)[index])
            for name, value in arguments.items()
        }
        return terms.apply(op, given, [Spec(specs[0].shape, specs[0].dtype.to_real())])[0]

    return join(terms, part(0), part(1))


def split(tensor: Tensor) -> Sequence[Tensor]:
    """For a launch. Its gradient is then put together in one pass."""
    return torch.view_as_real(tensor.resolve_conj()).unbind(-1)


def rejoined(results: Sequence[Tensor], are_complex: Sequence[bool]) -> list[Tensor]:
    parts = iter(results)
    return [torch.complex(next(parts), next(parts)) if flag else next(parts) for flag in are_complex]
