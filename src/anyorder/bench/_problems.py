"""What is measured: cells, shapes and jobs, with the data and weights that every contender shares."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import anyorder.nn

CELLS = ("SRU", "RNN", "GRU", "LSTM")
JOBS = ("infer", "train", "penalty")
HIGHER_JOBS = ("hvp", "third", "per-sample")
ORDER_JOBS = tuple(f"order {order}" for order in range(1, 7))

DESCRIPTIONS = {
    "infer": "Inference",
    "train": "Training step: the gradient of Σy² for the weights and the input",
    "penalty": "Penalty step: the weights' gradient of mean((‖∂Σy²/∂x‖ − 1)²), with one norm for each row",
    "hvp": "Hessian-vector product of Σy² in the weights",
    "third": "Third derivative of Σy² in the weights, along one direction twice",
    "per-sample": "Per-sample gradients of Σy² for the weights (torch.nn and sru loop over the samples)",
}


class Shape(NamedTuple):
    steps: int
    batch: int
    hidden: int
    inputs: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """From "T,B,H", or from "T,B,H,I" where the input's width is not H."""
        sizes = [int(size) for size in text.split(",")]
        if len(sizes) not in (3, 4) or min(sizes) < 1:
            raise ValueError(f"A shape is three or four positive sizes, T,B,H or T,B,H,I, but got {text!r}.")
        return cls(sizes[0], sizes[1], sizes[2], sizes[-1])

    def __str__(self) -> str:
        sizes = f"{self.steps}, {self.batch}, {self.hidden}"
        return sizes if self.inputs == self.hidden else f"{sizes} (input {self.inputs})"


def shapes(*texts: str) -> tuple[Shape, ...]:
    return tuple(map(Shape.parse, texts))


STANDARD_SHAPES = shapes("1000,4,32", "100,16,64", "64,32,256", "35,64,512")
# Odd widths, one row, one input feature, and a large batch of short sequences.
AWKWARD_SHAPES = shapes("50,13,101,37", "300,1,128", "100,32,48,1", "8,1024,32")


class Problem(NamedTuple):
    cell: str
    shape: Shape
    job: str

    def __str__(self) -> str:
        return f"{self.cell} {self.job} at {self.shape}"

    def labels(self) -> dict[str, str]:
        return {"Job": self.job, "Cell": self.cell, "T, B, H": str(self.shape)}

    def input(self) -> Tensor:
        steps, batch, _, inputs = self.shape
        return torch.randn(steps, batch, inputs, generator=torch.Generator().manual_seed(1))

    def layer(self) -> nn.Module:
        """Our layer, with the same weights in every process. The peers copy them."""
        torch.manual_seed(0)
        layer: nn.Module = getattr(anyorder.nn, self.cell)(self.shape.inputs, self.shape.hidden, num_layers=1)
        if self.cell == "LayerNormLSTM":
            # At a gain of 1 the cell is chaotic, so no two float32 runs of a long sequence would agree.
            nn.init.constant_(layer.get_parameter("cells.0.state_norm.weight"), 0.1)
        return layer
