"""Four faults from real ports of recurrent layers, planted in small ops and named by `check_gradients`.

Every op here computes the right output, and trains without raising an error.
"""

import torch
from torch.autograd.function import once_differentiable

import anyorder


class FusedRecurrence(torch.autograd.Function):
    """The heart of an SRU, c = f c + (1 − f) u. Its backward is right, but is opaque as a kernel would be."""

    @staticmethod
    def forward(ctx, forget, candidate):
        states = [torch.zeros_like(candidate[0])]
        for f, u in zip(forget, candidate, strict=True):
            states.append(f * states[-1] + (1 - f) * u)
        ctx.save_for_backward(forget, candidate, torch.stack(states[:-1]))
        return torch.stack(states[1:])

    @staticmethod
    @once_differentiable  # The fault: a gradient penalty needs this backward's own derivative.
    def backward(ctx, grad):
        forget, candidate, previous = ctx.saved_tensors
        total = grad.clone()
        for t in reversed(range(len(grad) - 1)):
            total[t] += forget[t + 1] * total[t + 1]
        return total * (previous - candidate), total * (1 - forget)


def sru_critic(x, weight):
    candidate, forget = (x @ weight).chunk(2, dim=-1)
    return FusedRecurrence.apply(forget.sigmoid(), candidate).mean(dim=(0, 2))


class HighwayStep(torch.autograd.Function):
    """A first SRU step as one op of x and W. With equal widths, x also skips straight to the output."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        u, f, r = (x @ weight).chunk(3, dim=-1)
        return r.sigmoid() * (1 - f.sigmoid()) * u + (1 - r.sigmoid()) * x

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        u, f, r = (x @ weight).chunk(3, dim=-1)
        f, r = f.sigmoid(), r.sigmoid()
        by_piece = [r * (1 - f), -r * u * f * (1 - f), ((1 - f) * u - x) * r * (1 - r)]
        grad_product = torch.cat([grad * each for each in by_piece], dim=-1)
        return grad_product @ weight.T, x.T @ grad_product  # The fault: x also needs grad * (1 - r).


class GatedUpdate(torch.autograd.Function):
    """A GRU's last line, h = (1 − z) n + z h, from z's pre-activation."""

    @staticmethod
    def forward(ctx, gate, new, hidden):
        z = gate.sigmoid()
        ctx.save_for_backward(z, new, hidden)
        return (1 - z) * new + z * hidden

    @staticmethod
    def backward(ctx, grad):
        z, new, hidden = ctx.saved_tensors
        grad_new, grad_hidden = grad * (1 - z), grad * z
        z.data.mul_(grad_new * (hidden - new))  # The fault: the saved gate is reused to hold its gradient.
        return z, grad_new, grad_hidden


def allocation(usage):
    """The DNC's allocation weights."""
    ascending, order = usage.sort()
    before = torch.cat([torch.ones_like(ascending[..., :1]), ascending[..., :-1]], dim=-1)
    product = before.detach().cumprod(-1)  # The fault: a way round a cumulative product with no backward.
    return torch.zeros_like(usage).scatter(-1, order, (1 - ascending) * product)


def main():
    torch.manual_seed(0)
    checks = {
        "A critic for WGAN-GP": (sru_critic, (torch.randn(6, 2, 4), torch.randn(4, 8))),
        "A port whose input gradient is off": (HighwayStep.apply, (torch.randn(2, 4), torch.randn(4, 12))),
        "A cell with one backward per loss": (GatedUpdate.apply, tuple(torch.randn(3, 2, 2))),
        "A memory that never learns to free": (allocation, torch.rand(2, 5)),
    }
    reports = [anyorder.check_gradients(fn, inputs) for fn, inputs in checks.values()]
    for title, report in zip(checks, reports, strict=True):
        print(f"===== {title} =====\n{report}\n")
    return reports


if __name__ == "__main__":
    main()
