"""Scans over the same steps that feed one another. A chain's derivative is a chain that saves nothing.

In reverse mode it runs the chain again, now saving, and then each scan's own derivative. So what is saved
lives only while one chain runs, at every order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyorder._ir.graph import Graph
from anyorder._ir.scan import Input, Scan
from anyorder._transforms import dependence
from anyorder._transforms.analysis import upstream
from anyorder._transforms.derivation import Derivative, Origin, positions
from anyorder._transforms.jvp import jvp
from anyorder._transforms.saving import with_saved
from anyorder._transforms.vjp import vjp

GIVEN = -1


class Place(NamedTuple):
    link: int  # Or GIVEN, for the chain's own operands.
    position: int


class Filled(NamedTuple):
    number: int
    port: Input


Term = Place | Filled
Sum = tuple[Term, ...]  # With no terms, it is absent.


class Link(NamedTuple):
    scan: Scan
    visible: int
    order: int
    operands: tuple[Sum, ...]

    def flags(self, places: Iterable[Term]) -> tuple[bool, ...]:
        found = set(places)
        return tuple([not found.isdisjoint(operand) for operand in self.operands])

    @property
    def strict(self) -> int:
        return 0 if self.order else self.visible


@dataclass(frozen=True, eq=False)
class Chain:
    inputs: tuple[Input, ...]
    links: tuple[Link, ...]
    results: tuple[Sum, ...]

    def port(self, term: Term) -> Input:
        if isinstance(term, Filled):
            return term.port
        if term.link == GIVEN:
            return self.inputs[term.position]
        scan = self.links[term.link].scan
        role, (index, *_) = scan.results[term.position]
        return Input(role, scan.nodes[index].shape, scan.nodes[index].dtype)


class Derived(NamedTuple):
    """Its operands are the original's, and then the seeds that are present."""

    chain: Chain
    targets: list[int]  # Whose derivative each result is.


def chain_of(scan: Scan, order: int, present: tuple[bool, ...]) -> Chain:
    operands = tuple([(Place(GIVEN, at),) if flag else () for at, flag in enumerate(present)])
    results = tuple([(Place(0, at),) for at in range(len(scan.results))])
    return Chain(scan.inputs, (Link(scan, len(results), order, operands),), results)


def constant_results(chain: Chain, steps: int, varying: tuple[bool, ...]) -> list[int]:
    active: set[Term] = {Place(GIVEN, at) for at in positions(varying)}
    for number, link in enumerate(chain.links):
        active.update(_varying_results(number, link, steps, link.flags(active)))
    floats = [at for at, terms in enumerate(chain.results) if chain.port(terms[0]).dtype.is_float]
    return [at for at in floats if active.isdisjoint(chain.results[at])]


def _varying_results(number: int, link: Link, steps: int, varying: tuple[bool, ...]) -> Iterator[Place]:
    constant = dependence.constant_results(link.scan, link.strict, steps, varying)
    for at, dtype in enumerate(link.scan.result_dtypes):
        if dtype.is_float and at not in constant:
            yield Place(number, at)


def pull_back(chain: Chain, steps: int, seeded: tuple[bool, ...], wanted: tuple[bool, ...]) -> Derived:
    inputs, links = list(chain.inputs), []
    active: set[Term] = {Place(GIVEN, at) for at in positions(wanted)}
    for number, link in enumerate(chain.links):
        flags = link.flags(active)
        links.append(link._replace(scan=with_saved(link.scan, link.visible, flags)) if any(flags) else link)
        active.update(_varying_results(number, links[-1], steps, flags))
    shares: dict[Term, Sum] = defaultdict(tuple)

    def pass_back(terms: Sum, share: Term) -> None:
        for term in terms:
            shares[term] += (share,) if term in active else ()

    for at in positions(seeded):
        pass_back(chain.results[at], Place(GIVEN, len(inputs)))
        inputs.append(chain.port(chain.results[at][0]))
    for number, link in reversed(list(enumerate(links))):
        seeds = [shares[Place(number, at)] for at in range(len(link.scan.results))]
        if not any(seeds):
            continue
        has_seed = tuple(map(bool, seeds))
        derivative = vjp(link.scan, link.visible, has_seed, link.flags(active))
        assert derivative is not None
        found = _append(links, number, derivative, seeds)
        if link.order == 0:  # Behind a step function PyTorch gives zeros, and not None.
            behind = positions(tuple(dependence.inputs_behind(link.scan, link.strict, steps, has_seed)))
            found = {at: found.get(at, Filled(0, link.scan.inputs[at])) for at in behind}
        for at, share in found.items():
            pass_back(link.operands[at], share)
    return _derived(inputs, links, [shares[Place(GIVEN, at)] for at in range(len(chain.inputs))])


