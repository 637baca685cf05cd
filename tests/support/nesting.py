"""Compares two functions through several orders of derivative."""

import torch

import anyorder

# Bounds on the error, relative to the largest entry of each tensor.
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-10}


def leaves(tree):
    if isinstance(tree, torch.nn.utils.rnn.PackedSequence):
        return [tree.data]
    if isinstance(tree, dict):
        return leaves(list(tree.values()))
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def score(tensors):
    """A scalar that depends on every entry in its own way, and not linearly."""
    total = 0
    for position, tensor in enumerate(leaves(tensors)):
        places = torch.arange(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        phases = places.view(tensor.shape) + position
        total = total + (tensor * (phases.cos() + 0.01 * tensor)).sum()
    return total


def derivatives(outputs, arguments, order):
    """The outputs, then the gradient of their score, then that of the gradient's score, and so on."""
    levels = [leaves(outputs)]
    for level in range(order):
        levels.append(
            torch.autograd.grad(
                score(levels[-1]), leaves(arguments), create_graph=level < order - 1, materialize_grads=True
            )
        )
    return levels


def assert_close(actual, expected):
    actual, expected = leaves(actual), leaves(expected)
    assert [a.shape for a in actual] == [e.shape for e in expected]
    for position, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if a.numel():
            error, scale = (a.double() - e).abs().max().item(), max(e.abs().max().item(), 1e-2)
            assert error <= TOLERANCE[a.dtype] * scale, f"tensor {position} is off by {error} in {scale}"


def fused(fn, *args, **kwargs):
    """Calls `fn`, and checks that it launched scans and that all of them ran as generated kernels."""
    report = anyorder.explain(fn, *args, **kwargs)
    assert {launch.backend for launch in report.launches} == {"cpu"}
    return report.result


def assert_same_derivatives(fn, arguments, oracle, oracle_arguments=None, order=2):
    """`fn()`, fused, against `oracle()`. By default both depend on the same tensors."""
    actual = fused(lambda: derivatives(fn(), arguments, order))
    assert_close(actual, derivatives(oracle(), oracle_arguments or arguments, order))


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def as_double(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in leaves(tensors)]
