"""Second-order MAML (Finn et al., 2017) with an LSTM.

Each task is an unknown three-tap filter, to be learned from four example sequences in two gradient steps. The
meta-gradient differentiates through those steps. All tasks of a batch run in one launch, under `vmap`.
"""

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, vmap

import anyorder

STEPS, SHOTS, TAPS, WIDTH = 16, 4, 3, 16
INNER_STEPS, INNER_RATE = 2, 0.2


class Model(torch.nn.Module):
    def __init__(self, lstm_class):
        super().__init__()
        self.lstm = lstm_class(1, WIDTH)
        self.head = torch.nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def draw_tasks(count, dtype=torch.float32):
    """Inputs and targets to adapt on, then inputs and targets to be judged on: (tasks, steps, shots, 1)."""
    taps = torch.randn(TAPS, count, 1, 1, 1, dtype=dtype) / TAPS**0.5
    x = torch.randn(count, STEPS, 2 * SHOTS, 1, dtype=dtype)
    y = sum(tap * F.pad(x, (0, 0, 0, 0, delay, 0))[:, :STEPS] for delay, tap in enumerate(taps))
    return x[:, :, :SHOTS], y[:, :, :SHOTS], x[:, :, SHOTS:], y[:, :, SHOTS:]


def adapted_loss(model, x, y, test_x, test_y):
    """One task's test error after the inner steps."""

    def loss(weights, x, y):
        return (functional_call(model, weights, x) - y).square().mean()

    weights = dict(model.named_parameters())
    for _ in range(INNER_STEPS):
        slopes = grad(loss)(weights, x, y)
        weights = {name: weight - INNER_RATE * slopes[name] for name, weight in weights.items()}
    return loss(weights, test_x, test_y)


def meta_loss(model, tasks):
    return vmap(lambda *task: adapted_loss(model, *task))(*tasks).mean()


def meta_gradient_error(model):
    """The relative distance, in float64, from the meta-gradient of torch.nn.LSTM taken one task at a time."""
    ours, stock = Model(anyorder.nn.LSTM).double(), Model(torch.nn.LSTM).double()
    ours.load_state_dict(model.state_dict())
    stock.load_state_dict(model.state_dict())
    tasks = draw_tasks(4, torch.float64)
    meta_loss(ours, tasks).backward()
    torch.stack([adapted_loss(stock, *task) for task in zip(*tasks, strict=True)]).mean().backward()
    actual, expected = [torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (ours, stock)]
    return ((actual - expected).norm() / expected.norm()).item()


def main():
    torch.manual_seed(0)
    model, held_out = Model(anyorder.nn.LSTM), draw_tasks(256)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    before = meta_loss(model, held_out).item()
    for _ in range(300):
        optimizer.zero_grad()
        meta_loss(model, draw_tasks(16)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    after, error = meta_loss(model, held_out).item(), meta_gradient_error(model)

    print(
        f"Error on new tasks after {INNER_STEPS} steps: {before:.3f} before meta-training, {after:.3f} after"
    )
    print(f"Relative difference from torch.nn.LSTM's meta-gradient: {error:.1e}")
    assert after < before / 4
    assert error < 1e-9


if __name__ == "__main__":
    main()
