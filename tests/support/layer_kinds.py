"""One small module of each public kind, for tests of the tools that copy, store and wrap modules."""

import torch
from torch.utils._pytree import tree_leaves

from anyorder import nn

STEPS, BATCH, WIDTH = 4, 3, 6

# Stored checkpoints are loaded into these, so add to them but never change one.
KINDS = {
    "RNN": lambda: nn.RNN(WIDTH, WIDTH),
    "GRU": lambda: nn.GRU(WIDTH, WIDTH, num_layers=2),
    "LSTM": lambda: nn.LSTM(WIDTH, WIDTH),
    "RNNCell": lambda: nn.RNNCell(WIDTH, WIDTH),
    "GRUCell": lambda: nn.GRUCell(WIDTH, WIDTH),
    "LSTMCell": lambda: nn.LSTMCell(WIDTH, WIDTH),
    "SRU": lambda: nn.SRU(WIDTH, WIDTH, layer_norm=True, rescale=True),
    "SRUCell": lambda: nn.SRUCell(WIDTH, WIDTH),
    "SRUpp": lambda: nn.SRUpp(WIDTH, WIDTH, 2, attention_every_n_layers=2),
    "SRUppCell": lambda: nn.SRUppCell(WIDTH, WIDTH),
    "Recurrent": lambda: nn.Recurrent(torch.nn.GRUCell, WIDTH, WIDTH),
    "LayerNormLSTM": lambda: nn.LayerNormLSTM(WIDTH, WIDTH),
    "LayerNormGRU": lambda: nn.LayerNormGRU(WIDTH, WIDTH),
    "IndRNN": lambda: nn.IndRNN(WIDTH, WIDTH),
    "sLSTM": lambda: nn.sLSTM(WIDTH, WIDTH, num_heads=2),
    "MinGRU": lambda: nn.MinGRU(WIDTH, WIDTH),
    "DNC": lambda: nn.DNC(WIDTH, WIDTH, memory_slots=4, slot_size=3, read_heads=2),
}


def make(kind, seed=0):
    """In float32, with no parameter left at a value that its constructor would give it again."""
    torch.manual_seed(seed)
    module = KINDS[kind]()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module


def sequences(seed=1):
    return torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(seed))


def results(module, x):
    """Every tensor that the module returns. A single cell gets the first step."""
    return tree_leaves(module(x[0] if isinstance(module, torch.nn.RNNCellBase) else x))


def loss(module, x):
    return results(module, x)[0].square().sum()


def gradients(module, x):
    return torch.autograd.grad(loss(module, x), list(module.parameters()))
