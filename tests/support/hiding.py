"""Imports anyorder in forks of this process, each with something hidden, and prints what came of a program.

PyTorch uses its own private names, so they are hidden only while anyorder is imported.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import sys
import traceback
import warnings
from unittest import mock

import torch


class Gone:
    def __get__(self, instance, owner):
        raise AttributeError("hidden")


def refusing(owner, name):
    find = type(owner).__getattr__

    def find_others(asked, asked_name):
        if asked is owner and asked_name == name:
            raise AttributeError("hidden")
        return find(asked, asked_name)

    return find_others


@contextlib.contextmanager
def hidden(paths):
    places = [(pkgutil.resolve_name(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in paths]
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            if (path := f"{getattr(owner, '__name__', '')}.{name}") in sys.modules:
                stack.callback(sys.modules.__setitem__, path, sys.modules[path])
                sys.modules[path] = None
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
                delattr(owner, name)
            if hasattr(owner, name) and isinstance(owner, type):  # It is inherited.
                stack.enter_context(mock.patch.object(owner, name, Gone()))
            elif hasattr(owner, name):  # An operator is made when it is asked for.
                delattr(owner, name)
                stack.enter_context(mock.patch.object(type(owner), "__getattr__", refusing(owner, name)))
        yield


def loop(xs, h):
    ys = []
    for x in xs:
        h = torch.tanh(h * 0.5 + x)
        ys.append(h)
    return torch.stack(ys)


def program(anyorder):
    """Uses each way in, against its oracle, at the second order."""
    torch.manual_seed(0)
    xs, h = torch.randn(64, 2, 3, dtype=torch.float64, requires_grad=True), torch.zeros(2, 3).double()
    layer, stock = anyorder.nn.LSTM(3, 4).double(), torch.nn.LSTM(3, 4).double()
    layer.load_state_dict(stock.state_dict())
    live = (torch.arange(64)[:, None] < torch.tensor([64, 4]))[..., None]

    def step(h, x):
        return (torch.tanh(h * 0.5 + x),) * 2

    def derivatives(y):
        (first,) = torch.autograd.grad(y.sin().sum(), xs, create_graph=True)
        return y, first, torch.autograd.grad(first.square().sum(), xs)

    pairs = {
        "layer": (lambda: layer(xs)[0], stock(xs)[0]),
        "cumprod": (lambda: anyorder.cumprod(xs, 0), xs.cumprod(0)),
        "scan": (lambda: anyorder.scan(step, h, xs, lengths=[64, 4])[1], loop(xs, h) * live),
        "fuse": (lambda: anyorder.fuse(loop)(xs, h), loop(xs, h)),
    }
    backends = {}
    for name, (ours, expected) in pairs.items():
        account = anyorder.explain(lambda ours=ours: derivatives(ours()))
        torch.testing.assert_close(account.result, derivatives(expected))
        backends[name] = sorted({launch.backend for launch in account.launches})
    return backends


def outcome(hiding):
    with hiding:
        anyorder = importlib.import_module("anyorder")
        importlib.import_module("anyorder._loops.adapting")
        importlib.import_module("anyorder._backends.cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", anyorder.FallbackWarning)
        backends = program(anyorder)
    return backends, [str(each.message) for each in caught if each.category is anyorder.FallbackWarning]


def main(cases):
    torch.set_num_threads(1)
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # It imports much, which the forks then share.
    importlib.import_module("llvmlite.binding")
    for case in cases:
        if os.fork() == 0:
            hiding = mock.patch.object(sys, "version_info", (3, 99, 0)) if case == "Python" else hidden(case)
            try:
                print(json.dumps(outcome(hiding)), flush=True)
            except BaseException:
                print(json.dumps([None, traceback.format_exc()]), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(json.load(sys.stdin))
