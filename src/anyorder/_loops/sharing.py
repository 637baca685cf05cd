"""Which of a settled step's tensors share memory or history, where later code could tell a copy from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from types import CellType
from typing import Any

from torch import Tensor

from anyorder._ir.scan import Scan
from anyorder._loops.aliases import memories
from anyorder._loops.joins import Joins
from anyorder._loops.operands import Members, Numbers, Slices
from anyorder._loops.paths import Ending
from anyorder._loops.recording import Argument, LoopRecorder
from anyorder._loops.settling import Settling
from anyorder._loops.state import State
from anyorder._loops.tables import ListTable, TensorTable
from anyorder._loops.values import Branch, leaves_of
from anyorder._loops.verdicts import KEEP_A_CLONE, WITHOUT_CHANGE, Learnt, Unsteady, is_looked_at
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.sources import leaves_behind, links
from anyorder._lowering.tape import Effect, Entry
from anyorder._tracing.differentiating.state import AutogradState
from anyorder._tracing.recording.proxy import Proxy
from anyorder._transforms.analysis import closure
from anyorder._transforms.hazards import has_hazard


class Sharing:
    """It needs the whole tape. `nexts` has the slot of each carry's next value."""

    def __init__(
        self,
        recorder: LoopRecorder,
        state: State,
        settling: Settling,
        endings: Sequence[Ending],
        joins: dict[Hashable, tuple[Joins, CellType]],
        nexts: dict[Argument, int],
        rings: Sequence[ListTable],
    ) -> None:
        self._rings = rings
        self._recorder, self._state, self._settling, self._endings = recorder, state, settling, endings
        self._joins, self._nexts, self._roots = joins, nexts, memories(tuple(recorder.tape))

    def _root(self, tensor: Tensor) -> int:
        return self._roots[self._recorder.slot_of(tensor)][0]

    def is_changed(self, real: Tensor) -> bool:
        return any(self._roots[x.slot][1] for x in self._recorder.in_place[id(real)].nexts)  # type: ignore[attr-defined]

    def changing_paths(self, autograd: AutogradState) -> list[list[bool]]:
        """For each tensor that needs a gradient and is changed in place, whether each path changes it."""
        found, slot_of = [], self._recorder.slot_of
        for carry in self._recorder.in_place.values():
            if self._needs_gradient(carry.proxy, autograd):
                found.append([self._roots[slot_of(x)][1] for x in carry.nexts])
        for table, items in self._settling.written.items():
            if isinstance(table, TensorTable) and any(
                self._needs_gradient(x.tensor, autograd) for x in items.values()
            ):
                sides = [map(slot_of, ending.items.get(table, {}).values()) for ending in self._endings]
                found.append([any(x in table.assigned or self._roots[x][1] for x in side) for side in sides])
        return [changes for changes in found if any(changes)]

    def _carried(self) -> list[Tensor]:
        return [x for carry in self._settling.in_state for x in carry.nexts]

    def _outside(self) -> set[int]:
        recorder = self._recorder
        given = [
            slot for slot, x in recorder.given.items() if not (isinstance(x, Tensor) and recorder.is_made(x))
        ]
        inputs = [
            x.proxy.slot
            for x in recorder.arguments
            if x not in self._nexts and not isinstance(x.operand, Numbers)
        ]
        return {self._roots[slot][0] for slot in (*given, *inputs, *recorder.borrowed)}

    def is_outside(self, slot: int) -> bool:
        return self._roots[slot][0] in self._outside()

    def aliases(self, template: Any) -> frozenset[Hashable]:
        """The carries whose tensors are in it, or share memory with those that are."""
        roots = {self._root(leaf) for leaf in leaves_of(template) if type(leaf) is Proxy}
        return frozenset([carry.proxy.slot for carry in self._nexts if self._root(carry.proxy) in roots])

    def learn_unchanged(self) -> None:
        """After `mask = mask.contiguous()`, the variable may well hold the same tensor at every step."""
        for carry, name in self._settling.in_state.items():
            if all(self._root(x) == self._root(carry.proxy) for x in carry.nexts):
                self._recorder.lessons.fixed.add(name)
                raise Learnt

    def replacing_paths(self) -> list[tuple[int, frozenset[int]]]:
        """A launch does not change the tensor that such a carry starts with, so a step must have made it."""
        recorder, found = self._recorder, []
        changed = {self._roots[slot][0] for slot in recorder.own_copies}
        for carry in self._settling.used_up:
            paths = frozenset([at for at, x in enumerate(carry.nexts) if self._root(x) not in changed])
            if not paths:
                raise Unsteady("changes a tensor in place and keeps what may be a view of it", WITHOUT_CHANGE)
            found.append((recorder.hold(recorder.start_of(carry)), paths))
        return found

    def check_changes(self) -> None:
        """A kept view would show what later steps do to a tensor that they change in place."""
        self._check_copies()
        stored = [x for table in self._rings for x, _ in table.stored]
        listed = [x for _, output in self._settling.kept() for x in output.sides]
        kept = Counter(map(self._root, [*self._carried(), *listed, *stored]))
        owns = [x for carry in self._recorder.in_place.values() for x in carry.nexts]
        owns += [
            x
            for e in self._endings
            for table, items in e.items.items()
            if isinstance(table, TensorTable)
            for x in items.values()
        ]
        if any(self._root(x) in kept for x in owns):
            raise Unfusable("keeps a view of a tensor that it changes in place", KEEP_A_CLONE)
        recorder = self._recorder
        if recorder.has_gradients and any(
            recorder.start_of(x).requires_grad for x in recorder.in_place.values()
        ):
            calls = [entry.call for entry in recorder.tape if isinstance(entry, Entry)]
            if any(x.effect is Effect.WRITE and x.is_detached for call in calls for x in call.instructions):
                # It would keep its node in the graph, and a launch gives it a new one.
                raise Unfusable("changes a tensor with a history while gradients are off", WITHOUT_CHANGE)
        shared = self._outside() | {self._root(carry.proxy) for carry in self._nexts}
        for carry in self._settling.used_up:
            if any(kept[self._root(x)] > 1 or self._root(x) in shared for x in carry.nexts):
                raise Unfusable(
                    "changes in place a state that the step before also kept elsewhere", WITHOUT_CHANGE
                )
        for path, ending in enumerate(self._endings):
            held = [x for key, (_, x) in ending.stores.items() if key in self._state.entered]
            branches = Counter(
                map(id, _branches([*held, *[x for items in ending.items.values() for x in items.values()]]))
            )
            if any(branches[id(sides[path])] > 1 for sides in self._settling.spent):
                raise Unfusable(
                    "changes a container that the step before also kept elsewhere", "change a copy"
                )

    def _check_copies(self) -> None:
        """A ring holds copies of its items, and a tensor that grows gives copies of its last steps."""
        recorder = self._recorder
        copied = [(slot, 0) for slot in recorder.borrowed]
        copied += [(recorder.slot_of(x), since) for table in self._rings for x, since in table.stored]
        for slot, since in copied:
            calls = [entry for entry in recorder.tape[since:] if isinstance(entry, Entry)]
            changed = {self._roots[entry.slots[at]][0] for entry in calls for at in entry.call.written}
            if self._roots[slot][0] in changed:
                raise Unfusable("changes in place an item of a list, or of its outputs", WITHOUT_CHANGE)

    def rings_to_fill(self, autograd: AutogradState, scan: Scan) -> list[tuple[int, list[int]]]:
        """For each ring that needs a gradient, its size and the formulas of the places that a step writes.

        A launch links all items alike, and so gives zero for None to what reaches only items that nobody
        reads. That cannot show once steps have replaced every item, if all steps have the same sources.
        """
        found = []
        for table in self._rings:
            assert table.ring is not None
            if self._needs_gradient(table.ring.proxy, autograd):
                is_known = table.stored_at and None not in table.stored_at and len(self._endings) == 1
                if not is_known or self._has_passing_source(table.ring) or has_hazard(scan):
                    reason = "picks from a list of tensors that need a gradient, at uneven places"
                    raise Unfusable(reason, "keep them in one tensor")
                found.append((len(table.owner), [at for at in table.stored_at if at is not None]))
        return found

    def _has_passing_source(self, ring: Argument) -> bool:
        """Whether something that needs a gradient reaches the ring's items at some steps only."""
        recorder, behind = self._recorder, self._ever_behind(ring.proxy)[1]
        lasting = {x for x, at in self._nexts.items() if x is not ring and x.proxy.slot in self._behind([at])}
        return any(
            getattr(recorder.starts.get(each.proxy.slot), "requires_grad", False)
            for each in recorder.arguments
            if each.proxy.slot in behind and each not in lasting
            if each in self._nexts or isinstance(each.operand[0], Members)
        )

    def kept_containers(self) -> int:
        """How many that the loop began with may go into a list. A launch would put copies there."""
        state, entered = self._state, self._state.entered
        items = [_changeable([x for each in e.items.values() for x in each.values()]) for e in self._endings]
        older = {key for each in items for key, branch in each.items() if state.is_as_entered(branch)}
        for ending, own in zip(self._endings, items, strict=True) if older else ():
            held = _changeable([ending.stores.get(key, old)[1] for key, old in entered.items()])
            if held.keys() & (older | own.keys()):
                raise Unfusable("adds one container to a list at several steps", "add a copy")
        return len(_changeable([x for _, x in entered.values()])) if older else 0

    def check_lists(self, autograd: AutogradState) -> list[Tensor]:
        """Gives the tensors that go into lists at whose single items anyone may look."""
        recorder, outside, kept = self._recorder, self._outside(), self._settling.kept()
        # A carry that a step gets is what the step before made.
        before = {self._root(x.proxy): {self._root(each) for each in x.nexts} for x in self._nexts}
        slots: dict[int, set[int]] = {}
        for _, output in kept:
            for root in _reached(map(self._root, output.sides), before):
                slots.setdefault(root, set()).add(recorder.slot_of(output.tensor))
        found = []
        for table, output in kept:
            roots, joins = _reached(map(self._root, output.sides), before), self._joins.get(table.key)
            is_held = any(x in _reached(before.get(x, ()), before) for x in roots)
            is_shared = bool(roots & outside) or (is_held and not (joins and joins[0].is_at_once))
            is_shared |= joins is None and any(len(slots[x]) > 1 for x in roots)
            tests = max(len(ending.decisions) for ending in self._endings)
            if is_shared and not (joins and joins[0].is_at_once and tests <= joins[0].own_tests):
                raise Unfusable("keeps one tensor in two places, and one may be changed later", KEEP_A_CLONE)
            if joins is None:
                if self._needs_gradient(output.tensor, autograd):
                    raise is_looked_at()
                found.append(output.tensor)
        return found

    def steps_to_spread(self, slot: int) -> int:
        """After so many more steps, one step's input is behind the same carries as every earlier one's."""
        carries = [carry.proxy.slot for carry in self._nexts]
        behind = leaves_behind(self._recorder.tape, [*self._nexts.values()])
        seen = [{slot}]
        while seen[-1] not in seen[:-1]:
            seen.append({carry for carry, read in zip(carries, behind, strict=True) if read & seen[-1]})
        if seen[-1] != seen[-2]:
            raise Unfusable("may give some items of its list of inputs no gradient", "stack the inputs first")
        return len(seen) - 3

    def _behind(self, slots: Iterable[int]) -> frozenset[int]:
        """The leaves to which autograd would link these, within one step."""
        slots = tuple(slots)
        return links(tuple(self._recorder.tape), slots, slots[0]).leaves if slots else frozenset()

    def _ever_behind(self, tensor: Tensor) -> tuple[set[int], frozenset[int]]:
        """The tensor with the next values of the carries behind it, and the leaves behind all those."""
        nexts, found = {carry.proxy.slot: slot for carry, slot in self._nexts.items()}, frozenset[int]()
        slots = {self._recorder.slot_of(tensor)}
        while (behind := self._behind(sorted(slots))) != found:
            found, slots = behind, slots | {nexts[slot] for slot in behind if slot in nexts}
        return slots, found

    def _needs_gradient(self, tensor: Tensor, autograd: AutogradState) -> bool:
        recorder = self._recorder
        if not (tensor.is_floating_point() or tensor.is_complex()) or recorder.gradients_since is None:
            return False
        slots, found = self._ever_behind(tensor)
        real = recorder.given | recorder.starts
        real |= {
            x.proxy.slot: recorder.held[x.operand[0].at]
            for x in recorder.arguments
            if isinstance(x.operand[0], Slices)
        }
        has_own_leaves = any(
            links(tuple(recorder.tape), tuple(slots), x).first_use is not None for x in autograd.requiring
        )
        return has_own_leaves or any(getattr(real.get(slot), "requires_grad", False) for slot in found)


def _branches(templates: Iterable[Any]) -> Iterable[Branch]:
    for template in templates:
        if type(template) is Branch:
            yield template
            yield from _branches(template.members)


def _changeable(templates: Iterable[Any]) -> dict[int, Branch]:
    return {id(x): x for x in _branches(templates) if not issubclass(x.cls, tuple)}


def _reached(roots: Iterable[int], edges: dict[int, set[int]]) -> set[int]:
    return closure(roots, lambda root: edges.get(root, ()))
