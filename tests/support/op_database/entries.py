"""Runs the trials of one entry of the database."""

import random
import zlib
from typing import NamedTuple
from unittest import mock

import torch
from support.op_database.comparison import ONE_ROW, PER_ROW, REFUSED, WRONG, Verdict, judge
from support.op_database.departures import NO_VALUES, is_unspecified, tolerance_for, with_one_right_result
from support.op_database.trials import failing_calls, trials_of
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves

from anyorder import _torch

# It would hide that a call draws, and it reseeds the generator within the step.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

ENTRIES = {entry.full_name: entry for entry in database.op_db if entry.name not in NO_VALUES}
_MOST_ELEMENTS = 3000
_EMPTY = "uses an empty tensor"  # No op is fused then.


class Outcome(NamedTuple):
    name: str
    op: str  # Several entries may test one op.
    compared: int  # Trials that were fused, and agreed.
    is_fused: bool
    is_differentiable: bool
    refusals: list[str]
    faults: list[str]
    borrowed: list[str]  # The ops whose decomposition by PyTorch was asked for.


def _verdicts(name, count, seed, backend):
    """`count` samples of float64, and a third as many of each other dtype."""
    entry, chooser = ENTRIES[name], random.Random(zlib.crc32(name.encode()) + seed)
    dtypes, found = _dtypes(entry), []
    for dtype in dtypes:
        order = 2 if dtype in (torch.float64, torch.complex128) and entry.supports_autograd else 0
        samples = list(_samples(entry, dtype, bool(order), seed))
        wanted = count if dtype is dtypes[0] else -(-count // 3)
        for sample in chooser.sample(samples, min(wanted, len(samples))):
            for trial in trials_of(entry.op, entry.inplace_variant, sample, chooser, order):
                if dtype is dtypes[0] or trial.label.startswith(("one row", "batch", "in place")):
                    found.append((dtype, trial, sample, _judge(name, trial, backend)))
    errors = entry.error_inputs("cpu") if entry.error_inputs_func else ()
    failing = failing_calls(entry.op, errors)
    return found + [(None, trial, None, _judge(name, trial, backend)) for trial in failing]


def run_entry(name, count, seed, backend="eager"):
    with mock.patch.object(_torch, "decomposition_of", wraps=_torch.decomposition_of) as asked:
        found = _verdicts(name, count, seed, backend)
    entry = ENTRIES[name]
    dtypes = _dtypes(entry)
    main = [verdict for dtype, trial, _, verdict in found if dtype in dtypes[:1] and trial.label == "one row"]
    return Outcome(
        name,
        entry.name,
        sum(verdict.kind in (ONE_ROW, PER_ROW) for *_, verdict in found),
        any(verdict.kind in (ONE_ROW, PER_ROW) for verdict in main),
        any(verdict.order for verdict in main),
        sorted(
            {verdict.detail for verdict in main if verdict.kind == REFUSED and _EMPTY not in verdict.detail}
        ),
        [
            f"{trial.label}, {dtype}: {verdict.detail[:300]} | {_describe(sample)}"
            for dtype, trial, sample, verdict in found
            if verdict.kind == WRONG
        ],
        sorted({call.args[0].overloadpacket.__name__ for call in asked.call_args_list}),
    )


def is_fused(op):
    """Whether any sample of the op is, if this PyTorch has any."""
    entries = [entry for entry in ENTRIES.values() if entry.name == op]
    for entry in entries:
        for sample in _samples(entry, _dtypes(entry)[0], False, 0):
            trial = next(trials_of(entry.op, None, sample, random, 0), None)
            if trial and judge(trial).kind in (ONE_ROW, PER_ROW):
                return True
    return not entries


def _dtypes(entry):
    dtypes = (torch.float64, torch.float32, torch.int64, torch.bool, torch.uint8, torch.complex128)
    return [dtype for dtype in dtypes if entry.supports_dtype(dtype, "cpu")]


def _judge(name, trial, backend):
    trial = with_one_right_result(name, trial)
    # Far from zero, the formulas of derivatives lose digits, each in its own way.
    verdict = judge(trial, backend, max(tolerance_for(name), 1e-4 if trial.label == "large" else 0))
    is_a_value = verdict.kind == WRONG and verdict.detail.startswith("order")
    is_excused = is_a_value and is_unspecified(
        name, f"{trial.label}, {trial.tensors[0].dtype}, {verdict.detail[:7]}"
    )
    return Verdict("unspecified") if is_excused else verdict


def _samples(entry, dtype, requires_grad, seed):
    def is_usable(sample):
        tensors = [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]
        return all(x.layout is torch.strided and 0 < x.numel() <= _MOST_ELEMENTS for x in tensors)

    torch.manual_seed(seed)
    return filter(is_usable, entry.sample_inputs("cpu", dtype, requires_grad, set_seed=False))


def _describe(sample):
    def brief(x):
        if isinstance(x, (list, tuple)):
            return [*map(brief, x)]
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x

    return sample and (brief([sample.input, *sample.args]), {k: brief(x) for k, x in sample.kwargs.items()})
