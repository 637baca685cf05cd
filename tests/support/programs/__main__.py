"""The long run of random programs. A seed names one program, so `--first SEED --count 1` runs it again."""

import argparse
import faulthandler
import gc
import sys
import time
from collections import Counter

import torch
from support.programs.comparison import FUSED, Disagreement, compare
from support.programs.writing import write

_DISAGREED = "DISAGREED"


def main():
    parser = argparse.ArgumentParser(prog="make fuzz-programs", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--cpu-every", type=int, default=200, help="seeds that it divides compile CPU kernels"
    )
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(20_000)
    verdicts, start = Counter(), time.process_time()
    for done, seed in enumerate(range(options.first, options.first + options.count), 1):
        backend = "eager" if seed % options.cpu_every else "cpu"
        try:
            verdict = compare(write(seed), backend)
            verdicts[f"{verdict} on {backend}" if verdict == FUSED else verdict] += 1
        except Disagreement as error:
            verdicts[_DISAGREED] += 1
            print(f"Seed {seed}: {error}\n", flush=True)
        if done % 500 == 0 or done == options.count:
            print(f"{done} programs in {time.process_time() - start:.0f} s: {dict(verdicts)}", flush=True)
    sys.exit(verdicts[_DISAGREED] > 0)


main()
