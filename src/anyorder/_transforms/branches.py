"""Shares a launch's results among nodes of autograd's graph, where one node would differ from the loop.

A backward frees what a node has saved, and visits all that the node is linked to. So results whose graphs
share no saved tensor in the loop get separate nodes, and so do results that lead to different parts of the
outside graph. Most launches have one branch.
"""

from collections import defaultdict
from typing import NamedTuple

from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import LINEAR
from anyorder._transforms.analysis import closure, differentiable_reads, downstream, upstream
from anyorder._transforms.dependence import inputs_behind, inputs_of_results
from anyorder._transforms.derivation import positions
from anyorder._transforms.keeping import Keep, behind_derivatives, with_keeps

_MOST_TOLD_APART = 8  # A longer delay line would cost a node for each of its places.

Links = tuple[frozenset[int], ...]  # For each result, the inputs that need a gradient and lead to it.


class Branch(NamedTuple):
    results: frozenset[int]  # Those that it returns, the saved ones included.
    inputs: frozenset[int]  # Those that it is linked to.
    cut: tuple[int, ...]  # The others that need a gradient.
    serves: frozenset[int]  # The visible results for whose backward it keeps enough.
    overlaps: frozenset[int]  # The visible results whose graphs a backward through it would free in part.
    keep: Keep
    # The exposed inputs that only its visible results lead to. A second backward must not come to these.
    spared: tuple[int, ...]

    def for_saved(self) -> "Branch":
        """The branch of a node that returns only the saved results."""
        return self._replace(inputs=self.inputs.difference(self.spared), cut=self.cut + self.spared)


class Branching(NamedTuple):
    scan: Scan  # With its saved results.
    branches: tuple[Branch, ...]  # Each comes before any whose work it could take over.
    partial: tuple[int, ...]  # The inputs that lead to some of the results that have a graph, but not to all.


def links_of(scan: Scan, steps: int, wanted: tuple[bool, ...]) -> Links:
    links = []
    for position, inputs in enumerate(inputs_of_results(scan, steps)):
        # A backward of the user's own may read a tensor that its forward does not.
        customs = [at for at in behind_derivatives(scan, [position]) if scan.nodes[at].op is Op.CUSTOM]
        read = upstream(
            scan, [arg for at in customs for arg in scan.nodes[at].args[1:]], differentiable_reads
        )
        own = inputs.intersection(positions(wanted))
        links.append(own and own | read.intersection(positions(wanted)))
    for value, witness in scan.result_witnesses:
        links[witness] = links[value]
    return tuple(links)


def _saved_behind(scan: Scan, result: int, saving: set[int]) -> set[tuple[int, int]]:
    """The nodes whose tensors a result's graph holds, each with how many steps before the last it ran.

    The even and the odd steps of `h, before = f(before), h` have separate graphs.
    """
    ends = scan.results[result].terms
    if len(scan.carries) > _MOST_TOLD_APART:
        return {(at, 0) for at in saving & upstream(scan, ends, differentiable_reads)}
    found: set[tuple[int, int]] = set()
    wanted = set(ends)
    for age in range(2 * len(scan.carries) + 1):
        reached = closure(wanted, lambda at: differentiable_reads(scan.nodes[at]))
        found |= {(at, age) for at in saving.intersection(reached) - scan.carries.keys()}
        wanted = {scan.next_value(at) for at in reached if at in scan.carries}
        wanted.update(() if scan.results[result].role is Role.CARRY else ends)
    return found


def branching(scan: Scan, links: Links, varying: tuple[bool, ...], exposed: frozenset[int]) -> Branching:
    """`exposed` are the inputs that a needless visit could harm. With no graph at all there is no branch."""
    linked, graphs = frozenset().union(*links), [at for at, inputs in enumerate(links) if inputs]
    wanted = tuple([at in linked for at in range(len(scan.inputs))])
    saving = {at for at in downstream(scan, linked, differentiable_reads) if scan.nodes[at].op not in LINEAR}
    behind = {at: _saved_behind(scan, at, saving) for at in graphs}
    behind |= {witness: behind[value] for value, witness in scan.result_witnesses if value in behind}
    value_of = {at: at for at in graphs} | {witness: value for value, witness in scan.result_witnesses}
    overlaps = {
        a: frozenset(
            [b for b in graphs if behind[a] & behind[b] and (value_of[a], value_of[b]) not in scan.apart]
        )
        for a in graphs
    }
    members: dict[tuple[frozenset[int], frozenset[int]], list[int]] = defaultdict(list)
    # A result that is linked to more than its own inputs draws a pruned backward into the ops that read it.
    # Exact links cost no launch if a sibling has them all, and so can take over the work.
    edges = {
        at: links[at] if any(links[at] < other for other in links) else linked - exposed | links[at]
        for at in graphs
    }
    for at in sorted(graphs, key=lambda at: (-len(edges[at]), -len(overlaps[at]))):
        members[overlaps[at], edges[at]].append(at)
    served = {own: frozenset([at for at in graphs if overlaps[at] <= own]) for own, _ in members}
    fuller, keeps = with_keeps(scan, list(served.values()), wanted)
    keep_of = dict(zip(served, keeps, strict=True))

    branches: list[Branch] = []
    partial = {at for at in linked if any(at not in links[result] for result in graphs)}
    for (own, inputs), results in members.items():
        # Saved results stay outputs even if unread, since nothing else would own them.
        saved = keep_of[own].saved if len(members) > 1 else range(len(links), len(fuller.results))
        constants = [] if branches else [at for at, each in enumerate(links) if not each]
        cut = tuple([at for at in positions(varying) if at not in inputs])
        partial |= (unsaved := inputs & _behind_nothing_saved(fuller, len(links), keep_of[own]))
        returned, spared = frozenset([*results, *constants, *saved]), tuple(sorted(unsaved & exposed))
        branches.append(Branch(returned, inputs, cut, served[own], own, keep_of[own], spared))
    return Branching(fuller, tuple(branches), tuple(sorted(partial)))


def _behind_nothing_saved(scan: Scan, visible: int, keep: Keep) -> set[int]:
    """The inputs that no gradient depends on, such as an output's bias. None if nothing is saved."""
    behind = inputs_behind(scan, visible, None, tuple([at in keep.saved for at in range(len(scan.results))]))
    return {at for at in keep.dropped if keep.saved and not behind[at]}
