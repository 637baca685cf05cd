"""Launches a plan with several paths so that each result's graph holds only what the taken paths put there.

The kernel links a result to whatever any path would. But after a step that detaches or resets its state, the
state has no gradient by what came before, and not a gradient of zero.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from torch import Tensor

from anyorder._loops.operands import Call
from anyorder._loops.plan import Plan, launch

Links = tuple[frozenset[int], ...]
Reach = tuple[int, ...]  # For each result, the slots that it is linked to, as the bits of a number.


@functools.lru_cache(maxsize=1024)
def _after(carries: tuple[int, ...], wanted: int, before: Reach, links: Links) -> Reach:
    carried = dict(zip(carries, before, strict=False))
    found = [
        functools.reduce(operator.or_, [carried.get(slot, 1 << slot) for slot in slots], 0) & wanted
        for slots in links
    ]
    return (*found[: len(carries)], *map(operator.or_, found[len(carries) :], before[len(carries) :]))


def launch_linked(plan: Plan, call: Call, taken: Sequence[int], following: Sequence[int]) -> list[Tensor]:
    """Results that the kernel would link to too much get a launch of their own, with that detached.

    That is not needed if the difference is gone after the `following` steps, of which nothing stays in sight.
    """
    count, carries = len(taken), tuple([slot for slot, _ in plan.operands[: plan.carries]])
    given = {slot: each.make(call, range(count)[:: plan.direction]) for slot, each in plan.operands}
    call.values[-1].prepare(given)
    wanted = sum(1 << slot for slot, x in given.items() if getattr(x, "requires_grad", False))
    ways = [path.links for path in plan.paths]
    after = functools.partial(_after, carries, wanted)
    start = (*[1 << slot for slot in carries], *[0] * (len(ways[0]) - len(carries)))
    exact = functools.reduce(after, map(ways.__getitem__, taken), start)
    used = functools.reduce(operator.or_, exact, 0)
    merged = tuple([frozenset().union(*each) for each in zip(*ways, strict=True)])
    loose = tuple([linked & used for linked in functools.reduce(after, [merged] * count, start)])
    later = {functools.reduce(after, map(ways.__getitem__, following), each) for each in (exact, loose)}

    def launch_linked_to(linked: int) -> list[Tensor]:
        cut = {slot: x.detach() for slot, x in given.items() if (wanted & ~linked) >> slot & 1}
        return launch(plan, call, count, given | cut)

    apart = {at: linked for at, linked in enumerate(exact) if linked != loose[at] and len(later) > 1}
    others = {}
    for linked in set(apart.values()) - {0}:
        put_back = plan.generators(call)
        others[linked] = launch_linked_to(linked)
        put_back()
    results = launch_linked_to(used)
    for at, linked in apart.items():
        results[at] = others[linked][at] if linked else results[at].detach()
    return results
