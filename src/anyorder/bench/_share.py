"""The share of a step's time that is in generated code. The rest is Python, copies and other ops."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from anyorder._bridge import warm

SHARE = "% in generated code"


def percent_in_generated_code(step: Callable[[], Mapping[str, Any]], seconds: float) -> float:
    """The median over calls, for about this long. It is timed apart, since the clocks slow a small call."""
    from anyorder._backends.cpu.variants import Entry, Variant

    inside, entry_of = list[float](), Variant.entry

    def timed_entry(variant: Variant) -> Entry:
        run = entry_of(variant)

        def timed(plan: object, pointers: bytes) -> None:
            start = time.perf_counter()
            run(plan, pointers)
            inside.append(time.perf_counter() - start)

        return timed

    shares = list[float]()
    with mock.patch.object(Variant, "entry", timed_entry), mock.patch.object(warm, "known", {}):
        step()  # Its launches are planned again, now with clocks.
        deadline = time.perf_counter() + seconds
        while not shares or time.perf_counter() < deadline:
            inside.clear()
            start = time.perf_counter()
            step()
            shares.append(100 * sum(inside) / (time.perf_counter() - start))
    return statistics.median(shares)
