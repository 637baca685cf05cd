"""The two networks and their training. Inside, series are time-major: (T, B, F)."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn

import anyorder
import anyorder.nn

_BATCH = 64
CRITIC_STEPS = 5
_WIDTH, _LAYERS = 32, 2
# Noise that is the same at every step sets a series' overall form, which fresh noise alone learns slowly.
_SERIES_NOISE, _STEP_NOISE = 8, 2
_RATE, _BETAS = 1e-2, (0.5, 0.9)
_PENALTY_WEIGHT = 1.0
# The networks are told the step as a one-hot vector. In longer series, neighbouring steps share one.
_MOST_POSITIONS = 48


class Network(nn.Module):
    """(T, B, inputs) → (T, B, outputs): an SRU that is also told the step, and a linear map."""

    def __init__(self, make_sru: Callable[..., nn.Module], steps: int, inputs: int, outputs: int) -> None:
        super().__init__()
        count = min(steps, _MOST_POSITIONS)
        self.positions = torch.eye(count)[torch.arange(steps) * count // steps].unsqueeze(1)
        self.sru = make_sru(inputs + count, _WIDTH, num_layers=_LAYERS)
        self.head = nn.Linear(_WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        hidden, _ = self.sru(torch.cat([x, self.positions.expand(-1, x.shape[1], -1)], dim=-1))
        output: Tensor = self.head(hidden)
        return output


class Gan:
    """A WGAN-GP on series of shape (N, T, F). In a process group, the ranks share each batch."""

    def __init__(
        self, series: Tensor, rounds: int, seed: int, make_sru: Callable[..., nn.Module] = anyorder.nn.SRU
    ) -> None:
        _, steps, features = series.shape
        self._mean, self._spread = series.mean(0), series.std(0)
        standardised = (series - self._mean) / self._spread.where(self._spread > 0, 1)
        self._data = standardised.float().transpose(0, 1).contiguous()

        torch.manual_seed(seed)
        self.generator = Network(make_sru, steps, _SERIES_NOISE + _STEP_NOISE, features)
        # The critic scores each step, and a series' score is their sum.
        self.critic = Network(make_sru, steps, features, 1)
        self._shared_generator, self._shared_critic = (
            _across_ranks(self.generator),
            _across_ranks(self.critic),
        )
        self._generator_optimiser, self._critic_optimiser = optimisers = [
            torch.optim.Adam(network.parameters(), _RATE, _BETAS, fused=True)
            for network in (self.generator, self.critic)
        ]
        self._schedules = [
            torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, rounds) for optimiser in optimisers
        ]

        rank, ranks = place_in_group()
        self._batch = max(_BATCH // ranks, 1)
        self._random = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + rank)

    def train_round(self) -> None:
        for _ in range(CRITIC_STEPS):
            self.critic_step()
        self._generator_step()
        for schedule in self._schedules:
            schedule.step()

    def critic_step(self) -> None:
        real = self._data[:, torch.randint(self._data.shape[1], (self._batch,), generator=self._random)]
        with torch.no_grad():
            fake = self.generator(self._noise(self._batch, self._random))
        real_score, fake_score = self._shared_critic(torch.cat([real, fake], dim=1)).sum(0).chunk(2)
        penalty = anyorder.gradient_penalty(self.critic, real, fake, batch_dim=1, generator=self._random)
        _descend(self._critic_optimiser, (fake_score - real_score).mean() + _PENALTY_WEIGHT * penalty)

    def sample(self, count: int) -> Tensor:
        """Series in the data's own units, from the same noise at every call."""
        with torch.no_grad():
            fake: Tensor = self.generator(self._noise(count, torch.Generator().manual_seed(0)))
        return self._mean + self._spread * fake.transpose(0, 1)

    def _generator_step(self) -> None:
        self.critic.requires_grad_(False)
        fake = self._shared_generator(self._noise(self._batch, self._random))
        _descend(self._generator_optimiser, -self.critic(fake).sum(0).mean())
        self.critic.requires_grad_(True)

    def _noise(self, count: int, random: torch.Generator) -> Tensor:
        steps = len(self._data)
        lasting = torch.randn(count, _SERIES_NOISE, generator=random).expand(steps, -1, -1)
        return torch.cat([lasting, torch.randn(steps, count, _STEP_NOISE, generator=random)], dim=-1)


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def place_in_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (distributed.get_rank(), distributed.get_world_size()) if in_process_group() else (0, 1)


def _across_ranks(network: nn.Module) -> nn.Module:
    """A backward pass through the result averages all the network's gradients, the penalty's among them."""
    return nn.parallel.DistributedDataParallel(network) if in_process_group() else network


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
