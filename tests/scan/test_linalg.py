"""Small linear algebra in a step, against the plain loop."""

import pytest
import torch
from support.per_row import assert_use_matches_loop
from support.steps import assert_matches_loop, loop, randn
from torch import linalg

import anyorder
from anyorder._ir.limits import LARGEST_FACTORED_MATRIX


def regular(a):
    """Far from singular, and in need of pivoting."""
    return a + a.shape[-1] * torch.eye(a.shape[-1], dtype=a.dtype).roll(1, 0)


def heavy(a):
    return a + a.shape[-1] * torch.eye(a.shape[-1], dtype=a.dtype)


def positive(a):
    return heavy(a @ a.mT)


# Each takes (3, N, N) matrices, and an (N, N) weight.
USES = {
    "solve": lambda a, w: linalg.solve(regular(a), a[..., :2]),
    "solve, vectors": lambda a, w: (linalg.solve(regular(a), a[..., 0]), linalg.solve(regular(a), w[0])),
    "solve, from the right": lambda a, w: linalg.solve(regular(a), a[:, :2], left=False),
    "solve, broadcast": lambda a, w: linalg.solve(regular(a)[:, None], torch.stack([w, w.T])),
    "solve, a weight": lambda a, w: linalg.solve(regular(w), a),
    "solve, rows as columns": lambda a, w: linalg.solve(regular(w), a[:, 0].T).T,
    "solve_ex": lambda a, w: tuple(linalg.solve_ex(regular(a), a)),
    "inv": lambda a, w: (linalg.inv(regular(a)), regular(a).inverse(), *linalg.inv_ex(regular(a))),
    "lower": lambda a, w: linalg.solve_triangular(heavy(a), w, upper=False),
    "upper, from the right": lambda a, w: linalg.solve_triangular(heavy(a), a[:, :2], upper=True, left=False),
    "unitriangular": lambda a, w: linalg.solve_triangular(w, a, upper=True, unitriangular=True),
    "cholesky": lambda a, w: linalg.cholesky(positive(a)),
    "cholesky, one triangle": lambda a, w: (linalg.cholesky(heavy(a)), linalg.cholesky(heavy(a), upper=True)),
    "cholesky_ex": lambda a, w: tuple(linalg.cholesky_ex(positive(a))),
    "cholesky_solve": lambda a, w: torch.cholesky_solve(a, linalg.cholesky(positive(a))),
    "cholesky_solve, upper": lambda a, w: torch.cholesky_solve(w, heavy(a).triu(), upper=True),
    "cholesky_inverse": lambda a, w: torch.cholesky_inverse(linalg.cholesky(positive(a))),
    "logdet": lambda a, w: (positive(a).logdet(), *linalg.slogdet(regular(a)), *regular(a).slogdet()),
    "det": lambda a, w: (linalg.det(regular(a) / len(w)), (heavy(a) / len(w)).det()),
}


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize("name", USES)
def test_matches_the_loop_to_second_order(name, size):
    assert_use_matches_loop(USES[name], (size, size), (size, size))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 2), (torch.float64, 7)])
@pytest.mark.parametrize("name", ["solve", "cholesky_solve", "det"])
def test_as_a_kernel(name, dtype, size):
    assert_use_matches_loop(USES[name], (size, size), (size, size), backend="cpu", dtype=dtype)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("use", [torch.cholesky_inverse, lambda x, upper: x.cholesky_solve(x, upper)])
def test_the_unread_triangle_of_a_factor_gets_pytorchs_gradient(use, upper):
    factors = heavy(torch.rand(2, 4, 3, 3, dtype=torch.float64))
    factors = (factors.triu() if upper else factors.tril()).requires_grad_()
    assert_matches_loop(lambda h, x: (h, use(x, upper)), torch.zeros(4), factors, backend="eager")


def one_singular():
    matrices = heavy(torch.rand(3, 4, 2, 2, dtype=torch.float64))
    matrices[1, 2] = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    return matrices


@pytest.mark.parametrize(
    "use",
    [
        linalg.inv,
        linalg.cholesky,
        torch.cholesky_inverse,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.solve(torch.ones(2, 2, dtype=a.dtype), a),
    ],
)
def test_a_matrix_that_does_not_suit_raises_what_the_loop_raises(use):
    errors = []
    for run in (loop, anyorder.scan):
        with pytest.raises(linalg.LinAlgError) as caught:
            run(lambda h, a: (h, use(a)), torch.zeros(4), one_singular())
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("use", [linalg.det, lambda a: linalg.cholesky_ex(a).info])
def test_where_pytorch_has_an_answer_for_a_singular_matrix_the_loop_gives_it(use):
    matrices = one_singular().requires_grad_()
    with pytest.warns(anyorder.FallbackWarning, match="zero|definite"):
        assert_matches_loop(lambda h, a: (h, use(a)), torch.zeros(4), matrices, backend=None, order=1)


def test_a_singular_matrix_in_the_padding_is_not_seen():
    matrices, lengths = one_singular(), [3, 3, 1, 2]
    with anyorder.backend("cpu"):
        _, ys = anyorder.scan(lambda h, a: (h, a.inverse()), torch.zeros(4), matrices, lengths=lengths)
    torch.testing.assert_close(ys[:, 0], matrices[:, 0].inverse())


def test_a_large_matrix_is_left_to_pytorch_unless_it_is_a_weight():
    size = LARGEST_FACTORED_MATRIX + 1
    assert_use_matches_loop(lambda h, w: linalg.solve(regular(w), h.T).T, (size,), (size, size))
    with pytest.warns(anyorder.FallbackWarning, match=f"matrix of size {size}"):
        assert_matches_loop(
            lambda a, _: (heavy(a).inverse(), None), randn(2, size, size), None, steps=2, backend=None
        )
