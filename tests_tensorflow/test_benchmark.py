import numpy as np

from anyorder.bench._problems import Problem, Shape
from anyorder.bench._tensorflow_jobs import penalty_step
from anyorder.bench._torch_jobs import our_step


def test_both_sides_of_the_benchmark_compute_pytorch_s_penalty_step():
    problem = Problem("SRU", Shape.parse("4,3,5"), "penalty")
    expected = {name.rpartition(".")[2]: gradient for name, gradient in our_step(problem)().items()}
    for ours in (True, False):
        found = penalty_step(problem, ours)()
        assert found.keys() == expected.keys()
        for name, gradient in expected.items():
            np.testing.assert_allclose(found[name], gradient, atol=1e-5 * gradient.abs().max().item())
