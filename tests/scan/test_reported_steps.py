"""Small forms of steps that people have asked other libraries for."""

import pytest
import torch
import torch.nn.functional as F
from support.nesting import fused
from support.steps import assert_matches_loop, randn

import anyorder


@pytest.mark.scan_only
def test_states_that_no_path_reaches_leave_the_gradient_finite():
    """A left-to-right chain of three states. After three steps, three paths end in the last."""

    def step(alpha, score):
        moved = F.pad(alpha[:, :-1], (1, 0), value=-torch.inf)
        return torch.stack([alpha, moved]).logsumexp(0) + score, None

    scores = torch.zeros(3, 1, 3, requires_grad=True)
    final, _ = fused(anyorder.scan, step, torch.tensor([[0.0, -torch.inf, -torch.inf]]), scores)
    (shares,) = torch.autograd.grad(final[0, 2], scores)
    torch.testing.assert_close(3 * shares[:, 0], torch.tensor([[1.0, 2, 0], [0, 2, 1], [0, 0, 3]]))


def test_a_covariance_filtered_with_constants_written_in_the_step():
    def step(covariance, x):
        covariance = covariance + torch.tensor([[0.5, 0.2], [0.2, 0.4]])
        gain = torch.linalg.solve(covariance + torch.eye(2), covariance).mT
        return covariance - gain @ covariance, (gain @ x[..., None])[..., 0]

    assert_matches_loop(step, torch.eye(2).double().repeat(3, 1, 1).requires_grad_(), randn(4, 3, 2))


def test_back_pointers_followed_from_the_end():
    def step(tag, pointers):
        return pointers.gather(1, tag[:, None])[:, 0], tag

    assert_matches_loop(step, torch.tensor([1, 3]), torch.randint(4, (6, 2, 4)), reverse=True, order=0)


@pytest.mark.parametrize("smooth", [torch.atan, torch.sigmoid])
def test_a_spike_with_a_straight_through_gradient(smooth):
    def step(v, x):
        v = 0.8 * v + x
        spike = smooth(v - 1) + ((v > 1).to(v.dtype) - smooth(v - 1)).detach()
        return v - spike.detach(), spike

    assert_matches_loop(step, randn(2, 5), randn(6, 2, 5))


@pytest.mark.scan_only
def test_a_table_read_at_each_rows_own_counter():
    table = randn(7, 4)

    def step(state, x):
        t, h = state
        return (t + 1, (h * table[t] + x).tanh()), h

    assert_matches_loop(step, (torch.tensor([0, 2]), randn(2, 4)), randn(5, 2, 4), [table])
