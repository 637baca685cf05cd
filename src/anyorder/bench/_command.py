"""The command line: runs sections, prints their tables, and saves them."""

import argparse
import json
import math
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from anyorder.bench._chart import draw_charts
from anyorder.bench._costs import COSTS
from anyorder.bench._examples import EXAMPLES
from anyorder.bench._losses import CASES
from anyorder.bench._machine import processor, versions
from anyorder.bench._models import MODELS
from anyorder.bench._problems import CELLS, Shape
from anyorder.bench._sections import DEFAULT_SECTIONS, PEERS, SECTIONS
from anyorder.bench._session import Session
from anyorder.bench._sizes import CHANGING
from anyorder.bench._tables import Table
from anyorder.bench._torch_jobs import TORCH_JOBS

_PROGRAM = "python -m anyorder.bench"


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if one of our steps failed or disagreed with a peer's. An absent peer is no failure."""
    options = _parse(arguments)
    session = Session(
        options.cells,
        options.shapes,
        options.jobs,
        options.peers,
        options.rounds,
        options.turn,
        options.compile_limit,
    )
    command = f"{_PROGRAM} {shlex.join(arguments)}".strip()
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    pages = [f"`{command}` on {processor()}; {software}. One layer, in float32.\n"]
    print(pages[0], flush=True)

    tables: list[Table] = []
    for name in options.sections or DEFAULT_SECTIONS:
        start = time.perf_counter()
        with closing(session):
            for table in SECTIONS[name](session):
                if table.rows:
                    tables.append(table)
                    pages.append(table.markdown())
                    print(pages[-1], flush=True)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        # Saved after every section, so that an interrupted run keeps what it has.
        notes = {"skipped": session.skipped, "faults": session.faults}
        record = {"command": command, "machine": processor(), "versions": versions(), **notes}
        text = json.dumps({**record, "tables": [asdict(table) for table in tables]}, indent=1)
        (options.output / "results.json").write_text(text)
        (options.output / "results.md").write_text("\n".join([*pages, *_notes(session)]), encoding="utf-8")

    try:
        for path in draw_charts(tables, processor(), options.output):
            print(f"Drew {path}", file=sys.stderr)
    except ImportError as error:
        session.skip(f"the charts: {error}")
    print("\n".join(_notes(session)))
    print(f"Saved results.md and results.json in {options.output}", file=sys.stderr)
    if not tables and not session.skipped:
        print("The selection matches nothing in these sections.", file=sys.stderr)
        return 1
    return 1 if session.faults else 0


def _notes(session: Session) -> list[str]:
    return [f"- Skipped {note}" for note in session.skipped] + [f"- FAULT: {note}" for note in session.faults]


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Times anyorder beside its peers, which the package's `bench` extra installs.",
        epilog="sections:\n"
        + "\n".join(f"  {name:12}{section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, metavar="NAME", help="see below")
    cells = (*CELLS, "LayerNormLSTM", "DNC", *EXAMPLES, *MODELS, *CASES, *CHANGING, *COSTS)
    add("--cells", nargs="+", choices=cells)
    add("--shapes", nargs="+", type=_shape, metavar="T,B,H[,I]", help="in place of each section's own")
    add("--jobs", nargs="+", choices=TORCH_JOBS, metavar="JOB", help=", ".join(TORCH_JOBS))
    add("--peers", nargs="*", choices=[peer.name for peer in PEERS], help="with no name, time anyorder alone")
    add("--rounds", type=int, default=Session.rounds, help="turns for each contender (default: %(default)s)")
    add("--turn", type=float, default=Session.turn_seconds, help="seconds in a turn (default: %(default)s)")
    add(
        "--compile-limit",
        type=float,
        default=Session.compile_seconds,
        metavar="SECONDS",
        help="for each first call of torch.compile; 0 leaves that peer out (default: %(default)s)",
    )
    add("--output", type=Path, default=Path("bench-results"), help="a folder (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {options.rounds}")
    if not 0 <= options.compile_limit < math.inf:
        parser.error(f"--compile-limit must be a finite number of seconds, but got {options.compile_limit}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder that can be made: {error}")
    return options


def _shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
