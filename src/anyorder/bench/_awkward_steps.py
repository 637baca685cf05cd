"""Steps that are hard for a compiler to win on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder.bench._problems import Shape

Pair = tuple[Tensor, Tensor]


class Model(NamedTuple):
    step: Callable[[Any, Any], tuple[Any, Tensor]]
    start: Any
    x: Tensor
    weights: dict[str, Tensor]


def top_k(shape: Shape) -> Model:
    def step(h: Tensor, x: Tensor) -> Pair:
        scores = 0.5 * h + x
        best = scores.topk(min(8, shape.hidden)).values
        return scores - best.mean(-1, keepdim=True), best

    return _of_vectors(step, shape)


def scattering(shape: Shape) -> Model:
    places = torch.randint(shape.hidden, (shape.batch, shape.hidden))

    def step(h: Tensor, x: Tensor) -> Pair:
        h = x.scatter_add(1, places, 0.5 * h)
        return h, h

    return _of_vectors(step, shape)


def sorting(shape: Shape) -> Model:
    def step(h: Tensor, x: Tensor) -> Pair:
        h = (0.5 * h + x).sort(stable=True).values  # Ties would otherwise send gradients either way.
        return h, h

    return _of_vectors(step, shape)


def with_vocabulary(shape: Shape) -> Model:
    vocabulary = {f"word {number}": number for number in range(50_000)}
    w = _matrix(shape)

    def step(h: Tensor, x: Tensor) -> Pair:
        h = torch.tanh(x + h @ w + vocabulary["word 1"])
        return h, h

    return _of_vectors(step, shape, w=w)


def counting(shape: Shape) -> Model:
    """It has an effect, so it runs as the plain loop."""
    w, counts = _matrix(shape), {"steps": 0}

    def step(h: Tensor, x: Tensor) -> Pair:
        counts["steps"] += 1
        h = torch.tanh(x + h @ w)
        return h, h

    return _of_vectors(step, shape, w=w)


def row_products(shape: Shape) -> Model:
    steps, batch, width, _ = shape

    def step(state: Tensor, x: Tensor) -> Pair:
        state = torch.tanh(state @ x)
        return state, state

    x = torch.randn(steps, batch, width, width) / width**0.5
    return Model(step, torch.randn(batch, width, width), x, {})


def heads(shape: Shape, count: int = 12) -> Model:
    steps, batch, width, _ = shape

    def step(memory: Tensor, x: Tensor) -> Pair:
        q, k, v = x.unbind(1)
        memory = 0.95 * memory
        error = 0.5 * (v - torch.einsum("bhk,bhkv->bhv", k, memory))
        memory = memory + k[..., :, None] * error[..., None, :]
        return memory, torch.einsum("bhk,bhkv->bhv", q, memory)

    x = F.normalize(torch.randn(steps, batch, 3, count, width), dim=-1)
    return Model(step, torch.zeros(batch, count, width, width), x, {})


def scalar_carries(shape: Shape) -> Model:
    def step(carries: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        carries = [torch.tanh(0.9 * h + own) for h, own in zip(carries, x.unbind(1), strict=True)]
        return carries, torch.stack(carries, 1)

    return Model(step, [torch.zeros(shape.batch) for _ in range(shape.hidden)], torch.randn(shape[:3]), {})


def one_carry(shape: Shape) -> Model:
    def step(h: Tensor, x: Tensor) -> Pair:
        h = torch.tanh(0.9 * h + x)
        return h, h

    return _of_vectors(step, shape)


def _matrix(shape: Shape) -> Tensor:
    return (torch.randn(shape.hidden, shape.hidden) / shape.hidden).requires_grad_()


def _of_vectors(step: Callable[[Tensor, Tensor], Pair], shape: Shape, **weights: Tensor) -> Model:
    return Model(step, torch.zeros(shape[1:3]), torch.randn(shape[:3]), weights)
