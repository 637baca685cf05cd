"""Runs the entries of PyTorch's operator database in a fused step, and compares them with the ops themselves."""

import argparse
import json
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from support.op_database.entries import ENTRIES, run_entry
from support.op_database.page import page_for


def main():
    parser = argparse.ArgumentParser(prog="make op-database", description=__doc__)
    parser.add_argument("--samples", type=int, default=12, help="of each entry")
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    parser.add_argument("--entries", type=int, help="draw only this many of them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--page", type=Path, help="write the manual's list here, if nothing is wrong")
    parser.add_argument("--json", type=Path, help="write each entry's outcome here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    names = [name for name in ENTRIES if re.search(options.only, name)]
    names = random.Random(options.seed).sample(names, options.entries) if options.entries else names
    outcomes = []
    for name in names:
        outcomes.append(run_entry(name, options.samples, options.seed, options.backend))
        for fault in outcomes[-1].faults:
            print(f"{name} is wrong: {fault}", flush=True)
    wrong = sum(bool(each.faults) for each in outcomes)
    print(
        f"Of {len(outcomes)} entries, {sum(each.is_fused for each in outcomes)} are fused and {wrong} wrong."
    )
    if options.json:
        options.json.write_text(json.dumps({each.name: each._asdict() for each in outcomes}))
    if options.page and not wrong:
        options.page.write_text(page_for(outcomes), encoding="utf-8")
    sys.exit(bool(wrong))


main()
