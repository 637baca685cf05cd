"""Tells whether two stretches of a tape compute the same."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anyorder import _torch
from anyorder._lowering.tape import Leaf
from anyorder._tracing.log import NO_LOG, Log
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import Recorder


class Mark(NamedTuple):
    """How far a recorder had come."""

    entries: int
    slots: int

    @classmethod
    def of(cls, recorder: Recorder) -> "Mark":
        return cls(len(recorder.tape), recorder.slots)


class Names:
    """Gives two values one name only if the same calls made them, from the same tensors and numbers."""

    def __init__(self, recorder: Recorder, log: Log = NO_LOG) -> None:
        self._recorder, self._log = recorder, log
        self._names: dict[Hashable, int] = {}
        self._tensors: list[Tensor] = []

    def of(self, values: Sequence[Any], since: Mark) -> list[Hashable]:
        given, last_write = self._recorder.given, None
        made: dict[int, Hashable] = {}

        def name(slot: int) -> Hashable:
            return self._outside(given[slot]) if slot in given else made.get(slot, slot)

        slot = since.slots
        for entry in self._recorder.tape[since.entries :]:
            if isinstance(entry, Leaf):
                slot += 1
                continue
            key = entry.call, tuple(map(name, entry.slots)), last_write
            call = self._names.setdefault(key, len(self._names))
            last_write = call if entry.call.written else last_write  # Any tensor may be a view of that one.
            made |= {slot + at: (call, at) for at in range(len(entry.call.specs))}
            slot += len(entry.call.specs)
        return [last_write, *[name(x.slot) if type(x) is Proxy else self._outside(x) for x in values]]

    def _outside(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            self._log.fix(value)
            return repr(value)
        with _torch.without_functions():
            for position, known in enumerate(self._tensors):
                if known is value or self._log.same(are_equal, known, value):
                    return "tensor", position, _torch.version_of(known)
        self._tensors.append(value)
        return self._outside(value)


def are_equal(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) or a.is_meta or _torch.is_recording():
        return False
    return not _torch.any_in_any_sample((a != b) & ((a == a) | (b == b)))
