"""Holds what a loop's recordings cost against what its launches save, in small calls of PyTorch.

So a loop that needs another plan at every call soon runs as written, unless each plan pays for itself.
"""

import torch

_RECORDING, _STEP = 4000, 5
_CREDIT = 24 * _RECORDING  # A loop may have some lengths, modes and branches before it has saved anything.
_SHARE = 1 / 50  # Of the cost of steps that run as written, which may go to trying again.
_WITH_A_BACKWARD = 3


class Account:
    def __init__(self) -> None:
        self._balance: float = _CREDIT

    def pays_for_recording(self) -> bool:
        is_covered = self._balance >= _RECORDING
        self._balance -= _RECORDING * is_covered
        return is_covered

    def note_launched(self, calls: int) -> None:
        self._add(calls)

    def note_as_written(self, steps: int) -> None:
        self._add(steps * _STEP * _SHARE)

    def _add(self, calls: float) -> None:
        calls *= _WITH_A_BACKWARD if torch.is_grad_enabled() else 1
        self._balance = min(self._balance + calls, _CREDIT)
