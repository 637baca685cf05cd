"""Linear algebra as solves, Cholesky factors and log-determinants. An unfit matrix fails a check."""

import torch
from torch import Tensor

from anyorder._ir.ops import Form
from anyorder._lowering.operators import lower_factor, solve_system
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition


def _check_matrices(square: Tensor, *others: Tensor) -> None:
    if any(x.ndim < 2 or x.dtype != square.dtype for x in (square, *others)):
        raise ValueError("expected matrices of one dtype")
    if square.shape[-1] != square.shape[-2]:
        raise ValueError("the matrix is not square")


def _gaps(matrix: Tensor) -> Tensor:
    """How far each element is below the diagonal."""
    positions = torch.arange(matrix.shape[-1])
    return positions[:, None] - positions


def _identity(matrix: Tensor) -> Tensor:
    return (_gaps(matrix) == 0).to(matrix.dtype)


def _no_errors(matrix: Tensor) -> Tensor:
    """The `info` of an `_ex` function. Where it would be anything else, a check has failed."""
    return torch.zeros_like(matrix[..., 0, 0], dtype=torch.int32)


@decomposition("linalg_solve.default")
def solve(matrix: Tensor, target: Tensor, left: bool = True) -> Tensor:
    is_vector = target.ndim == 1 or target.shape == matrix.shape[:-1]
    if is_vector and not left:
        raise ValueError("a vector cannot be solved for from the right")
    target = target.unsqueeze(-1) if is_vector else target
    _check_matrices(matrix, target)
    matrix, target = (matrix, target) if left else (matrix.mT, target.mT)
    require(torch.linalg.slogdet(matrix)[0] != 0, "a matrix is singular")
    solution = solve_system(matrix, target, Form.GENERAL)
    return solution.squeeze(-1) if is_vector else solution if left else solution.mT


@decomposition("linalg_solve_ex.default")
def solve_ex(
    matrix: Tensor, target: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    return solve(matrix, target, left), _no_errors(matrix)


@decomposition("linalg_inv_ex.default")
def inverse_ex(matrix: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return inverse(matrix), _no_errors(matrix)


@decomposition("linalg_inv.default")
def inverse(matrix: Tensor) -> Tensor:
    _check_matrices(matrix)
    return solve(matrix, _identity(matrix).expand(matrix.shape))


@decomposition("linalg_solve_triangular.default")
def solve_triangular(
    matrix: Tensor, target: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    _check_matrices(matrix, target)
    if not left:
        return solve_triangular(matrix.mT, target.mT, not upper, True, unitriangular).mT
    is_read = (-_gaps(matrix) if upper else _gaps(matrix)) >= int(unitriangular)
    triangle = matrix.where(is_read, _identity(matrix))
    return solve_system(triangle, target, Form.UPPER if upper else Form.LOWER)


@decomposition("linalg_cholesky.default", "cholesky.default")
def cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    _check_matrices(matrix)
    factor = lower_factor(matrix.mT if upper else matrix)
    require(factor == factor, "a matrix is not positive definite")
    return factor.mT if upper else factor


@decomposition("linalg_cholesky_ex.default")
def cholesky_ex(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return cholesky(matrix, upper), _no_errors(matrix)


@decomposition("cholesky_solve.default")
def cholesky_solve(target: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    _check_matrices(factor, target)
    factor = factor.mT if upper else factor
    # PyTorch's value reads one triangle, and its derivatives read both.
    require((_gaps(factor) >= 0) | (factor == 0), "a Cholesky factor is not triangular")
    return solve_system(factor.mT, solve_system(factor, target, Form.LOWER), Form.UPPER)


@decomposition("cholesky_inverse.default")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _check_matrices(factor)
    require(factor.diagonal(0, -2, -1) != 0, "a matrix is singular")
    return cholesky_solve(_identity(factor), factor, upper)


@decomposition("linalg_det.default")
def determinant(matrix: Tensor) -> Tensor:
    sign: Tensor
    sign, logarithm = torch.linalg.slogdet(matrix)
    require(sign != 0, "a determinant is zero, where its derivatives need another formula")
    return sign * torch.exp(logarithm)
