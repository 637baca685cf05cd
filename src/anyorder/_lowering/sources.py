"""Prepares the gradients that a step takes, and tells what they depend on."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from anyorder import _torch
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import LINEAR
from anyorder._lowering.operators import GRADIENT, OWN
from anyorder._lowering.tape import Entry, Leaf, Spec, mapped
from anyorder._lowering.terms import Application, Obstacle, Term, Terms
from anyorder._transforms.analysis import closure, differentiable_reads, upstream

aten = torch.ops.aten

_SAVE_NOTHING = {
    "add",
    "sub",
    "rsub",
    "neg",
    "sum",
    "cat",
    "clone",
    "_to_copy",
    "detach",
    "full",
    "full_like",
}
BY_A_COPY = "take the gradient by h.clone(), by h.detach().requires_grad_(), or with torch.func.grad"


def edges(term: Term) -> Sequence[Term]:
    """The terms to which autograd would link this one."""
    application = term.application
    if application is None or not (term.dtype.is_floating_point or term.dtype.is_complex):
        return ()
    if application.op.overloadpacket in (aten.detach, aten.full_like):
        return ()
    return application.operands


def _behind(terms: Iterable[Term]) -> set[Term]:
    found = set(terms)
    pending = list(found)
    while pending:
        new = set(edges(pending.pop())) - found
        found |= new
        pending += new
    return found


class Links(NamedTuple):
    """How some results hang on a source."""

    first_use: int | None  # The earliest entry of the tape on a path between them, if there is a path.
    leaves: frozenset[int]  # The slots of the leaves behind the results.
    own_leaves: frozenset[int]  # Those behind the source.
    leaf: int | None  # The source's slot, if it is itself a leaf.


@functools.lru_cache(maxsize=256)
def links(tape: tuple[Leaf | Entry, ...], outputs: tuple[int, ...], slot: int) -> Links:
    terms = Terms()
    for entry in tape:
        terms.replay(entry)
    source, behind = terms[slot], _behind([terms[output] for output in outputs])
    uses = [term.application.entry for term in behind if term.application and source in edges(term)]
    leaves = [frozenset([x.position for x in each if x.leaf]) for each in (behind, _behind([source]))]
    first_use = min(uses, default=len(tape)) if source in behind else None
    return Links(first_use, leaves[0], leaves[1], None if source.leaf is None else source.position)


def leaves_behind(tape: Sequence[Leaf | Entry], slots: Sequence[int]) -> tuple[frozenset[int], ...]:
    terms = Terms()
    for entry in tape:
        terms.replay(entry)
    return tuple([frozenset([x.position for x in _behind([terms[slot]]) if x.leaf]) for slot in slots])


def results_apart(scan: Scan, nexts: dict[Term, Term], results: Sequence[Term]) -> frozenset[tuple[int, int]]:
    """The pairs that share saved work only because the scan computes once what the step wrote twice."""
    written, computed = [], []
    for term, result in zip(results, scan.results, strict=False):
        behind = closure([term], lambda x: [nexts[x]] if x in nexts else edges(x))
        made = {x.application for x in behind if x.application is not None}
        written.append(
            {x for x in made if not (x.op.is_view or x.op.overloadpacket.__name__ in _SAVE_NOTHING)}
        )
        nodes = upstream(scan, result.terms, differentiable_reads)
        computed.append({at for at in nodes if scan.nodes[at].op not in LINEAR})
    pairs = itertools.permutations(range(len(results)), 2)
    return frozenset([(a, b) for a, b in pairs if computed[a] & computed[b] and not written[a] & written[b]])


def prepare_gradients(terms: Terms, next_carries: Sequence[Term]) -> None:
    """Gives each source a node of its own, which equal values do not share, and which all its uses read."""
    sources = {each.arguments["source"] for each in terms.applications if each.op is GRADIENT}
    if not sources:
        return
    carries = dict(zip(terms.leaves, next_carries, strict=False))
    for application in terms.applications:
        if application.op is GRADIENT and application.arguments["source"] in carries:
            _check_is_partial(application, carries)

    applications, terms.applications = terms.applications, []
    owned: dict[Term, Term] = {}

    def current(term: Term) -> Term:
        if term in sources and term not in owned:
            (owned[term],) = terms.apply(OWN, {"x": term}, [term])
        return owned.get(term, term)

    for application in applications:
        arguments = {name: mapped(value, Term, current) for name, value in application.arguments.items()}
        if application.op is GRADIENT:
            arguments["x"], arguments["seeds"] = _before_sums(terms, arguments)
        application.arguments, application.operands = arguments, []
        mapped(list(arguments.values()), Term, application.operands.append)
        for result in application.results:
            result.is_invariant &= all(operand.is_invariant for operand in application.operands)
        terms.applications.append(application)


def _check_is_partial(application: Application, carries: dict[Term, Term]) -> None:
    """In the loop, a gradient by a carry also runs through whatever the step before made from that carry."""
    source = application.arguments["source"]
    others = (_behind(application.arguments["x"]) & carries.keys()) - {source}
    made = carries[source]
    is_older = made.is_invariant or (made.leaf is not None and others)
    if is_older or made in _behind([carries[other] for other in others]):
        raise Obstacle(
            application.entry, "takes a gradient by a carry that reaches back into an earlier step", BY_A_COPY
        )


def _before_sums(terms: Terms, arguments: dict[str, Any]) -> tuple[list[Term], list[Term]]:
    """An energy is summed over the batch, but its gradient keeps rows apart. So seeds go behind the sums."""

    def apply(op: Any, like: Term, **given: Any) -> Term:
        return terms.apply(op, given, [Spec((), like.dtype)])[0]

    source = arguments["source"]
    pending, found = list(zip(arguments["x"], arguments["seeds"], strict=True)), []
    while pending:
        term, seed = pending.pop()
        if source not in _behind([term]):
            continue
        made = term.application
        is_number = made is not None and math.prod(term.shape) == math.prod(seed.shape) == 1
        op = made.op.overloadpacket if made is not None and is_number else None
        x, other, alpha = [made and made.arguments.get(name) for name in ("x", "other", "alpha")]
        if is_number and seed.shape:
            seed = apply(aten.view.default, seed, x=seed, size=[])
        if op in (aten.sum, aten.view, aten.clone, _torch.TO_COPY):
            shares = [(x, seed)]
        elif op is aten.mean:
            shares = [(x, apply(aten.div.Tensor, term, x=seed, other=math.prod(x.shape)))]
        elif op is aten.neg:
            shares = [(x, apply(aten.neg.default, term, x=seed))]
        elif op in (aten.add, aten.sub) and alpha == 1:
            shares = [(x, seed), (other, seed if op is aten.add else apply(aten.neg.default, term, x=seed))]
        elif op in (aten.mul, aten.div) and _is_constant(other) and made is not None:
            shares = [(x, apply(made.op, term, **made.arguments | {"x": seed}))]
        elif op is aten.mul and _is_constant(x):
            shares = [(other, apply(aten.mul.Tensor, term, x=seed, other=x))]
        else:
            if seed.shape != term.shape:
                (seed,) = terms.apply(
                    aten.expand.default,
                    {"x": seed, "size": list(term.shape), "implicit": False},
                    [Spec(term.shape, seed.dtype)],
                )
            found.append((term, seed))
            continue
        pending += [(operand, share) for operand, share in shares if isinstance(operand, Term)]
    return [term for term, _ in found], [seed for _, seed in found]


def _is_constant(factor: Any) -> bool:
    return not isinstance(factor, Term) or (factor.is_invariant and not factor.shape)
