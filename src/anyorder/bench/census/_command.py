"""The command line: measures the loops, prints the tables, and saves them."""

import argparse
import json
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from anyorder.bench._machine import processor, versions
from anyorder.bench.census._case import Maker
from anyorder.bench.census._idioms import IDIOMS
from anyorder.bench.census._measuring import Outcome, measure
from anyorder.bench.census._packages import PACKAGES
from anyorder.bench.census._report import draw, each_loop, summary

_PROGRAM = "python -m anyorder.bench.census"


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a loop could not be run, or disagreed with its unfused self."""
    options = _parse(arguments)
    packages, idioms = _measured(PACKAGES, options), _measured(IDIOMS, options)
    outcomes, software = packages + idioms, versions()
    for each in packages:
        with suppress(metadata.PackageNotFoundError):
            software[each.source] = metadata.version(each.source)
    command = f"{_PROGRAM} {shlex.join(arguments)}".strip()
    tables = [
        each_loop("Public packages", "Package", packages),
        each_loop("Idioms", "Model", idioms),
        summary(packages, idioms),
    ]
    page = "\n".join(
        [
            f"`{command}` on {processor()}; {', '.join(map(' '.join, software.items()))}.\n",
            *[f"- {each.source}, {each.loop}: {told}" for each in outcomes for told in each.as_written],
            *[f"\n{table.markdown()}" for table in tables if table.rows],
            *[f"- FAULT: {each.source}, {each.loop}: {each.fault}" for each in outcomes if each.fault],
        ]
    )
    print(page)
    record = {"command": command, "machine": processor(), "versions": software}
    found = {"packages": list(map(asdict, packages)), "idioms": list(map(asdict, idioms))}
    (options.output / "census.json").write_text(json.dumps(record | found, indent=1))
    (options.output / "census.md").write_text(page, encoding="utf-8")
    if options.seconds:
        draw(packages or idioms, processor(), options.chart or options.output / "census.png")
    return int(any(each.fault for each in outcomes))


def _measured(makers: Mapping[tuple[str, str], Maker], options: argparse.Namespace) -> list[Outcome]:
    outcomes = []
    for (source, loop), make in makers.items():
        if options.only is None or source in options.only:
            print(f"  {source}: {loop}", file=sys.stderr, flush=True)
            outcomes.append(measure(source, loop, make, options.agreement, options.seconds))
    return outcomes


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM, description="Runs public loops with and without fuse. `make census` installs them."
    )
    add, sources = parser.add_argument, list(dict.fromkeys(source for source, _ in (*PACKAGES, *IDIOMS)))
    add("--only", nargs="+", choices=sources, metavar="NAME", help=", ".join(sources))
    add("--agreement", action=argparse.BooleanOptionalAction, default=True, help="compare results in float64")
    add(
        "--seconds", type=float, default=0.5, help="of timing for each job; 0 for none (default: %(default)s)"
    )
    add("--output", type=Path, default=Path("bench-results"), help="a folder (default: %(default)s)")
    add("--chart", type=Path, help="a PNG file (default: census.png in the output folder)")
    options = parser.parse_args(arguments)
    if not 0 <= options.seconds < math.inf:
        parser.error(f"--seconds must be finite and not negative, but got {options.seconds}")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart must be in a folder that exists, but got {options.chart}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder that can be made: {error}")
    return options
