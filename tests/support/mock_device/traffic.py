"""What passes between the host and the mock device."""

import contextlib
from types import SimpleNamespace

from support.mock_device.installing import variable

_COUNTERS = "uploads", "blocking_uploads", "reads"


@contextlib.contextmanager
def counted():
    """Gives an object that has the block's counts once it ends. The host waits for each read."""
    counts, before = SimpleNamespace(), {name: variable(name).value for name in _COUNTERS}
    yield counts
    vars(counts).update({name: variable(name).value - before[name] for name in _COUNTERS})


@contextlib.contextmanager
def capturing():
    """As while a CUDA graph is captured, any traffic raises. The work is still done at once."""
    variable("is_capturing").value = True
    try:
        yield
    finally:
        variable("is_capturing").value = False