def push_forward(chain: Chain, seeded: tuple[bool, ...]) -> Derived:
    inputs, links = list(chain.inputs), list(chain.links)
    tangents: dict[Term, Term] = {}
    for at in positions(seeded):
        tangents[Place(GIVEN, at)] = Place(GIVEN, len(inputs))
        inputs.append(inputs[at])

    def tangent(terms: Sum) -> Sum:
        return tuple([tangents[term] for term in terms if term in tangents])

    for number, link in enumerate(chain.links):
        seeds = list(map(tangent, link.operands))
        if any(seeds):
            found = _append(links, number, jvp(link.scan, tuple(map(bool, seeds))), seeds)
            tangents |= {Place(number, at): share for at, share in found.items()}
    return _derived(inputs, links, list(map(tangent, chain.results)))


def _append(links: list[Link], number: int, derivative: Derivative, seeds: Sequence[Sum]) -> dict[int, Term]:
    """Adds a link for the derivative of another. Returns its results, by their targets."""
    link, scan = links[number], derivative.scan

    def operand(origin: Origin, at: int, port: Input) -> Sum:
        match origin:
            case Origin.OPERAND:
                return link.operands[at]
            case Origin.RESULT:
                return (Place(number, at),)
            case Origin.SEED:
                return seeds[at]
        return (Filled(1, port),) if origin is Origin.ONE else ()

    operands = [operand(*source, port) for source, port in zip(derivative.sources, scan.inputs, strict=True)]
    links.append(Link(scan, len(scan.results), link.order + 1, tuple(operands)))
    targets = enumerate(derivative.targets)
    return {target: Place(len(links) - 1, at) for at, target in targets if target is not None}


def _derived(inputs: list[Input], links: list[Link], results: list[Sum]) -> Derived:
    targets = [at for at, terms in enumerate(results) if terms]
    return Derived(Chain(tuple(inputs), tuple(links), tuple([results[at] for at in targets])), targets)


class Task(NamedTuple):
    link: Link
    places: list[Place]  # Of its results.
    spent: set[Term]  # What no later task reads.


def tasks(chain: Chain) -> list[Task]:
    """The launches that run a chain, each cut down to the results that are read. They have no derivatives."""
    needed, found = {term for terms in chain.results for term in terms}, []
    for number, link in reversed(list(enumerate(chain.links))):
        read = [at for at in range(len(link.scan.results)) if Place(number, at) in needed]
        if read:
            lean, kept = _only(link, read)
            places = [Place(number, at) for at in kept]
            spent = {*places, *(term for terms in lean.operands for term in terms)} - needed
            found.append(Task(lean, places, spent))
            needed |= spent.difference(places)
    return found[::-1]


def unread_inputs(chain: Chain) -> frozenset[int]:
    """A witness counts as read, since it has a derivative."""
    sums = [*chain.results, *[terms for task in tasks(chain) for terms in task.link.operands]]
    sums += [link.operands[at] for link in chain.links for _, at in link.scan.input_witnesses]
    read = set[Term]().union(*sums)
    return frozenset([at for at in range(len(chain.inputs)) if Place(GIVEN, at) not in read])


def _only(link: Link, read: list[int]) -> tuple[Link, list[int]]:
    """Also returns the results that stay, which include the carries that those need."""
    scan, graph = link.scan, Graph()
    roots = [carry for carry, at in scan.carries.items() if at in read]
    roots += [term for at in read for term in scan.results[at].terms]
    roots += [] if scan.live is None else [scan.live]
    needed = upstream(scan, roots)
    inputs = [at for at in range(len(scan.inputs)) if at in needed]
    if not any(link.operands[at] for at in inputs):  # A launch learns its device from an operand.
        return link, list(range(len(scan.results)))
    values = {at: graph.input(*scan.inputs[at]) for at in inputs}
    graph.replay(scan.nodes, values, needed)
    kept = sorted({*read, *(at for carry, at in scan.carries.items() if carry in needed)})
    results = [(scan.results[at].role, [values[term] for term in scan.results[at].terms]) for at in kept]
    live = None if scan.live is None else values[scan.live]
    lean = graph.finish_like(scan, results, live=live)
    operands = tuple([link.operands[at] for at in inputs])
    return Link(lean, sum(at < link.visible for at in kept), link.order, operands), kept
