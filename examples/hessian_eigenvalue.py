"""The top eigenvalue of the loss's Hessian, or sharpness, of a GRU that is trained to tell speakers apart.

The data is JapaneseVowels (Kudo, Toyama and Shimbo, 1999; UCI Machine Learning Repository): utterances of 7
to 29 frames by nine speakers. It ships in `sktime`, so install anyorder with the `demo` extra.
"""

from importlib import metadata

import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import anyorder

FEATURES, WIDTH, SPEAKERS = 12, 32, 9


def read(part):
    """Padded utterances, (frames, count, 12), with their lengths and speakers."""
    name = f"sktime/datasets/data/JapaneseVowels/JapaneseVowels_{part}.ts"
    text = metadata.distribution("sktime").locate_file(name).read_text(encoding="utf-8")
    utterances, speakers = [], []
    for line in text.partition("@data")[2].split():
        *channels, speaker = line.split(":")
        values = [[float(value) for value in channel.split(",")] for channel in channels]
        utterances.append(torch.tensor(values, dtype=torch.float64).T)
        speakers.append(int(speaker) - 1)
    return pad_sequence(utterances), torch.tensor([len(u) for u in utterances]), torch.tensor(speakers)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = anyorder.nn.GRU(FEATURES, WIDTH)
        self.head = torch.nn.Linear(WIDTH, SPEAKERS)

    def forward(self, x, lengths):
        return self.head(self.gru(x, lengths=lengths)[1][0])


class StockClassifier(Classifier):
    """The same model on torch.nn.GRU, to check the result."""

    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(FEATURES, WIDTH)

    def forward(self, x, lengths):
        return self.head(self.gru(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0])


def hessian_of(model, x, lengths, speakers):
    """A function that multiplies a vector by the Hessian."""
    weights = list(model.parameters())
    loss = F.cross_entropy(model(x, lengths), speakers)
    slope = torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, create_graph=True)])
    return lambda v: torch.cat(
        [g.flatten() for g in torch.autograd.grad(slope, weights, v, retain_graph=True)]
    )


def power_iteration(times, vector):
    """The eigenvalue of greatest magnitude, and its unit eigenvector."""
    for _ in range(1000):
        vector = F.normalize(vector, dim=0)
        image = times(vector)
        value = vector @ image
        if (image - value * vector).norm() < 1e-7 * value.abs():
            return value.item(), vector
        vector = image
    raise RuntimeError("the power iteration did not converge")


def main():
    torch.manual_seed(0)
    (x, lengths, speakers), (test_x, test_lengths, test_speakers) = read("TRAIN"), read("TEST")
    model = Classifier().double()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x, lengths), speakers).backward()
        optimizer.step()
    accuracy = (model(test_x, test_lengths).argmax(1) == test_speakers).double().mean().item()

    start = torch.randn_like(parameters_to_vector(model.parameters()))
    value, vector = power_iteration(hessian_of(model, x, lengths, speakers), start)
    stock = StockClassifier().double()
    stock.load_state_dict(model.state_dict())
    residual = (hessian_of(stock, x, lengths, speakers)(vector) / value - vector).norm().item()

    print(f"Test accuracy: {accuracy:.1%}")
    print(f"Top eigenvalue of the Hessian: {value:.4f}")
    print(f"Relative residual of that eigenpair in torch.nn.GRU's Hessian: {residual:.1e}")
    assert accuracy > 0.9
    assert value > 0
    assert residual < 1e-6


if __name__ == "__main__":
    main()
