"""A Kalman filter, and the likelihood that it gives to its observations."""

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

import anyorder


class KalmanFilter(nn.Module):
    def __init__(self, states: int, observed: int) -> None:
        super().__init__()
        self.transition = nn.Parameter(0.9 * nn.init.orthogonal_(torch.empty(states, states)))
        self.observation = nn.Parameter(torch.randn(observed, states) / states**0.5)
        self.log_process_noise = nn.Parameter(torch.full((states,), -1.0))
        self.log_sensor_noise = nn.Parameter(torch.zeros(observed))

    def forward(self, observations: Tensor) -> Tensor:
        """(T, B, observed) to the (T, B) log-density of each, given those before it."""
        A, H = self.transition, self.observation
        Q, R = self.log_process_noise.exp().diag(), self.log_sensor_noise.exp().diag()

        def step(belief: tuple[Tensor, Tensor], y: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
            mean, P = belief
            mean, P = mean @ A.T, A @ P @ A.T + Q
            predicted, S = mean @ H.T, H @ P @ H.T + R
            gain = torch.linalg.solve(S, H @ P).mT
            mean = mean + (gain @ (y - predicted)[..., None])[..., 0]
            P = P - gain @ S @ gain.mT
            forecast = MultivariateNormal(predicted, scale_tril=torch.linalg.cholesky(S))
            return (mean, (P + P.mT) / 2), forecast.log_prob(y)

        mean = observations.new_zeros(observations.shape[1], len(A))
        prior = mean, torch.ones_like(mean).diag_embed()
        likelihood: Tensor = anyorder.scan(step, prior, observations)[1]
        return likelihood
