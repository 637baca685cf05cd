"""The memory of the Differentiable Neural Computer (Graves et al., 2016), as one step in ordinary PyTorch.

The compiler knows nothing about it. To make a memory of your own, copy this file, take `allocation_weights`
from `anyorder`, and call `access` in the step of an `anyorder.scan`.

There are B rows in the batch, N slots of width W, and R read heads.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder._functional.linear import allocation_weights

# Inside both roots of the cosine, so that all its derivatives are finite at an empty slot or a zero key.
EPSILON = 1e-6


class DNCState(NamedTuple):
    """All that a `DNC` carries from step to step, for B rows, N slots of width W and R read heads.

    Attributes:
        controller: (B, hidden_size) tensors: (h, c) for an LSTM, (h,) for a GRU, and () otherwise.
        memory: (B, N, W).
        usage: (B, N), from 0 for a free slot to 1.
        precedence: (B, N): how far each slot was the last one written.
        links: (B, N, N): `links[:, i, j]` is how far slot i was written right after slot j.
        write_weights: (B, N), of the last step.
        read_weights: (B, R, N), of the last step.
        read_vectors: (B, R, W), which the controller sees at the next step.
    """

    controller: tuple[Tensor, ...]
    memory: Tensor
    usage: Tensor
    precedence: Tensor
    links: Tensor
    write_weights: Tensor
    read_weights: Tensor
    read_vectors: Tensor

    def detach(self) -> "DNCState":
        """The same values with no history, for truncated backpropagation."""
        return DNCState(tuple([h.detach() for h in self.controller]), *[part.detach() for part in self[1:]])


class Interface(NamedTuple):
    """What the controller asks of the memory at one step. The shapes are those after `parse_interface`."""

    read_keys: Tensor  # (B, R, W)
    read_strengths: Tensor  # (B, R, 1)
    write_key: Tensor  # (B, 1, W)
    write_strength: Tensor  # (B, 1, 1)
    erase_vector: Tensor  # (B, 1, W)
    write_vector: Tensor  # (B, 1, W)
    free_gates: Tensor  # (B, R, 1)
    allocation_gate: Tensor  # (B, 1)
    write_gate: Tensor  # (B, 1)
    read_modes: Tensor  # (B, R, 3): backward, by content, forward


def interface_sizes(heads: int, width: int) -> list[int]:
    """How many numbers each field of `Interface` takes."""
    return [heads * width, heads, width, 1, width, width, heads, 1, 1, 3 * heads]


def parse_interface(vector: Tensor, heads: int, width: int) -> Interface:
    raw = Interface(*vector.split(interface_sizes(heads, width), -1))
    return Interface(
        read_keys=raw.read_keys.unflatten(1, (heads, width)),
        read_strengths=1 + F.softplus(raw.read_strengths).unsqueeze(2),
        write_key=raw.write_key.unsqueeze(1),
        write_strength=1 + F.softplus(raw.write_strength).unsqueeze(2),
        erase_vector=raw.erase_vector.sigmoid().unsqueeze(1),
        write_vector=raw.write_vector.unsqueeze(1),
        free_gates=raw.free_gates.sigmoid().unsqueeze(2),
        allocation_gate=raw.allocation_gate.sigmoid(),
        write_gate=raw.write_gate.sigmoid(),
        read_modes=raw.read_modes.unflatten(1, (heads, 3)).softmax(2),
    )


def content_weights(memory: Tensor, keys: Tensor, strengths: Tensor) -> Tensor:
    """For each of (B, heads, W) keys, a softmax over the slots of strength times cosine."""
    norms = _norm(keys).unsqueeze(2) * _norm(memory).unsqueeze(1)
    return (strengths * (keys @ memory.mT) / (norms + EPSILON)).softmax(2)


def _norm(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(2) + EPSILON).sqrt()


def access(old: DNCState, ask: Interface) -> DNCState:
    """One write, and then one read by each head. The controller's state is passed on as it is."""
    retention = (1 - ask.free_gates * old.read_weights).prod(1)
    usage = (old.usage + (1 - old.usage) * old.write_weights) * retention

    similar = content_weights(old.memory, ask.write_key, ask.write_strength).squeeze(1)
    write_weights = ask.write_gate * torch.lerp(similar, allocation_weights(usage), ask.allocation_gate)
    write_i, write_j = write_weights.unsqueeze(2), write_weights.unsqueeze(1)
    memory = old.memory * (1 - write_i * ask.erase_vector) + write_i * ask.write_vector

    links = (1 - write_i - write_j) * old.links + write_i * old.precedence.unsqueeze(1)
    links = links.tril(-1) + links.triu(1)  # No slot follows itself.
    precedence = (1 - write_weights.sum(1, keepdim=True)) * old.precedence + write_weights

    backward, by_content, forward = ask.read_modes.chunk(3, 2)
    read_weights = (
        backward * (old.read_weights @ links)
        + by_content * content_weights(memory, ask.read_keys, ask.read_strengths)
        + forward * (old.read_weights @ links.mT)
    )
    read_vectors = read_weights @ memory
    return DNCState(
        old.controller, memory, usage, precedence, links, write_weights, read_weights, read_vectors
    )
