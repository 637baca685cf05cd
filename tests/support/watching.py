"""A host for the watcher that records nothing."""

import torch

from anyorder._tracing.log import Log
from anyorder._tracing.purity import Watcher


class Host:
    def __init__(self, traced=lambda value: False, replacements=None):
        self.is_traced, self.assumed, self._replacements = traced, [], replacements or {}
        self.log = Log()

    def intercept(self, function):
        return self._replacements.get(function)

    def assume(self, value, truth):
        self.assumed.append((value, truth))


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def watch(function, *args, **kwargs):
    host = Host()
    for root in (function, *args, *kwargs.values()):
        host.log.root(root)
    return Watcher(host).call(function, args, kwargs)


def collecting(cases):
    """A decorator that adds a function to `cases`."""
    return lambda function: cases.append(function) or function


def name_of(case):
    return f"line-{case.__code__.co_firstlineno}" if case.__name__ == "<lambda>" else case.__name__
