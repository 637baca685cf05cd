"""The long run of random cells. It goes in seeded batches and logs each cell, so it can stop and resume."""

import argparse
import faulthandler
import hashlib
import json
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from support.fuzzing.cases import cases
from support.fuzzing.comparison import AGREED, compare
from support.fuzzing.search import for_each

_BATCH = 100
_FAULT = "FAULT"


class Run:
    def __init__(self, backend, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.backend, self._log, self._latest = backend, folder / f"{backend}.jsonl", folder / "latest.txt"
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        self.entries = {entry["cell"]: entry for entry in map(json.loads, lines)}
        self._tried = {key for key, entry in self.entries.items() if entry["verdict"] != _FAULT}

    def agreed(self):
        return [entry for entry in self.entries.values() if entry["verdict"] == AGREED]

    def until(self, count, first_seed):
        """Starts with the cells that failed before, in case they have been mended."""
        faults = [entry["seed"] for entry in self.entries.values() if entry["verdict"] == _FAULT]
        seed = max([first_seed, *(entry["seed"] for entry in self.entries.values())])
        for self._seed in sorted(set(faults)):
            for_each(cases(self.backend), self._try, _BATCH, self._seed)
        while len(self.agreed()) < count:
            self._seed, seed = seed, seed + 1
            for_each(cases(self.backend), self._try, _BATCH, self._seed)
            print(self.summary(), flush=True)

    def _try(self, case):
        """Each cell counts once, whatever surrounds it."""
        key = hashlib.sha1(repr(case.cell).encode()).hexdigest()[:16]
        if key in self._tried:
            return
        self._tried.add(key)
        self._latest.write_text(repr(case))  # A stray access ends the process.
        start = time.process_time()
        try:
            verdict = compare(case, self.backend)
        except Exception:
            verdict = _FAULT
            print(f"Fault in batch {self._seed}:\n{case!r}\n{traceback.format_exc(-4)}", flush=True)
        entry = {"cell": key, "seed": self._seed, "verdict": verdict, "order": case.order}
        entry |= {"mapped": len(case.chain) > case.order, "seconds": round(time.process_time() - start, 2)}
        self.entries[key] = entry
        with self._log.open("a") as log:
            print(json.dumps(entry), file=log)

    def verdicts(self):
        return Counter(entry["verdict"] for entry in self.entries.values())

    def summary(self):
        orders = sorted(Counter(entry["order"] for entry in self.agreed()).items())
        mapped = sum(entry["mapped"] for entry in self.agreed())
        seconds = sum(entry["seconds"] for entry in self.entries.values())
        counts = f"{dict(self.verdicts())}, by order {dict(orders)}, {mapped} under vmap"
        return f"{self.backend}: {counts}, {seconds:.0f} s"


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("--cpu", type=int, default=5000, help="cells that must agree on the CPU backend")
    parser.add_argument("--triton", type=int, default=300, help="and under Triton's interpreter")
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    parser.add_argument(
        "--log", type=Path, default=Path("build/fuzz"), help="a folder; empty it to start again"
    )
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")  # The plain loop's, about slow paths under vmap.
    torch.set_num_threads(1)
    runs = [Run(backend, options.log) for backend in ("cpu", "triton")]
    for run in runs:
        run.until(getattr(options, run.backend), options.seed)
    print("\n".join(run.summary() for run in runs))
    sys.exit(any(run.verdicts()[_FAULT] for run in runs))


main()
