"""Stores a checkpoint and a pickle of each kind of layer, which the tests of every later release must open.

Run it once for each release: PYTHONPATH=tests python tools/store_fixtures.py
"""

import sys
from pathlib import Path

import torch
from support.layer_kinds import KINDS, make, results, sequences

import anyorder


def main() -> None:
    folder = Path(__file__).parents[1] / "tests" / "integrations" / "fixtures" / anyorder.__version__
    if folder.exists():
        sys.exit(f"{folder} exists. A release's files are never rewritten.")
    modules, x = {kind: make(kind) for kind in KINDS}, sequences()
    with torch.no_grad():
        checkpoints = {
            "input": x,
            "results": {kind: results(module, x) for kind, module in modules.items()},
            "state_dicts": {kind: module.state_dict() for kind, module in modules.items()},
        }
    folder.mkdir(parents=True)
    torch.save(checkpoints, folder / "checkpoints.pt")
    torch.save(modules, folder / "modules.pt")


if __name__ == "__main__":
    main()
