"""Runs the entries of PyTorch's operator database in a fused step, and compares them with the ops."""

import argparse
import json
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from support.op_database.entries import ENTRIES, Outcome, is_fused, run_entry
from support.op_database.page import ops_on, page_for

from anyorder._lowering.table import BORROWED


def _outcomes(names, options):
    """An entry that the log has as right is not run again."""
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    logged = {each.name: each for each in (Outcome(*json.loads(line)) for line in lines)}
    for name in names:
        if name not in logged or logged[name].faults:
            logged[name] = run_entry(name, options.samples, options.seed, options.backend)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(logged[name]), file=log)
    return [logged[name] for name in names]


def main():
    parser = argparse.ArgumentParser(prog="make op-database", description=__doc__)
    parser.add_argument("--samples", type=int, default=6, help="of each entry")
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    parser.add_argument("--entries", type=int, help="draw only this many of them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--log", type=Path, help="a file that lets a run stop and resume")
    parser.add_argument("--page", type=Path, help="write the manual's list here, if nothing is wrong")
    parser.add_argument("--check-page", type=Path, help="require that each op in this list is fused")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Also on the CPU. That kernel has no second derivative, and loses digits at large scores.
    torch.backends.cuda.enable_flash_sdp(False)

    names = [name for name in ENTRIES if re.search(options.only, name)]
    names = random.Random(options.seed).sample(names, options.entries) if options.entries else names
    outcomes = _outcomes(names, options)
    faults = [f"{each.name} is wrong: {fault}" for each in outcomes for fault in each.faults]
    if options.page:
        tried = {name for each in outcomes for name in each.borrowed}
        faults += [f"The decomposition of {name} is borrowed, but not tried." for name in BORROWED - tried]
    if options.check_page:
        listed = ops_on(options.check_page.read_text(encoding="utf-8"))
        faults += [f"{op} is listed, but not fused." for op in listed if not is_fused(op)]
    print(*faults, f"Of {len(names)} entries, {sum(each.is_fused for each in outcomes)} are fused.", sep="\n")
    if options.page and not faults:
        options.page.write_text(page_for(outcomes), encoding="utf-8")
    sys.exit(bool(faults))


main()
