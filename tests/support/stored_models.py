"""Models whose pickles each release stores. Those name these classes and functions, so never change one."""

import torch
from support.layer_kinds import WIDTH, make
from torch import nn

import anyorder


def smooth(x):
    h, ys = torch.zeros_like(x[0]), []
    for x_t in x:
        h = 0.5 * h + x_t
        ys.append(h)
    return torch.stack(ys)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h, ys = torch.zeros_like(x[0]), []
        for x_t in x:
            h = torch.tanh(self.linear(h) + x_t)
            ys.append(h)
        return torch.stack(ys)


class Subclass(nn.GRU):
    pass


class Scanning(Looping):
    def forward(self, x):
        def step(h, x_t):
            h = torch.tanh(self.linear(h) + x_t)
            return h, h

        return anyorder.scan(step, torch.zeros_like(x[0]), x)[1]


def wrapped_layers():
    from opacus import GradSampleModule

    return {
        "under Opacus": GradSampleModule(make("LSTM"), batch_first=False, loss_reduction="sum"),
        "a converted subclass": anyorder.convert(Subclass(WIDTH, WIDTH)),
    }


def fused_objects():
    patched = Looping()
    patched.forward = anyorder.fuse(patched.forward)
    return {
        "a module": anyorder.fuse(Looping()),
        "children": anyorder.fuse(nn.Sequential(Looping(), nn.Tanh(), Looping())),
        "a method": anyorder.fuse(Looping().forward),
        "a method on its module": patched,
    }
