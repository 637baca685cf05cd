"""The section on sizes that change at every training step, where compiling is part of the cost."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyorder
from anyorder.bench._problems import Problem, Shape, shapes
from anyorder.bench._processes import Arrays, Host
from anyorder.bench._session import OURS, Session, disagreements
from anyorder.bench._tables import Row, Table, ratio

SPEECHBRAIN = Host("speechbrain")

_TRAINING_STEPS = 50
_ATTENTIONS = {"location attention": "location", "content attention": "content"}
CHANGING = (*_ATTENTIONS, "running loss")

# Takes the model and a size, and gives the loss on new data.
Loss = Callable[[nn.Module, int], Tensor]


def changing_sizes(session: Session) -> Iterator[Table]:
    """Fifty training steps, each at a new source length or batch size, with compiling included."""
    rows: list[Row] = []
    for problem in session.problems(shapes("40,8,128"), ["train"], CHANGING):
        peer = SPEECHBRAIN if problem.cell in _ATTENTIONS else Host("torch")
        plain = session.in_new_process(problem, peer, _train, problem, False)
        fused = plain and session.in_new_process(problem, OURS, _train, problem, True)
        if plain is None or fused is None:
            continue
        if mismatches := list(disagreements({"unfused": plain[1], OURS.name: fused[1]})):
            session.faults.append(f"{problem}: {'; '.join(mismatches)}")
            continue
        times = {"unfused": plain[0], OURS.name: fused[0], "× faster": ratio(plain[0], fused[0])}
        rows.append({**problem.labels(), **times})
    caption = (
        f"Seconds for {_TRAINING_STEPS} training steps in a new process, with no kernels on disk. The "
        "decoders are `speechbrain`'s `AttentionalRNNDecoder`, with a new source length from 100 to 299. "
        "The running loss is that of an `LSTMCell`, with a new batch size from B to B + 49."
    )
    yield Table("Changing sizes", caption, rows)


def _train(problem: Problem, is_fused: bool) -> tuple[float, Arrays]:
    """The seconds, and the losses."""
    torch.manual_seed(0)
    if problem.cell in _ATTENTIONS:
        (model, loss_of), sizes = _decoder(problem.shape, _ATTENTIONS[problem.cell]), range(100, 300)
    else:
        model, loss_of = _running_loss(problem.shape)
        sizes = range(problem.shape.batch, problem.shape.batch + _TRAINING_STEPS)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    start = time.perf_counter()
    model = anyorder.fuse(model) if is_fused else model
    for size in random.Random(0).sample(sizes, _TRAINING_STEPS):
        optimiser.zero_grad()
        loss = loss_of(model, size)
        torch.autograd.backward(loss)
        optimiser.step()
        losses.append(loss.detach())
    return time.perf_counter() - start, {"losses": torch.stack(losses).numpy()}


def _decoder(shape: Shape, attention: str) -> tuple[nn.Module, Loss]:
    # The decoder reads no audio, and PyPI's torchaudio does not load beside a CPU build of torch.
    sys.modules.setdefault("torchaudio", mock.MagicMock(__version__=torch.__version__))
    from speechbrain.nnet.RNN import AttentionalRNNDecoder

    steps, batch, width, inputs = shape

    def loss_of(model: nn.Module, length: int) -> Tensor:
        source = torch.randn(batch, length, width, requires_grad=True)
        ys, _ = model(torch.randn(batch, steps, inputs), source, 0.5 + torch.rand(batch) / 2)
        return F.mse_loss(ys, torch.randn_like(ys.contiguous()))

    options = {"channels": 10, "kernel_size": 100}
    return AttentionalRNNDecoder("gru", attention, width, width, 1, width, inputs, **options), loss_of


class _RunningLoss(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cell, self.readout = nn.LSTMCell(inputs, width), nn.Linear(width, 1)

    def forward(self, xs: Tensor, targets: Tensor) -> Tensor:
        h = c = xs.new_zeros(xs.shape[1], self.cell.hidden_size)
        loss = xs.new_zeros(())
        for x, target in zip(xs, targets, strict=True):
            h, c = self.cell(x, (h, c))
            loss = loss + F.mse_loss(self.readout(h), target)
        return loss / len(xs)


def _running_loss(shape: Shape) -> tuple[nn.Module, Loss]:
    def loss_of(model: nn.Module, batch: int) -> Tensor:
        loss: Tensor = model(
            torch.randn(shape.steps, batch, shape.inputs), torch.randn(shape.steps, batch, 1)
        )
        return loss

    return _RunningLoss(shape.inputs, shape.hidden), loss_of
