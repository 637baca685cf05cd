"""Loops in the idioms of public reports: tables that read themselves, rings, branches and early stops."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyorder.bench.census._case import Case, Maker, learnt


def _volatility(small: bool) -> Case:
    def garch(returns: Tensor, floor: Tensor, shock: Tensor, memory: Tensor) -> Tensor:
        variance = torch.zeros_like(returns)
        variance[0] = returns.var()
        for t in range(1, len(returns)):
            variance[t] = floor + shock * returns[t - 1] ** 2 + memory * variance[t - 1].clone()
        return variance

    return Case(garch, (torch.randn(12 if small else 2500), *map(learnt, torch.tensor([0.1, 0.15, 0.8]))))


def _alignment(small: bool) -> Case:
    def soft_dtw(cost: Tensor, softness: float) -> Tensor:
        batch, rows, columns = cost.shape
        best = cost.new_full((batch, rows + 1, columns + 1), math.inf)
        best[:, 0, 0] = 0
        for i in range(1, rows + 1):
            for j in range(1, columns + 1):
                ways = torch.stack((best[:, i - 1, j - 1], best[:, i - 1, j], best[:, i, j - 1]))
                best[:, i, j] = cost[:, i - 1, j - 1] - softness * torch.logsumexp(-ways / softness, 0)
        return best[:, rows, columns]

    return Case(soft_dtw, (learnt(torch.rand((2, 6, 7) if small else (16, 40, 48))), 0.5))


def _flanger(small: bool) -> Case:
    steps, size, period = (20, 5, 7) if small else (8000, 132, 2000)

    def echo(x: Tensor, gain: Tensor, delays: Tensor) -> Tensor:
        ring, head, heard = [torch.zeros_like(x[:, 0]) for _ in range(size)], 0, []
        for t in range(x.shape[1]):
            y = x[:, t] + ring[int((head - delays[t % len(delays)]) % size)]
            ring[head] = gain * y
            head = (head + 1) % size
            heard.append(y)
        return torch.stack(heard, 1)

    delays = (1 + (size - 1) * torch.linspace(0, math.pi, period).sin().abs()).long()
    return Case(echo, (learnt(torch.randn(2, steps)), learnt(torch.tensor(0.4)), delays))


def _wavetable(small: bool) -> Case:
    def one_pole(x: Tensor, poles: Tensor) -> Tensor:
        y, phase, heard = torch.zeros_like(x[:, 0]), 0, []
        for t in range(x.shape[1]):
            y = poles[phase] * y + x[:, t]
            phase = (phase + 1) % len(poles)
            heard.append(y)
        return torch.stack(heard, 1)

    steps, period = (20, 7) if small else (8000, 2000)
    return Case(one_pole, (learnt(torch.randn(2, steps)), learnt(torch.rand(period))))


def _compressor(small: bool) -> Case:
    def envelope(target: Tensor, attack: Tensor, release: Tensor) -> Tensor:
        levels = torch.zeros_like(target)
        level: Any = 0
        for t in range(len(target)):
            if target[t] > level:
                level = attack * level + (1 - attack) * target[t]
            else:
                level = release * level + (1 - release) * target[t]
            levels[t] = level
        return levels

    return Case(envelope, tuple(map(learnt, (torch.rand(14 if small else 4000), *torch.tensor([0.5, 0.9])))))


def _keep_holding(module: nn.Module, inputs: Any, output: Tensor) -> None:
    module.register_buffer("holding", output, persistent=False)


def _hedging(small: bool) -> Case:
    paths, days, width = (3, 11, 4) if small else (1000, 60, 32)

    def hedge(policy: nn.Module, prices: Tensor) -> Tensor:
        _keep_holding(policy, (), prices.new_zeros(paths, 1, 1))
        holdings = []
        for day in range(days - 1):
            years_left = torch.tensor([[days - 1 - day]]).to(prices).expand(paths, 1) / 250
            seen = [prices[:, [day]].log()[..., None], years_left[..., None], policy.get_buffer("holding")]
            holdings.append(policy(torch.cat(seen, -1)))
        holdings.append(holdings[-1])
        return torch.cat(holdings, -2)

    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    policy = nn.Sequential(*layers)
    policy.register_forward_hook(_keep_holding)
    return Case(hedge, (policy, learnt((0.02 * torch.randn(paths, days)).cumsum(1).exp())))


def _transport(small: bool) -> Case:
    shape, blur, tolerance = ((2, 4, 5), 0.2, 1e-6) if small else ((8, 32, 32), 0.02, 1e-4)

    def sinkhorn(cost: Tensor) -> Tensor:
        u, v = torch.zeros_like(cost[:, :, 0]), torch.zeros_like(cost[:, 0, :])
        for _ in range(200):
            before = u
            u = blur * (-math.log(shape[1]) - ((v[:, None, :] - cost) / blur).logsumexp(2))
            v = blur * (-math.log(shape[2]) - ((u[:, :, None] - cost) / blur).logsumexp(1))
            if (u - before).abs().sum(1).mean().item() < tolerance:
                break
        return ((u[:, :, None] + v[:, None, :] - cost) / blur).exp()

    return Case(sinkhorn, (learnt(torch.rand(shape)),))


def _heat(small: bool) -> Case:
    points, steps, every = (7, 13, 4) if small else (300, 1001, 100)

    def solve(u: Tensor, diffusivity: Tensor, grid: Tensor, asked: Tensor) -> Tensor:
        inside, reports = np.arange(1, len(u) - 1), u.new_empty(len(asked), len(u))
        reports[0], reported = u, 1
        for start, end in zip(grid[:-1], grid[1:], strict=True):  # noqa: RUF007
            rate = torch.zeros_like(u)
            rate[inside] = diffusivity * (u[inside - 1] - 2 * u[inside] + u[inside + 1])
            following = u + (end - start) * rate
            while reported < len(asked) and end >= asked[reported]:
                reports[reported] = u + (asked[reported] - start) / (end - start) * (following - u)
                reported += 1
            u = following
        return reports

    grid, u = 0.25 * torch.arange(steps), torch.linspace(0, math.pi, points).sin()
    return Case(solve, (learnt(u), learnt(torch.tensor(1.0)), grid, grid[::every]))


def _euler(field: Any, y: Tensor, times: Tensor) -> Tensor:
    for t in times:
        y = y + 0.01 * field(t, y)
    return y


def _nested_lambdas(small: bool) -> Case:
    times, given = 0.01 * torch.arange(12 if small else 1000), torch.rand(2, 3 if small else 300)
    return Case(
        lambda y, decay: _euler(lambda t, y: t.sin() - decay * y, y, times), tuple(map(learnt, given))
    )


IDIOMS: dict[tuple[str, str], Maker] = {
    ("GARCH", "reads its last output"): _volatility,
    ("soft-DTW", "a nested table"): _alignment,
    ("flanger", "a ring buffer"): _flanger,
    ("swept filter", "a counter that wraps"): _wavetable,
    ("compressor", "a branch on the state"): _compressor,
    ("deep hedging", "a buffer set by a hook"): _hedging,
    ("Sinkhorn", "a break on convergence"): _transport,
    ("heat equation", "an inner while"): _heat,
    ("Euler", "a lambda in a lambda"): _nested_lambdas,
}
