"""Stores checkpoints, pickles and an exported program, which the tests of every later release must open.

Run it once for each release: PYTHONPATH=tests python tools/store_fixtures.py
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from support.layer_kinds import KINDS, make, results, sequences
from support.stored_models import Scanning, fused_objects, wrapped_layers

import anyorder


def store_checkpoints(path: Path) -> None:
    modules, x = {kind: make(kind) for kind in KINDS}, sequences()
    with torch.no_grad():
        checkpoints = {
            "input": x,
            "results": {kind: results(module, x) for kind, module in modules.items()},
            "state_dicts": {kind: module.state_dict() for kind, module in modules.items()},
        }
    torch.save(checkpoints, path)


def store_with_results(callables: dict[str, Any], path: Path) -> None:
    with torch.no_grad():
        torch.save({name: (each, results(each, sequences())) for name, each in callables.items()}, path)


def store_program(path: Path) -> None:
    free = {0: torch.export.Dim("T", min=2), 1: torch.export.Dim("B", min=2)}
    program = torch.export.export(Scanning(), (sequences(),), dynamic_shapes=(free,))
    for node in program.graph.nodes:  # They hold the paths of this checkout.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


FILES: dict[str, Callable[[Path], None]] = {
    "checkpoints.pt": store_checkpoints,
    "modules.pt": lambda path: torch.save({kind: make(kind) for kind in KINDS}, path),
    "wrapped.pt": lambda path: store_with_results(wrapped_layers(), path),
    "fused.pt": lambda path: store_with_results(fused_objects(), path),
    "program.pt2": store_program,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=anyorder.__version__, help="the name of the folder")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    options = parser.parse_args()
    folder = Path(__file__).parents[1] / "tests" / "integrations" / "fixtures" / options.release
    for name in options.files:
        if (folder / name).exists():
            parser.error(f"{folder / name} exists. A release's files are never rewritten.")
    folder.mkdir(exist_ok=True)
    for name in options.files:
        torch.manual_seed(0)
        FILES[name](folder / name)


if __name__ == "__main__":
    main()
