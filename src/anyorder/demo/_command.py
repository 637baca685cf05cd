"""The command line: trains the GAN, then reports its quality and its speed."""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor, distributed

import anyorder
from anyorder.demo._data import (
    CREDIT,
    independent_gaussians,
    italy_power_demand,
    read_series,
    sliced_wasserstein,
    split,
)
from anyorder.demo._gan import CRITIC_STEPS, Gan, in_process_group, place_in_group
from anyorder.demo._picture import check_picture_path, draw

_SAMPLES = 2000
_CURVE_POINTS = 28
_TIMED_STEPS = 9


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _check(options)
        training, held_out = split(read_series(options.data) if options.data else italy_power_demand())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    source = _printable(options.data.name) if options.data else CREDIT

    if distributed.is_available() and distributed.is_torchelastic_launched():
        distributed.init_process_group("gloo")
    rank, ranks = place_in_group()
    reports = rank == 0
    if reports:
        print(f"{source}\n{len(training)} series to train on, and {len(held_out)} held out")
        if ranks > 1:
            print(f"Training on {ranks} ranks, which share each batch")
    gan = Gan(training, options.rounds, options.seed)
    seconds, curve = _train(gan, options.rounds, held_out, reports)
    if in_process_group():
        distributed.destroy_process_group()
    if not reports:
        return

    baselines = {
        "independent Gaussians": sliced_wasserstein(independent_gaussians(training, _SAMPLES), held_out),
        "the training set": sliced_wasserstein(training, held_out),
    }
    draw(options.output, source, held_out, gan.sample(_SAMPLES), curve, baselines)
    print(f"Trained for {options.rounds} rounds in {seconds:.1f} s, compiling included")
    print(f"Sliced Wasserstein distance to the held-out series: {curve[options.rounds]:.3f}")
    for name, distance in baselines.items():
        print(f"  for {name}: {distance:.3f}")
    print(f"Saved the picture as {_printable(str(options.output))}")
    _compare_with_eager(training)
    if options.compare_sru:
        _compare_with_sru(training, held_out, options, seconds)


def _train(gan: Gan, rounds: int, held_out: Tensor, reports: bool = True) -> tuple[float, dict[int, float]]:
    """Returns the seconds spent in training steps, and the distance by round."""
    from tqdm import tqdm

    seconds, curve = 0.0, {}
    progress = tqdm(range(1, rounds + 1), unit="round", disable=not reports, mininterval=0.5)
    for done in progress:
        seconds += _seconds(gan.train_round)
        if reports and (rounds - done) % max(rounds // _CURVE_POINTS, 1) == 0:
            curve[done] = sliced_wasserstein(gan.sample(_SAMPLES), held_out)
            progress.set_postfix(distance=f"{curve[done]:.3f}", refresh=False)
    return seconds, curve


def _compare_with_eager(training: Tensor) -> None:
    gan = Gan(training, rounds=1, seed=0)

    def step_milliseconds() -> float:
        return 1e3 * statistics.median(_seconds(gan.critic_step) for _ in range(_TIMED_STEPS))

    fused = step_milliseconds()
    with anyorder.backend("eager"):
        eager = step_milliseconds()
    print(f"Critic step: {fused:.1f} ms, and {eager:.1f} ms on the eager backend ({eager / fused:.1f} times)")


def _compare_with_sru(training: Tensor, held_out: Tensor, options: argparse.Namespace, ours: float) -> None:
    """The same training with the `sru` package's layers. Rounds cost alike, so a few tell the time."""
    warnings.filterwarnings("ignore", module=r"sru\.")  # About CUDA, and about running on a CPU.
    try:
        import sru
    except (OSError, RuntimeError) as error:
        sys.exit(
            f"The sru package failed to build itself. It needs ninja and a C++ compiler on PATH: {error}"
        )
    rounds = min(options.compare_sru, options.rounds)
    seconds, curve = _train(Gan(training, options.rounds, options.seed, sru.SRU), rounds, held_out)
    total = seconds * options.rounds / rounds
    outcome = (
        f"to a distance of {curve[rounds]:.3f}" if rounds == options.rounds else f"so {total:.0f} s for all"
    )
    print(
        f"The sru package: {rounds} rounds in {seconds:.1f} s, {outcome} ({total / ours:.1f} times our time)"
    )


def _printable(name: str) -> str:
    """A file's name may hold control characters and bytes of no encoding, which neither prints nor draws."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m anyorder.demo",
        description=f"Trains a WGAN-GP with an SRU critic, by default on {CREDIT}.",
    )
    add = parser.add_argument
    add("data", nargs="?", type=Path, help="your own series: a .npy file of shape (N, T) or (N, T, F)")
    add("--rounds", type=int, default=500, help=f"of {CRITIC_STEPS} critic steps each (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and the batches (default: %(default)s)")
    add("--output", type=Path, default=Path("demo.png"), help="the picture (default: %(default)s)")
    add("--compare-sru", type=int, metavar="ROUNDS", help="also time this many rounds with the sru package")
    return parser


def _check(options: argparse.Namespace) -> None:
    """Finds what would otherwise fail only after the training."""
    for flag, rounds in (("--rounds", options.rounds), ("--compare-sru", options.compare_sru)):
        if rounds is not None and rounds < 1:
            raise ValueError(f"{flag} must be at least 1, but got {rounds}")
    needs = ["matplotlib", "tqdm"]
    needs += [] if options.data else ["sktime"]
    needs += ["sru"] if options.compare_sru else []
    if missing := [package for package in needs if find_spec(package) is None]:
        raise ValueError(f"the demo needs more packages: run pip install {' '.join(missing)}")
    check_picture_path(options.output)
