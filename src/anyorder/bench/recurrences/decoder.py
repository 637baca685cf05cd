"""A decoder that attends to an encoder's outputs, and is fed the word that it last thought likeliest."""

import torch
from torch import Tensor, nn

import anyorder


class GreedyDecoder(nn.Module):
    def __init__(self, words: int, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.embedding = nn.Embedding(words, width)
        self.cell = nn.GRUCell(2 * width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.readout = nn.Linear(width, words)

    def forward(self, memory: Tensor) -> Tensor:
        """(B, source length, width) to (steps, B, words) logits. Word 0 starts a sentence."""

        def step(state: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], Tensor]:
            h, word = state
            scores = torch.bmm(memory, self.query(h).unsqueeze(2)).squeeze(2)
            context = torch.bmm(scores.softmax(-1).unsqueeze(1), memory).squeeze(1)
            h = self.cell(torch.cat([self.embedding(word), context], -1), h)
            logits = self.readout(h)
            return (h, logits.argmax(-1)), logits

        start = memory.mean(1), memory.new_zeros(memory.shape[0], dtype=torch.long)
        logits: Tensor = anyorder.scan(step, start, steps=self.steps)[1]
        return logits
