"""Measures how memory grows. As a program, it does so over thousands of different cells."""

import itertools
import random
import sys
from pathlib import Path

import torch
from support.nesting import fused

import anyorder
from anyorder._backends.cpu import variants
from anyorder._bridge import warm
from anyorder._lowering.sizes.history import forget_histories


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def growth(work, settle, count):
    """Of resident megabytes and of Python's allocations, once the caches have had time to fill."""
    marks = []
    for numbers in (range(settle), range(settle, count)):
        for number in numbers:
            work(number)
        assert len(warm.known) <= 1024
        warm.known.clear()  # It empties itself when it is full, so its size would be a matter of luck.
        marks.append((resident_megabytes(), sys.getallocatedblocks()))
    print(f"after {settle} and {count}: {marks}")
    return [after - before for before, after in zip(*marks, strict=True)]


def main():
    """The cells all differ, but later ones are no larger, so full caches stay the same size."""
    ops = (torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.rsub)
    cells = random.Random(0).sample(list(itertools.product(ops, ops, range(1, 101))), 3000)
    loads, load = itertools.count(), variants.MachineCode
    variants.MachineCode = lambda *args: (next(loads), load(*args))[1]

    def run(number):
        inner, outer, width = cells[number]
        x = torch.ones(2, 1, width)
        forget_histories()  # Or the widths would share their kernels.
        fused(anyorder.scan, lambda h, x: (outer(h.sin(), inner(h, x)), None), x[0], x)

    megabytes, _ = growth(run, 1000, len(cells))
    print(megabytes, next(loads))


if __name__ == "__main__":
    main()
