"""Solves, Cholesky factors and determinants of small matrices. Their decompositions make the checks."""

import torch

from anyorder._ir.graph import Value
from anyorder._ir.limits import LARGEST_FACTORED_MATRIX
from anyorder._ir.ops import Form, Op
from anyorder._lowering.axes import Labels, on_last
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.rules.products import matmul
from anyorder._lowering.table import rule
from anyorder._lowering.terms import Application, Term

# A kernel factors a matrix again for each row and step. Past this size, a weight is inverted once instead.
_LARGEST_REFACTORED_WEIGHT = 6


def _small(site: Site, matrix: Operand) -> Value:
    size = matrix.shape[-1]
    if size > LARGEST_FACTORED_MATRIX:
        raise Unfusable(
            f"calls {site.application.name} on a matrix of size {size}, and PyTorch's own routine is faster "
            f"past {LARGEST_FACTORED_MATRIX}",
            "work on smaller blocks, or on a matrix that is the same at each step",
        )
    return matrix.value


def _solved(application: Application) -> list[Labels]:
    matrix, target, solution = on_last(2, 2, 2)(application)
    return [matrix, [*target[:-1], "column"], [*solution[:-1], "column"]]


@rule("solve_system", axes=_solved, lazy=True, costly=True)
def solve(site: Site, x: Operand, target: Operand, form: int) -> Value:
    largest = _LARGEST_REFACTORED_WEIGHT if form == Form.GENERAL else LARGEST_FACTORED_MATRIX
    if x.is_weight and x.shape[-1] > largest:
        return matmul(site, _inverted(site, x), target)
    matrix = _small(site, x).broadcast(site.shape[:-2] + x.shape[-2:])
    return matrix.solve(target.value.broadcast(site.shape), form)


def _inverted(site: Site, weight: Operand) -> Operand:
    term, arguments = weight.term, {"x": weight.term, "check_errors": False}
    inversion = Application(
        torch.ops.aten.linalg_inv_ex.default, arguments, site.application.entry, "", [term]
    )
    return weight._replace(term=Term(term.shape, term.dtype, True, inversion))


@rule("lower_factor", axes=on_last(2, 2), lazy=True, costly=True)
def cholesky(site: Site, x: Operand) -> Value:
    return site.graph.add(Op.CHOLESKY, [_small(site, x)])


@rule("linalg_slogdet.default", axes=on_last(2, 0, 0), lazy=True, costly=True)
def slogdet(site: Site, x: Operand) -> list[Value]:
    return [site.graph.add(op, [_small(site, x)]) for op in (Op.DETSIGN, Op.LOGDET)]
