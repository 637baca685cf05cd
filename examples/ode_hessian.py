"""Fits a predator-prey model with `torchdiffeq`, and takes standard errors from the likelihood's Hessian.

The solver is the package's own Runge-Kutta loop, unchanged, under one `anyorder.fuse`. Install `torchdiffeq`
to run this. The data are the Hudson's Bay Company's hare and lynx pelts of 1900 to 1920, in thousands.
"""

import time

import torch
from torch.autograd.functional import hessian, jacobian
from torchdiffeq import odeint

import anyorder

HARES = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1]
HARES += [40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNXES = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4]
LYNXES += [8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
LOG_PELTS = torch.tensor([HARES, LYNXES], dtype=torch.float64).T.log()
STEPS_A_YEAR = 12
TIMES = torch.arange((len(HARES) - 1) * STEPS_A_YEAR + 1, dtype=torch.float64) / STEPS_A_YEAR
GUESSES = {
    "hare births": 0.5,
    "lynx deaths": 0.9,
    "hares eaten": 0.025,
    "lynxes fed": 0.025,
    "hares in 1900": 30.0,
    "lynxes in 1900": 5.0,
}
SIGNS = torch.tensor([1.0, -1.0], dtype=torch.float64)


def loss(log_parameters):
    """The negative log-likelihood of the Lotka-Volterra model, with log-normal noise of the best scale."""
    rates, meetings, start = log_parameters.exp().view(3, 2)

    def slope(t, animals):
        return SIGNS * animals * (rates - meetings * animals.flip(0))

    path = odeint(slope, start, TIMES, method="rk4")[::STEPS_A_YEAR]
    return LOG_PELTS.numel() / 2 * (path.log() - LOG_PELTS).square().mean().log()


def fit(loss, point):
    """Newton's method. Far from the minimum, it turns negative curvature round and shortens its steps."""
    for _ in range(50):
        gradient = jacobian(loss, point)
        if gradient.norm() < 1e-5:
            return point
        curvatures, axes = torch.linalg.eigh(hessian(loss, point))
        step = axes @ (gradient @ axes / curvatures.abs())
        point = point - step / max(1, 10 * step.abs().max())
    raise RuntimeError("Newton's method did not converge")


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def main():
    fused_loss = anyorder.fuse(loss)  # The only line that knows of anyorder.
    best, fit_time = timed(fit, fused_loss, torch.tensor([*GUESSES.values()], dtype=torch.float64).log())
    found, fused_time = timed(hessian, fused_loss, best)
    expected, plain_time = timed(hessian, loss, best)
    torch.testing.assert_close(found, expected)

    for name, value, error in zip(GUESSES, best.exp(), found.inverse().diagonal().sqrt(), strict=True):
        print(f"{name:>15}: {value:.3g} ± {error:.0%}")
    print(f"The whole fit took {fit_time:.1f} s, with compiling included.")
    print(
        f"One Hessian takes {1e3 * fused_time:.0f} ms fused and {1e3 * plain_time:.0f} ms unfused:", end=" "
    )
    print(f"{plain_time / fused_time:.1f} times faster.")
    assert {launch.order for launch in anyorder.explain(hessian, fused_loss, best).launches} == {0, 1, 2}


if __name__ == "__main__":
    main()
