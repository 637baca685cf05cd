"""One loop of the census, and the jobs that it is put to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    """`function(*args)` gives a tensor. `orders` is how many derivatives the unfused code has, up to two."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    orders: int = 2

    def leaves(self) -> list[Tensor]:
        weights = [x for module in self.args if isinstance(module, nn.Module) for x in module.parameters()]
        return [x for x in (*self.args, *weights) if isinstance(x, Tensor) and x.requires_grad]

    def infer(self) -> Tensor:
        with torch.no_grad():
            return self.function(*self.args)

    def train(self) -> tuple[Tensor, ...]:
        loss = self.function(*self.args).square().mean()
        return torch.autograd.grad(loss, self.leaves(), allow_unused=True)

    def derivatives(self) -> list[list[Tensor]]:
        """The result, the gradients of a random loss, and a Hessian-vector product of that loss."""
        torch.manual_seed(1)
        generator, leaves = torch.Generator().manual_seed(2), self.leaves()

        def projected(x: Tensor) -> Tensor:
            return (torch.randn(x.shape, generator=generator, dtype=x.dtype) * x).sum()

        y = self.function(*self.args) if self.orders else self.infer()
        found = [[y.detach()]]
        for order in range(1, self.orders + 1):
            if order == 1:
                loss = projected(y) + y.square().sum() / 2
            gradients = torch.autograd.grad(
                loss, leaves, create_graph=order < self.orders, materialize_grads=True
            )
            found.append([x.detach() for x in gradients])
            loss = torch.stack([projected(x) for x in gradients]).sum()
        return found


# Its argument asks for the small size, at which results are compared, in place of the realistic one.
Maker = Callable[[bool], Case]


def built(make: Maker, small: bool) -> Case:
    """The caller sets the default dtype."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    case = make(small)
    torch.set_num_threads(threads)  # Importing a package may have changed that.
    return case


def learnt(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_()
