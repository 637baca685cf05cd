"""What can be learnt by watching a call and its autograd graph, mostly to explain a fault."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from anyorder._check.probe import Probe, Run, snapshot
from anyorder._check.tree import named_tensors

Node = Any
Gradients = Sequence[Tensor | None]

_KINKED = re.compile("Abs|Relu|Clamp|Threshold|Hardtanh|Maximum|Minimum|VectorNorm|^Norm")
_TO_PYTHON = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__float__",
    "__complex__",
    "data_ptr",
    "__dlpack__",
    "__deepcopy__",
}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_empty", "new_full"}


def nodes(run: Run) -> list[Node]:
    return _closure(
        [y.grad_fn for y in run.outputs], lambda node: [child for child, _ in node.next_functions]
    )


def custom_nodes(run: Run) -> list[Node]:
    """Those of an `autograd.Function` or custom op, in Python or C++."""
    return [node for node in nodes(run) if _is_custom(node)]


def name_of(node: Node) -> str:
    return re.sub(r"Backward(\d*)$", "", node.name())


def custom_ops_by_variable(probe: Probe) -> list[list[str]]:
    """For each variable, the hand-written ops that its gradient passes through."""
    with probe.run() as run:
        parents: dict[Node, list[Node]] = {}
        for node in nodes(run):
            for child, _ in node.next_functions:
                parents.setdefault(child, []).append(node)
        starts = [torch.autograd.graph.get_gradient_edge(leaf).node for leaf in run.leaves]
        paths = [_closure([start], lambda node: parents.get(node, [])) for start in starts]
        return [sorted({name_of(node) for node in path if _is_custom(node)}) for path in paths]


def has_builtin_kinks(probe: Probe) -> bool:
    with probe.run() as run:
        return any(_KINKED.search(node.name()) for node in nodes(run))


def is_torchscript(probe: Probe) -> bool:
    with probe.run() as run:
        return any("DifferentiableGraph" in node.name() for node in nodes(run))


def source_of_nan(probe: Probe) -> str | None:
    """The first op whose backward returns something that is not finite."""
    with probe.run() as run:
        culprits = _watch(
            nodes(run), lambda results, _: not all(g.to_dense().isfinite().all() for g in results)
        )
        run.backward(probe.fresh_cotangents())
    return culprits[0] if culprits else None


def opaque_backwards(probe: Probe) -> dict[str, str]:
    """The hand-written ops whose backward leaves no graph that leads back to its cotangents, and why."""
    with probe.run() as run:
        custom = custom_nodes(run)
        refusing = _watch(
            custom, lambda results, _: any(g.grad_fn and "Error" in g.grad_fn.name() for g in results)
        )
        silent = _watch(
            custom,
            lambda results, cotangents: (
                any(g.requires_grad for g in cotangents)
                and any(not g.requires_grad and g.any() for g in results)
            ),
        )
        run.backward([each.requires_grad_().clone() for each in probe.fresh_cotangents()], create_graph=True)
    return {
        **dict.fromkeys(silent, "returns a gradient that is silently cut from the graph"),
        **dict.fromkeys(refusing, "is marked once_differentiable"),
    }


def watch_for_writes_to_cotangents(run: Run) -> list[str]:
    """The list fills, as a backward runs, with the hand-written ops that change a gradient handed to them."""
    culprits: list[str] = []

    def watch(node: Node) -> None:
        before: list[Tensor] = []

        def remember(cotangents: Gradients) -> None:
            before[:] = snapshot(_present(cotangents))

        def compare(results: Gradients, cotangents: Gradients) -> None:
            if not all(map(identical, before, _present(cotangents))):
                culprits.append(name)
            before.clear()

        name = name_of(node)
        node.register_prehook(remember)
        node.register_hook(compare)

    for node in custom_nodes(run):
        watch(node)
    return culprits


def identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.to_dense(), b.to_dense(), rtol=0, atol=0, equal_nan=True)


class Narrowing(TorchFunctionMode):
    """Finds the coarsest type that a call rounds to along the way, as `x.float()` and autocast do.

    `epsilon` is that of the paths that autograd follows, and `coarsest` that of any tensor at all.
    `has_cut` tells whether numbers left the graph.
    """

    def __init__(self) -> None:
        super().__init__()
        self.epsilon = self.coarsest = 0.0
        self.has_cut = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        target = args[0] if func is Tensor.__setitem__ else result
        sources = [x for x in named_tensors([args, kwargs], "").values() if _is_inexact(x)]
        self.coarsest = max([self.coarsest, *(torch.finfo(x.dtype).eps for x in sources)])
        if not self.has_cut and _is_outside_autograd(func, target):
            self.has_cut = any(getattr(x, "requires_grad", False) for x in sources)
        if isinstance(target, Tensor) and target.is_floating_point():
            wider = [x for x in sources if x.dtype.to_real().itemsize > target.dtype.itemsize]
            # The width first, since a tracer's stand-in for a tensor may not know whether it requires grad.
            if any(x.requires_grad for x in wider):
                self.epsilon = max(self.epsilon, torch.finfo(target.dtype).eps)
        return result


class Reattaching(TorchFunctionMode):
    """Makes `.detach()` and `.data` keep the graph, and records where they are used."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cuts = func in (Tensor.detach, torch.detach) or func == Tensor.data.__get__  # type: ignore[attr-defined]
        if not (cuts and args[0].requires_grad and torch.is_grad_enabled()):
            return func(*args, **(kwargs or {}))
        caller = inspect.stack(context=0)[1]
        if os.path.dirname(caller.filename) == os.path.dirname(__file__):  # The checker's own copies.
            return func(*args)
        self.places[f"{os.path.basename(caller.filename)}:{caller.lineno}"] = None
        return args[0]


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _is_outside_autograd(func: Any, result: Any) -> bool:
    """Whether an op hands on its arguments' values with no graph."""
    name = getattr(func, "__name__", "")
    if name in _TO_PYTHON:
        return True
    if name.endswith("_like") or name in _SHAPE_ONLY:
        return False
    results = named_tensors(result, "").values()
    return any(_is_inexact(y) and not getattr(y, "requires_grad", True) for y in results)


def _is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


def _present(gradients: Gradients) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _watch(watched: Iterable[Node], is_guilty: Callable[[list[Tensor], list[Tensor]], bool]) -> list[str]:
    """The list fills as a backward runs. The test is given what a node returned, and what it received."""
    culprits: list[str] = []
    for node in watched:

        def hook(results: Gradients, cotangents: Gradients, name: str = name_of(node)) -> None:
            if is_guilty(_present(results), _present(cotangents)):
                culprits.append(name)

        node.register_hook(hook)
    return culprits


def _closure(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    seen: dict[Node, None] = {}
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += neighbours(node)
    return list(seen)
