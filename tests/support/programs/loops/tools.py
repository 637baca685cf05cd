"""What the random callers use to get at results whose structure they do not know."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import torch

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def parts(value, path=""):
    """The value and everything in it, each with its path."""
    yield path, value
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, (tuple, list, deque, dict)):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from parts(member, f"{path}[{key!r}]")


def tensors(value):
    return [part for _, part in parts(value) if isinstance(part, torch.Tensor)]


def without_parameters(value):
    """A reentrant checkpoint that returns a parameter can make PyTorch's backward endless."""
    return tuple(x.clone() if isinstance(x, torch.nn.Parameter) else x for x in tensors(value))


def needing(value):
    return [x for x in tensors(value) if x.requires_grad]


def some(value, *numbers):
    """Of the tensors that need a gradient, if any does."""
    found = needing(value) or tensors(value)
    return [found[number % len(found)] for number in numbers if found]


def state_of(model):
    own = {name: x for name, x in vars(model).items() if name not in _MODULE_INTERNALS and not callable(x)}
    return dict(sorted(own.items())) | model.state_dict(keep_vars=True)


def _classes(keys):
    firsts = {}
    return {path: firsts.setdefault(key, path) for path, key in keys}


def identities(value):
    """For each tensor and mutable container, the first path that leads to it."""
    kinds = (int, float, tuple, type(None))
    return _classes((path, id(part)) for path, part in parts(value) if not isinstance(part, kinds))


def sharing(value):
    """For each tensor, the first path that leads to its memory."""
    found = [(path, x) for path, x in parts(value) if isinstance(x, torch.Tensor) and x.numel()]
    return _classes((path, x.untyped_storage().data_ptr()) for path, x in found)


def halve_all(found):
    for x in found:
        with torch.set_grad_enabled(not x.is_leaf):
            x.mul_(0.5)


def hook_all(found, scale):
    """Returns the lists that will hold what each tensor's hook is given."""
    seen = [[] for _ in found]
    for x, own in zip(found, seen, strict=True):

        def hook(grad, own=own):
            if grad is not None:
                own.append(grad.clone())
                return grad * scale

        # Reading `grad_fn` renews that of a view that was written to. Without that, `register_hook` crashes.
        if x.grad_fn is not None or x.requires_grad:
            x.register_hook(hook)
    return seen


def loss_of(value):
    found = [x.flatten() for x in needing(value)]
    if not found:
        return torch.zeros(())
    whole = torch.cat(found)
    return (whole.atan() * torch.arange(len(whole)).cos()).sum()


def backward(loss, **options):
    if loss.requires_grad:
        loss.backward(**options)


def gradients(loss, by, **options):
    by = needing(by)
    if loss.requires_grad and by:
        return torch.autograd.grad(loss, by, allow_unused=True, **options)
    return tuple(torch.zeros_like(x) if options.get("materialize_grads") else None for x in by)
