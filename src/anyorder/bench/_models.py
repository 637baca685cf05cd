"""Public models whose loops `fuse` is measured on. Each is called unchanged, with random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Sizes(NamedTuple):
    batch: int
    steps: int
    width: int


class _Embedded(nn.Module):
    """Without a head, the last norm would fix the sum of squares, whose gradient is then rounding."""

    def __init__(self, model: nn.Module, width: int) -> None:
        super().__init__()
        self.model, self.head = model, nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.model(inputs_embeds=x, use_cache=False).last_hidden_state)


def _transformer(family: str, sizes: Sizes, **options: Any) -> tuple[nn.Module, Tensor]:
    import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=8,
        hidden_size=sizes.width,
        intermediate_size=2 * sizes.width,
        num_hidden_layers=2,
        **options,
    )
    return _Embedded(getattr(transformers, f"{family}Model")(config), sizes.width), torch.randn(sizes)


def _recurrent_gemma(sizes: Sizes) -> tuple[nn.Module, Tensor]:
    options = {"lru_width": sizes.width, "num_attention_heads": 2, "block_types": ["recurrent", "attention"]}
    return _transformer("RecurrentGemma", sizes, attn_implementation="eager", **options)


class _DeltaRule(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

        self.rule, self.heads = torch_recurrent_gated_delta_rule, heads
        self.project, self.gates = nn.Linear(width, 3 * width), nn.Linear(width, 2 * heads)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        decay, beta = self.gates(x).sigmoid().chunk(2, -1)
        return self.rule(q, k, v, decay.log(), beta, use_qk_l2norm_in_kernel=True)[0]


class _First(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def _liquid(name: str, sizes: Sizes) -> tuple[nn.Module, Tensor]:
    import ncps.torch

    return _First(getattr(ncps.torch, name)(sizes.width, sizes.width)), torch.randn(sizes)


class _Spiking(nn.Module):
    """The neurons keep their state in attributes, and the loop is that of snntorch's tutorials."""

    def __init__(self, width: int) -> None:
        super().__init__()
        import snntorch

        self.first = snntorch.Leaky(beta=0.9, init_hidden=True, learn_beta=True)
        self.second = snntorch.Synaptic(alpha=0.8, beta=0.9, init_hidden=True, output=True)
        self.net = nn.Sequential(nn.Linear(width, width), self.first, nn.Linear(width, width), self.second)

    def forward(self, x: Tensor) -> Tensor:
        self.first.reset_mem()
        self.second.reset_mem()
        potentials = []
        for step in range(x.size(1)):
            spikes, _, potential = self.net(x[:, step])
            potentials.append(potential + spikes)
        return torch.stack(potentials, dim=1)


# Each makes a module that takes and returns (batch, steps, ...), and an input for it.
MODELS: dict[str, Callable[[Sizes], tuple[nn.Module, Tensor]]] = {
    "RWKV": lambda sizes: _transformer("Rwkv", sizes, context_length=sizes.steps),
    "Mamba": lambda sizes: _transformer("Mamba", sizes),
    "gated delta rule": lambda sizes: (_DeltaRule(sizes.width, heads=4), torch.randn(sizes)),
    "RecurrentGemma": _recurrent_gemma,
    "CfC": lambda sizes: _liquid("CfC", sizes),
    "LTC": lambda sizes: _liquid("LTC", sizes),
    "snntorch": lambda sizes: (_Spiking(sizes.width), 3 * torch.randn(sizes)),
}
