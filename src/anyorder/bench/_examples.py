"""The example recurrences at realistic sizes, with the weights and data that every contender shares."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from anyorder.bench.recurrences import (
    biquad,
    conv_gru,
    crf,
    decoder,
    delta_rule,
    kalman,
    lru,
    mamba,
    neural_ode,
    pendulums,
    river,
    spiking,
)


class Example(NamedTuple):
    model: Callable[..., nn.Module]
    sizes: dict[str, int]
    shape: tuple[int, ...]
    draw: Callable[[tuple[int, ...]], Tensor] = torch.randn

    def build(self) -> tuple[nn.Module, Tensor]:
        """The same model and input in every process."""
        torch.manual_seed(0)
        return self.model(**self.sizes), self.draw(self.shape)

    def __str__(self) -> str:
        sizes = [f"{name} {size:,}" for name, size in self.sizes.items()]
        return ", ".join([" × ".join(f"{size:,}" for size in self.shape), *sizes])


def _spike_trains(shape: tuple[int, ...]) -> Tensor:
    return torch.bernoulli(torch.full(shape, 0.2))


def _weather(shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape) * torch.tensor([8, 30, 3]) - torch.tensor([0, 10, 0])


EXAMPLES = {
    "mamba": Example(mamba.SelectiveScan, {"channels": 256, "states": 16, "rank": 8}, (256, 4, 256)),
    "delta-rule": Example(delta_rule.GatedDeltaRule, {"width": 256, "heads": 4}, (256, 4, 256)),
    "spiking": Example(spiking.SpikingLayer, {"inputs": 128, "neurons": 128}, (100, 32, 128), _spike_trains),
    "kalman": Example(kalman.KalmanFilter, {"states": 4, "observed": 2}, (200, 32, 2)),
    "river": Example(river.BucketModel, {"basins": 100}, (730, 100, 3), _weather),
    "biquad": Example(biquad.Biquad, {}, (4096, 16)),
    "conv-gru": Example(conv_gru.ConvGRU, {"channels": 16, "hidden": 32}, (10, 4, 16, 32, 32)),
    "decoder": Example(decoder.GreedyDecoder, {"words": 2000, "width": 256, "steps": 30}, (32, 40, 256)),
    "lru": Example(lru.LRU, {"width": 64, "states": 128}, (1024, 8, 64)),
    "neural-ode": Example(neural_ode.NeuralODE, {"width": 8, "hidden": 64, "steps": 100}, (64, 8)),
    "crf": Example(crf.CRF, {"tags": 17}, (100, 32, 17)),
    "pendulums": Example(pendulums.Pendulums, {"count": 8}, (1000, 32, 8)),
}


def as_plain_loop(model: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Calls an example with a Python loop in the place of `anyorder.scan`."""
    with mock.patch("anyorder.scan", plain_scan):
        return model(x)


def plain_scan(
    step: Callable[[Any, Any], Any], carry: Any, xs: Any = None, steps: int = 0
) -> tuple[Any, Any]:
    """Iterating unbinds a tensor. The backward of `xs[t]` would take time that grows as the square of T."""
    ys = []
    for x in [None] * steps if xs is None else zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else torch.stack(ys)
