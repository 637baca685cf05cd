"""Holds a fused function to the same function as written: results, gradients and what else it leaves."""

import copy
import dataclasses
import warnings
from collections import deque
from types import SimpleNamespace

import pytest
import torch

import anyorder


def leaves(value, path="result"):
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        yield path, type(value)
        yield from leaves(vars(value), path)
    elif isinstance(value, (tuple, list, deque, dict)):
        yield path, (type(value), len(value))
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{path}[{key!r}]")
    else:
        yield path, value


def observe(function, args, order, parameters=()):
    """All that a call gives, by name, with the gradients of each order of a weighted sum of it."""
    args = copy.deepcopy(args)
    torch.manual_seed(0)
    seen = dict(leaves(function(*args))) | dict(leaves(args, "args")) | {"random": torch.rand(1)}
    tensors = {name: x for name, x in seen.items() if isinstance(x, torch.Tensor)}
    inputs = [x for name, x in tensors.items() if name.startswith("args") and x.requires_grad and x.is_leaf]
    inputs += [parameter for parameter in parameters if parameter.requires_grad]
    level = [x for name, x in tensors.items() if name.startswith("result")]
    for n in range(1, order + 1):
        terms = [(x * (torch.arange(x.numel()) + k).cos().view(x.shape)).sum() for k, x in enumerate(level)]
        loss = sum((term + term * term / 16 for term in terms), torch.zeros(()))
        if not loss.requires_grad or not inputs:
            break
        found = torch.autograd.grad(loss, inputs, create_graph=n < order, materialize_grads=True)
        seen |= {f"gradient {n} of input {k}": x for k, x in enumerate(found)}
        level = found
    return seen


def assert_alike(found, expected, tolerance):
    for name in {**expected, **found}:
        if name.startswith("gradient") and (name in found) != (name in expected):
            assert not (found | expected)[name].any(), name
            continue
        x, y = found[name], expected[name]
        assert type(x) is type(y), f"{name}: {type(x)} is not {type(y)}"
        if isinstance(y, torch.Tensor):
            within = tolerance if y.dtype is torch.float64 else max(tolerance, 1e-5)
            scale = float(y.detach().abs().max()) if y.numel() and y.is_floating_point() else 0
            limits = {"rtol": within, "atol": within * max(scale, 1e-3)} if y.is_floating_point() else {}
            torch.testing.assert_close(
                x.detach(), y.detach(), **limits, msg=lambda text, name=name: f"{name}: {text}"
            )
        else:
            assert x == y, f"{name}: {x} is not {y}"


def compare(function, *args, order=2, tolerance=1e-9, calls=1):
    """Returns the explanation of the fused call, and its warnings. A module is copied for each call."""
    plain, fused = copy.deepcopy(function), anyorder.fuse(copy.deepcopy(function))
    parameters = [list(getattr(each, "parameters", list)()) for each in (plain, fused)]
    expected = observe(plain, args, order, parameters[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", anyorder.FallbackWarning)
        for _ in range(calls):  # A second call replays what the first one read.
            account = anyorder.explain(observe, fused, args, order, parameters[1])
            assert_alike(account.result, expected, tolerance)
    if isinstance(function, torch.nn.Module):
        assert_alike(*[dict(each.named_buffers()) for each in (fused, plain)], tolerance)
    return account, [str(each.message) for each in caught if each.category is anyorder.FallbackWarning]


def assert_fused(function, *args, backend="eager", **options):
    with anyorder.backend(backend):
        account, _ = compare(function, *args, **options)
    assert any(loop.reason is None for loop in account.loops), account
    assert account.launches
    assert {launch.backend for launch in account.launches} == {backend}
    return account


def assert_same_program(program, refused=None, backend="eager"):
    """Calls `program(fuse)` in float64, with `fuse` as the identity and then as `anyorder.fuse`.

    A loop must be launched, or else be refused in the words `refused`. So none passes by being too small.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        torch.manual_seed(0)
        expected = program(lambda target: target)
        torch.manual_seed(0)
        with pytest.warns(anyorder.FallbackWarning, match=refused) if refused else anyorder.backend(backend):
            account = anyorder.explain(program, anyorder.fuse)
    finally:
        torch.set_default_dtype(dtype)
    torch.testing.assert_close(account.result, expected, rtol=1e-9, atol=1e-11)
    assert any(loop.reason is None for loop in account.loops) is (refused is None), account
    assert refused or {launch.backend for launch in account.launches} == {backend}
    return expected
