"""Runs the entries of PyTorch's operator database in a fused step, and compares them with the ops."""

import argparse
import random
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from support.op_database.entries import ENTRIES, is_fused, run_entry
from support.op_database.page import ops_on, page_for

from anyorder._bridge import torch_private
from anyorder._frontend.lowering.table import BORROWED


def main():
    parser = argparse.ArgumentParser(prog="make op-database", description=__doc__)
    parser.add_argument("--samples", type=int, default=12, help="of each entry")
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    parser.add_argument("--entries", type=int, help="draw only this many of them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--page", type=Path, help="write the manual's list here, if nothing is wrong")
    parser.add_argument("--check-page", type=Path, help="require that each op in this list is fused")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    names = [name for name in ENTRIES if re.search(options.only, name)]
    names = random.Random(options.seed).sample(names, options.entries) if options.entries else names
    outcomes, faults = [], []
    with mock.patch.object(torch_private, "decomposition_of", wraps=torch_private.decomposition_of) as asked:
        for name in names:
            outcomes.append(run_entry(name, options.samples, options.seed, options.backend))
            faults += [f"{name} is wrong: {fault}" for fault in outcomes[-1].faults]
    if options.page:
        tried = {call.args[0].overloadpacket.__name__ for call in asked.call_args_list}
        faults += [f"The decomposition of {name} is borrowed, but not tried." for name in BORROWED - tried]
    if options.check_page:
        listed = ops_on(options.check_page.read_text(encoding="utf-8"))
        faults += [f"{op} is listed, but not fused." for op in listed if not is_fused(op)]
    print(*faults, f"Of {len(names)} entries, {sum(each.is_fused for each in outcomes)} are fused.", sep="\n")
    if options.page and not faults:
        options.page.write_text(page_for(outcomes), encoding="utf-8")
    sys.exit(bool(faults))


main()
