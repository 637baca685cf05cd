"""Random loops in random callers, with `fuse` and without. Each program that disagrees is kept as a file."""

import argparse
import gc
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from support.programs.loops.callers import write
from support.programs.loops.comparison import Disagreement, verdict_on_source
from support.programs.loops.shrinking import shrink


def main():
    parser = argparse.ArgumentParser(prog="make fuzz-loops", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these, and print those that disagree")
    parser.add_argument("--shrink", action="store_true", help="cut down each program that disagrees")
    parser.add_argument("--simple", action="store_true", help="call each loop once, and take two derivatives")
    parser.add_argument(
        "--compile-every", type=int, default=200, metavar="N", help="seeds, on the CPU backend"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz-loops"))
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # It imports much, which the cycle collector then need not walk.
    gc.freeze()
    gc.set_threshold(20_000)
    verdicts, start = Counter(), time.process_time()
    for done, seed in enumerate(seeds, 1):
        backend = "eager" if (seed + 1) % options.compile_every else "cpu"
        source = write(seed, backend, options.simple)
        try:
            verdicts[verdict_on_source(source, backend)] += 1
        except Disagreement as error:
            verdicts["DISAGREED"] += 1
            source = shrink(source, error.topic, backend) if options.shrink else source
            options.folder.mkdir(parents=True, exist_ok=True)
            (path := options.folder / f"seed_{seed}.py").write_text(source)
            print(f"{path}: {error}", *[source] * bool(options.seeds), sep="\n", flush=True)
        if done % 500 == 0 or done == len(seeds):
            shares = ", ".join(
                f"{name} {count} ({count / done:.0%})" for name, count in verdicts.most_common()
            )
            print(f"{done} programs in {time.process_time() - start:.0f} s: {shares}", flush=True)
    if verdicts["DISAGREED"]:
        sys.exit("Run one again with: PYTHONPATH=tests python FILE")


if __name__ == "__main__":
    main()
