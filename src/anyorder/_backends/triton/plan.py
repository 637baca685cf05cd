"""Cuts a scan into stages: library calls, the fused kernels between them, and at most one loop."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._backends.triton import library
from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.fused import Fused, Runner, Sizes, Target
from anyorder._backends.triton.lanes import is_left_to_pytorch
from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Input, Role, Scan
from anyorder._ir.signatures import REDUCTIONS, TERMS, VIEWS
from anyorder._transforms.analysis import closure, downstream
from anyorder._transforms.excerpts import cut_out
from anyorder._transforms.schedule import Phase, Schedule

MakeRunner = Callable[[Scan, Target], Runner]


def needs_library(scan: Scan, node: Node) -> bool:
    """Outside a loop that is one kernel, PyTorch runs such an op."""
    return node.op is Op.MATMUL or is_left_to_pytorch(scan, node)


class Stage(NamedTuple):
    """Tensors are numbered: the scan's operands, then its results, then buffers between stages."""

    run: Runner
    reads: list[int]
    writes: list[int]


class Plan:
    """A Runner for any scan. Work that feeds no carry joins the loop unless it needs a library call."""

    def __init__(
        self, schedule: Schedule, target: Target, make_loop: MakeRunner = Fused, sums_in_loop: bool = False
    ) -> None:
        """With `sums_in_loop`, the loop also takes large sums of its state that feed no carry."""
        self.loop: Runner | None = None
        self._scan = scan = schedule.scan
        self._target = target
        self._stages: list[Stage] = []
        self._ports = list(scan.inputs)
        # The tensor that holds each node at every step. An initial carry does not.
        self._stored = {index: index for index in range(len(scan.inputs)) if index not in scan.carries}
        self._unwritten: dict[int, list[int]] = {}
        # For each total: the terms that PyTorch sums as it computes them, and those that are values.
        self._terms: dict[int, tuple[list[int], list[int]]] = {}
        for role, terms in scan.results:
            tensor = self._buffer(role, terms[0])
            if role is Role.SEQUENCE:
                self._unwritten.setdefault(terms[0], []).append(tensor)
            elif role is not Role.CARRY:
                summing = [term for term in terms if scan.nodes[term].op in TERMS]
                self._terms[tensor] = summing, [term for term in terms if term not in summing]
        self._library = {
            index
            for index, node in enumerate(scan.nodes)
            if schedule.phases[index] is not Phase.LOOP and needs_library(scan, node)
        }
        if sums_in_loop:
            sums = {
                i
                for i in self._library
                if scan.nodes[i].op in REDUCTIONS and schedule.phases[i] is Phase.AFTER
            }
            calls = {i for i in self._library - sums if schedule.phases[i] is Phase.AFTER}
            self._library -= sums - downstream(scan, calls)
        self._add_stages(schedule.phases, make_loop)
        self._last_use = {tensor: stage for stage in self._stages for tensor in stage.reads + stage.writes}

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        tensors = dict(enumerate([*operands, *results]))
        for stage in self._stages:
            for tensor in stage.writes:
                if tensor not in tensors:
                    role, shape, dtype = self._ports[tensor]
                    tensors[tensor] = results[0].new_empty(
                        sizes.leading_axes(role) + shape, dtype=TORCH_DTYPES[dtype]
                    )
            stage.run(sizes, [tensors[i] for i in stage.reads], [tensors[i] for i in stage.writes])
            for tensor in stage.reads:
                if self._last_use[tensor] is stage:
                    tensors.pop(tensor, None)

    def _add_stages(self, phases: Sequence[Phase], make_loop: MakeRunner) -> None:
        scan = self._scan
        early = {index for index, phase in enumerate(phases) if phase is Phase.BEFORE}
        late = {i for i in downstream(scan, self._library - early) if scan.nodes[i].op not in TERMS}
        factors = {arg for summing, _ in self._terms.values() for i in summing for arg in scan.nodes[i].args}
        summed = {term for _, others in self._terms.values() for term in others}
        needed = {*self._unwritten, *factors, *(arg for index in late for arg in scan.nodes[index].args)}

        self._add_parallel((self._library | set(self._unwritten) | factors | summed) & early)
        partial_sums: dict[int, int] = {}
        if scan.carries:
            partial_sums = self._add_loop(needed - early - late, summed - needed - early - late, make_loop)
        self._add_parallel((set(self._unwritten) | factors | summed) & late)
        for tensor, (summing, others) in self._terms.items():
            ready = [partial_sums[term] for term in others if term in partial_sums]
            rest = [arg for index in summing for arg in scan.nodes[index].args]
            rest += [term for term in others if term not in partial_sums]
            nodes = [scan.nodes[index] for index in summing]
            run = functools.partial(library.add_up, nodes, len(ready), self._target.half)
            self._stages.append(Stage(run, ready + [self._stored[index] for index in rest], [tensor]))

    def _add_loop(self, kept: set[int], summed: set[int], make_loop: MakeRunner) -> dict[int, int]:
        """Returns the tensor that holds each summed node's total over time."""
        scan = self._scan
        known = self._stored | {carry: carry for carry in scan.carries}
        partial_sums = {index: self._buffer(Role.ROW, index) for index in sorted(summed)}
        writes = [(scan.next_value(carry), len(scan.inputs) + at) for carry, at in scan.carries.items()]
        stage = self._stage(make_loop, known, [*writes, *partial_sums.items(), *self._destinations(kept)])
        self.loop = stage.run
        self._stages.append(stage)
        return partial_sums

    def _add_parallel(self, wanted: set[int]) -> None:
        """Work for all steps at once: each round is one fused kernel, then the library calls that it fed."""
        nodes = self._scan.nodes
        while True:
            missing = closure(wanted, lambda i: () if i in self._stored else nodes[i].args) - set(
                self._stored
            )
            blocked: set[int] = set()
            calls = []
            for index in sorted(missing):
                if not blocked.isdisjoint(nodes[index].args):
                    blocked.add(index)
                elif index in self._library:
                    blocked.add(index)
                    calls.append(index)
            fed = {arg for index in calls for arg in nodes[index].args} & missing
            ready = {i for i in wanted - blocked if i in missing or i in self._unwritten}
            if fed or (ready and not calls):
                known = dict(self._stored)
                self._add_fused(known, self._destinations(fed | ready))
            if not calls:
                return
            for index in calls:
                self._add_library_call(index)

    def _add_fused(self, known: dict[int, int], writes: Sequence[tuple[int, int]]) -> None:
        """In as many kernels as it takes. What they write joins `known`."""
        try:
            self._stages.append(self._stage(Fused, known, writes))
        except DoesNotFit:
            if len(writes) == 1:
                self._add_in_halves(known, *writes[0])
            else:
                self._add_fused(known, writes[: len(writes) // 2])
                self._add_fused(known, writes[len(writes) // 2 :])
        for index, tensor in writes:
            known.setdefault(index, tensor)

    def _add_in_halves(self, known: dict[int, int], index: int, tensor: int) -> None:
        """For one value that is too much for a kernel. PyTorch runs an op that is too much by itself."""
        nodes = self._scan.nodes
        missing = closure([index], lambda i: () if i in known else nodes[i].args) - {index, *known}
        # Views and constants cost nothing to repeat, and may be far larger than what they are made from.
        work = sorted(i for i in missing if nodes[i].args and nodes[i].op not in VIEWS)
        earlier = set(work[: (len(work) + 1) // 2])
        read = closure([index], lambda i: () if i in known or i in earlier else nodes[i].args)
        if first := sorted(read & earlier or missing.intersection(nodes[index].args)):
            self._add_fused(known, [(i, self._buffer(Role.SEQUENCE, i)) for i in first])
            self._add_fused(known, [(index, tensor)])
        else:
            reads = [known[arg] for arg in nodes[index].args]
            self._stages.append(Stage(library.call_of(nodes[index], self._target), reads, [tensor]))

    def _add_library_call(self, index: int) -> None:
        node = self._scan.nodes[index]
        tensor, *copies = self._unwritten.pop(index, None) or [self._buffer(Role.SEQUENCE, index)]
        if copies:
            self._unwritten[index] = copies
        self._stored[index] = tensor
        reads = [self._stored[arg] for arg in node.args]
        self._stages.append(Stage(library.call_of(node, self._target), reads, [tensor]))

    def _destinations(self, indices: Iterable[int]) -> list[tuple[int, int]]:
        """Each node with each tensor that it is about to be written to: its results, or else a new buffer."""
        writes = []
        for index in sorted(indices):
            tensors = self._unwritten.pop(index, None) or [self._buffer(Role.SEQUENCE, index)]
            self._stored.setdefault(index, tensors[0])
            writes += [(index, tensor) for tensor in tensors]
        return writes

    def _buffer(self, role: Role, index: int) -> int:
        """Numbers a new tensor with a node's shape and dtype."""
        node = self._scan.nodes[index]
        self._ports.append(Input(role, node.shape, node.dtype))
        return len(self._ports) - 1

    def _stage(self, make: MakeRunner, known: Mapping[int, int], writes: Sequence[tuple[int, int]]) -> Stage:
        """Runs the part of the body between the `known` nodes and those to write."""
        part, reads = cut_out(
            self._scan,
            {index: self._ports[tensor].role for index, tensor in known.items()},
            [(self._ports[tensor].role, index) for index, tensor in writes],
        )
        return Stage(make(part, self._target), [known[i] for i in reads], [tensor for _, tensor in writes])
