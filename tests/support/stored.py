"""Calls of the operator that release 0.1.0 made, with the results and gradients that it gave."""

from pathlib import Path

import torch

# Never write it again: every later release must run these very scans.
_STORED = Path(__file__).parent.parent / "compiler" / "scans_of_0.1.0.pt"


def stored_calls():
    """By name: text, operands, which of them need gradients, extent, results, gradients of their sines."""
    return torch.load(_STORED)


def stored_texts():
    return sorted({text for text, *_ in stored_calls().values()})
