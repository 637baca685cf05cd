"""The jobs in PyTorch, written once for our layers and the stock ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd import grad

from anyorder.bench._problems import ORDER_JOBS, Problem
from anyorder.bench._processes import Step

Forward = Callable[[Tensor], Tensor]
Tensors = Mapping[str, Tensor]


def infer(forward: Forward, weights: Tensors, x: Tensor) -> Tensors:
    with torch.no_grad():
        return {"output": forward(x)}


def train(forward: Forward, weights: Tensors, x: Tensor) -> Tensors:
    return _gradients(_loss(forward(x)), {**weights, "input": x})


def penalty(forward: Forward, weights: Tensors, x: Tensor) -> Tensors:
    (slope,) = grad(_loss(forward(x)), x, create_graph=True)
    norms = slope.square().sum((0, 2) if x.dim() == 3 else 1).sqrt()
    return _gradients((norms - 1).square().mean(), weights)


def derivative(order: int, forward: Forward, weights: Tensors, x: Tensor) -> Tensors:
    """The loss's derivative in the weights, with all its axes but one taken along the weights' values."""
    value = _loss(forward(x.detach()))
    for _ in range(order - 1):
        slopes = _gradients(value, weights, create_graph=True)
        value = torch.stack(
            [(slopes[name] * weight.detach()).sum() for name, weight in weights.items()]
        ).sum()
    return _gradients(value, weights)


def per_sample_by_loop(forward: Forward, weights: Tensors, x: Tensor) -> Tensors:
    """The stock layers have no rule for `vmap`."""
    rows = [_gradients(_loss(forward(row)), weights) for row in x.detach().split(1, dim=1)]
    return {name: torch.stack([row[name] for row in rows]) for name in weights}


TORCH_JOBS: dict[str, Callable[[Forward, Tensors, Tensor], Tensors]] = {
    "infer": infer,
    "train": train,
    "penalty": penalty,
    "hvp": partial(derivative, 2),
    "third": partial(derivative, 3),
    "per-sample": per_sample_by_loop,
    **{job: partial(derivative, order) for order, job in enumerate(ORDER_JOBS, start=1)},
}


def job_step(job: str, module: nn.Module, x: Tensor, forward: Forward | None = None) -> Step:
    """By default the module is called as a layer, whose first result is its output."""
    weights = dict(module.named_parameters())
    return partial(TORCH_JOBS[job], forward or (lambda x: module(x)[0]), weights, x.requires_grad_())


def our_step(problem: Problem) -> Step:
    layer, x = problem.layer(), problem.input()
    if problem.job != "per-sample":
        return job_step(problem.job, layer, x)

    def row_loss(weights: Tensors, row: Tensor) -> Tensor:
        return _loss(torch.func.functional_call(layer, dict(weights), (row,))[0])

    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    return partial(torch.func.vmap(torch.func.grad(row_loss), in_dims=(None, 1)), weights, x.unsqueeze(2))


def stock_step(problem: Problem, onednn: bool = True) -> Step:
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]
    return job_step(problem.job, stock_layer(problem), problem.input())


def stock_layer(problem: Problem) -> nn.Module:
    """`torch.nn`'s layer, or the `sru` package's, with our layer's weights."""
    if problem.cell == "SRU":
        import sru

        make_layer = sru.SRU
    else:
        make_layer = getattr(nn, problem.cell)
    layer: nn.Module = make_layer(problem.shape.inputs, problem.shape.hidden, num_layers=1)
    layer.load_state_dict(problem.layer().state_dict())
    return layer


def loss_step(problem: Problem, forward: Forward) -> Step:
    """The job around a function with no weights: what the loss costs by itself."""
    x = torch.randn(problem.shape[:3], requires_grad=True)
    return partial(TORCH_JOBS[problem.job], forward, {"input": x}, x)


def _loss(y: Tensor) -> Tensor:
    return y.square().sum()


def _gradients(value: Tensor, inputs: Tensors, create_graph: bool = False) -> Tensors:
    gradients: Sequence[Tensor] = grad(value, list(inputs.values()), create_graph=create_graph)
    return dict(zip(inputs, gradients, strict=True))
