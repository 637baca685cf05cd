"""Runs a program in a fresh world, and notes all that its author could see of the run."""

import collections
import contextlib
import itertools
import random
import types
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

_CONTEXTS = {
    "backward": contextlib.nullcontext,
    "forward": forward_ad.dual_level,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
}
_MODULE = "random_program"


def observe(code, mode, run, may_be_cut=(), noise=0.0):
    """`run` takes the program's variables, and returns its results. The keys say what each value is.

    The results at the positions `may_be_cut` count as having no graph if theirs gives only zeros.
    """
    random.seed(0), np.random.seed(0), torch.default_generator.manual_seed(0)
    leaves, seen = [], {}

    def leaf(dtype, *shape):
        x, is_constant = torch.randn(shape, dtype=dtype) * 0.6, torch.rand(()) < 0.3
        x = x + noise * (1000 * x).sin()
        if is_constant:
            return x
        if mode == "forward":
            return forward_ad.make_dual(x, torch.randn_like(x))
        leaves.append(x.requires_grad_())
        return x

    with _CONTEXTS[mode]():
        names = {"__name__": _MODULE, "leaf": leaf}
        exec(code, names)
        variables = names["scope"]().__next__ if "scope" in names else lambda: names
        try:
            results = run(variables())
        except Exception as error:
            results, seen["error"] = None, f"{type(error).__name__}: {error}"
        seen["results"] = _snapshot(tree_map_only(Tensor, Tensor.detach, results))
        seen["state"] = _snapshot(dict(variables()))
        seen["generators"] = [random.random(), np.random.rand(), torch.is_grad_enabled()]
        seen["torch's generator"] = torch.rand(()).item()
        outputs = [x for x in tree_leaves(results) if x is not None and x.is_floating_point()]
        if mode == "forward":
            tangents = [forward_ad.unpack_dual(x).tangent for x in outputs]
            seen["tangents"] = _or_zeros(tangents, outputs)
        elif mode == "backward":
            modules = [m for _, m in sorted(variables().items()) if isinstance(m, torch.nn.Module)]
            leaves += [p for m in modules for p in m.parameters() if not torch.nn.parameter.is_lazy(p)]
            seen["without a graph"] = {
                at
                for at, x in enumerate(outputs)
                if not x.requires_grad or (at in may_be_cut and _is_flat(x, leaves))
            }
            seen |= _gradients(outputs, leaves)
    return seen


def _is_flat(output, leaves):
    """As is a tensor whose every element has been overwritten by a constant."""
    mix = torch.rand(output.shape, dtype=output.dtype) + 1
    slopes = torch.autograd.grad(output, leaves, mix, retain_graph=True, materialize_grads=True)
    return not any(slope.nan_to_num().any() for slope in slopes)


def _gradients(outputs, leaves):
    """Each order is that of a fixed mix of the last. Some results are left out, and get no gradient."""
    found, generator = {}, torch.Generator().manual_seed(torch.initial_seed() + len(leaves))
    for order in (1, 2):
        mixes = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in outputs]
        is_used = (torch.rand(len(outputs), generator=generator) < 0.75).tolist()
        terms = [
            (x * mix).sum()
            for x, mix, used in zip(outputs, mixes, is_used, strict=True)
            if used and x.requires_grad
        ]
        try:
            slopes = [None] * len(leaves)
            if terms:
                slopes = torch.autograd.grad(sum(terms), leaves, create_graph=order == 1, allow_unused=True)
        except RuntimeError as error:
            found[f"order {order}"] = error
            break
        outputs = _or_zeros(slopes, leaves)
        found[f"order {order}"] = [x.detach() for x in outputs]
        if order == 1:
            found["unreached"] = {at for at, slope in enumerate(slopes) if slope is None}
    return found


def _or_zeros(derivatives, tensors):
    return [torch.zeros_like(x) if d is None else d for d, x in zip(derivatives, tensors, strict=True)]


def _snapshot(value, depth=0):
    """Nested dicts and lists of plain values and tensors. It uses up iterators and generators."""
    if torch.nn.parameter.is_lazy(value):
        return "lazy"
    if isinstance(value, Tensor):
        return {
            "class": type(value).__name__,
            "requires_grad": value.requires_grad,
            "values": value.detach().as_subclass(Tensor).clone(),
        }
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, random.Random | np.random.Generator):
        return value.random()
    if isinstance(value, torch.Generator):
        return torch.rand((), generator=value).item()
    if isinstance(value, Iterator):
        return list(itertools.islice(value, 2))
    if isinstance(value, dict):
        return {
            key: _snapshot(member, depth)
            for key, member in value.items()
            if isinstance(key, str) and not key.startswith("__") and key != "leaf"
        }
    if isinstance(value, list | tuple | collections.deque):
        return [type(value).__name__, *[_snapshot(member, depth) for member in value]]
    if isinstance(value, types.FunctionType):
        return _snapshot(value.__defaults__, depth)
    is_ours = getattr(value, "__module__", None) == _MODULE
    if depth < 3 and (is_ours or isinstance(value, types.SimpleNamespace | torch.nn.Module)):
        return _snapshot(dict(getattr(value, "__dict__", {})), depth + 1)
    return value if isinstance(value, int | float | str | None) else type(value).__name__
