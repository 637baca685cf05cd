"""Refuses a critic's gradient whose graph leaves out something that the gradient depends on.

PyTorch takes whatever a hand-written backward computes outside autograd for a constant, with no error. So
each such backward is watched, and one whose graph lacks a tensor that it was given is run again, on copies,
to learn whether that tensor matters. What its graph cannot show is left to `penalty_slopes`. The critic
itself is never called again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from anyorder import _torch
from anyorder._bridge.autograd_graph import nodes_behind, nodes_from
from anyorder._functional.penalty_slopes import Gap, gaps_in

Gradients = Sequence[Tensor | None]

_COMPILED_NAME = "CompiledFunction"
_COMPILED = (
    "the critic ran through torch.compile, and PyTorch cannot differentiate compiled code twice. "
    "Pass the uncompiled critic here; the compiled one can still score real and fake data."
)
_REMEDY = "Write that backward in differentiable operations, on the Function's saved inputs and outputs."
_OPAQUE = f"is marked once_differentiable, or runs in NumPy, in a kernel or under no_grad. {_REMEDY}"
_PARTLY_OPAQUE = f"reads a tensor outside autograd, by .detach(), NumPy, no_grad or a kernel. {_REMEDY}"
_UNSEEN = f"uses something that its forward worked out, or detaches one use of a tensor. {_REMEDY}"

# These nodes are meant to raise when reached, but are not linked to the weights. `autograd.grad` and
# `backward(inputs=...)` therefore prune them, and the penalty would add nothing, with no error.
_DEAD_ENDS = {
    "CompiledFunctionBackwardBackward": _COMPILED,
    "torch::autograd::Error": (
        f"the critic calls an autograd.Function whose backward is marked once_differentiable. {_REMEDY}"
    ),
}
# Our own Functions are differentiable to any order. Most of PyTorch's carry hooks, which must not run twice.
_TRUSTED = ("anyorder.", "torch.")
_UNTRUSTED = ("torch._library", "torch.distributions", "torch.cuda.graphs", "torch.xpu.graphs")


class Suspect(NamedTuple):
    """A call of an op whose backward has gaps in its graph, and the node that made each of its arguments."""

    function: type
    node: Any  # None within a fused step.
    gaps: list[Gap]
    sources: dict[int, list[Any]]


@contextlib.contextmanager
def collecting_suspects(is_wanted: bool, sees_weights: bool) -> Iterator[list[Suspect]]:
    """Under `torch.func` an op is seen where it reaches plain tensors, none of which shows its graph."""
    suspects: list[Suspect] = []

    def observe(function: Any, node: Any) -> Callable[[list[Any]], None] | None:
        def examine(args: list[Any]) -> None:
            reals = {at: x for at, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()}
            varying = [at for at, x in reals.items() if x.numel() and (x.requires_grad or not sees_weights)]
            if varying and (gaps := gaps_in(function, args, varying)):
                with torch.enable_grad():
                    sources = {at: _nodes_of([args[at]]) for at in varying}
                suspects.append(Suspect(function, node, gaps, sources))

        is_tried = _is_untrusted(function) and function.__name__ != _COMPILED_NAME
        return examine if is_tried and not _torch.transforms_active() else None

    with _torch.observing_functions(observe) if is_wanted else contextlib.nullcontext():
        yield suspects


def audited_gradients(
    score: Tensor, points: Sequence[Tensor], suspects: Sequence[Suspect], sees_weights: bool
) -> Gradients:
    """The score's gradients at the points, with a graph.

    Under `torch.func` the weights belong to an outer graph, so any tensor may depend on them.
    """
    watches = [_Watch(node, points, sees_weights) for node in nodes_behind([score]) if _is_foreign(node)]
    with contextlib.ExitStack() as hooks:
        for watch in watches:
            hooks.enter_context(watch.node.register_prehook(watch.before))
            hooks.enter_context(watch.node.register_hook(watch.after))
        gradients = torch.autograd.grad(score, points, create_graph=True, allow_unused=True)
    for watch in watches:
        watch.check()
    for node in nodes_behind(gradient for gradient in gradients if gradient is not None):
        if node.name() in _DEAD_ENDS:
            _refuse(_DEAD_ENDS[node.name()])
    for suspect in suspects:
        # An op that wrote into a view is hidden in another node.
        own = [watch for watch in watches if watch.node is suspect.node]
        own = own or [watch for watch in watches if watch.node.name().endswith("CopySlices")]
        is_placed = sees_weights and suspect.node is not None
        if not is_placed or any(watch.loses(suspect, gap) for watch in own for gap in suspect.gaps):
            _refuse(f"the critic calls {suspect.function.__name__}, whose backward {_UNSEEN}")
    return gradients


class _Watch:
    """One hand-written backward: what it was given, and what it returned towards the critic's input."""

    def __init__(self, node: Any, points: Sequence[Tensor], sees_weights: bool) -> None:
        self.node, self._points, self._sees_weights = node, points, sees_weights
        self._is_python = isinstance(node, BackwardCFunction)
        self._attributes: dict[str, Any] = dict(vars(node)) if self._is_python else {}
        self._cotangents: Gradients = ()
        self._results: dict[int, Tensor] = {}

    def before(self, cotangents: Gradients) -> Gradients | None:
        """After a mean the cotangents are constants, and even a sound backward may record nothing.

        So they are given a graph, unless the op follows no weight.
        """
        if _nodes_of(cotangents) or not self._has_weights([self.node]):
            return None
        zero = self._points[0].flatten()[:0].sum()  # `torch.func` allows no new leaf.
        return tuple(g if g is None else g + zero.to(g) for g in cotangents)

    def after(self, results: Gradients, cotangents: Gradients) -> None:
        self._cotangents = cotangents
        for position, (result, (edge, _)) in enumerate(zip(results, self.node.next_functions, strict=True)):
            if result is not None and edge is not None and _torch.will_execute(edge) is not False:
                self._results[position] = result

    def check(self) -> None:
        results = self._results.values()
        if all(any(result is given for given in self._cotangents) for result in results):
            return
        name = self.node.name().removesuffix("Backward").removesuffix("Generated")
        if any(map(_is_cut, results)) and self._may_depend_on_weights():
            _refuse(
                _COMPILED if name == _COMPILED_NAME else f"the critic calls {name}, whose backward {_OPAQUE}"
            )
        if self._is_python and name != _COMPILED_NAME and self._drops_a_tensor():
            _refuse(f"the critic calls {name}, whose backward {_PARTLY_OPAQUE}")

    def loses(self, suspect: Suspect, gap: Gap) -> bool:
        """Whether the gap lies between a weight and the gradient at the points."""
        leaves = [getattr(node, "variable", None) for node in nodes_from(suspect.sources[gap.result])]
        if not self._results or not any(x is point for x in leaves for point in self._points):
            return False
        sources = _nodes_of(self._cotangents) if gap.source is None else suspect.sources[gap.source]
        return self._has_weights(sources)

    def _may_depend_on_weights(self) -> bool:
        live = _nodes_of(self._cotangents)
        return bool(live) and self._has_weights([*live, self.node])

    def _has_weights(self, starts: Iterable[Any]) -> bool:
        leaves = (node.variable for node in nodes_from(starts) if hasattr(node, "variable"))
        return not self._sees_weights or any(all(x is not point for point in self._points) for x in leaves)

    def _drops_a_tensor(self) -> bool:
        """Whether the results vary smoothly with a tensor that their graph lacks. A mask varies by jumps."""
        given: list[Any] = [*self._cotangents, *self._attributes.values(), *self.node.saved_tensors]
        reached = set(nodes_from(_nodes_of(self._results.values()), ends=set(_nodes_of(given))))
        missing = [
            i
            for i, x in enumerate(given)
            if (own := _nodes_of([x])) and own[0] not in reached and self._has_weights(own)
        ]
        if not missing:
            return False
        device = next(iter(self._results.values())).device
        for i, g in enumerate(self._cotangents):
            if g is None:
                given[i] = _torch.zero_cotangent(self.node, i, device)
        for i in missing:  # Zeros, as from a weight that starts at zero, could not be nudged.
            given[i] = given[i] + (given[i] == 0)
        try:
            start, middle, end = (
                self._again([_nudged(x, steps) if i in missing else _copy(x) for i, x in enumerate(given)])
                for steps in range(3)
            )
            first, second = (middle - start).nan_to_num(0, 0, 0), (end - middle).nan_to_num(0, 0, 0)
            return bool((first - second).abs().sum() < (first + second).abs().sum() / 4)
        except Exception:  # It cannot run twice, or `vmap` hides the values. Nothing is proved.
            return False

    def _again(self, given: list[Any]) -> Tensor:
        """The results as one vector, from other cotangents, attributes and saved tensors."""
        count, function = len(self._cotangents), _torch.function_of(self.node)
        context = _Context(self.node)
        vars(context).update(zip(self._attributes, given[count:], strict=False))
        vars(context)["saved_tensors"] = tuple(given[count + len(self._attributes) :])
        backward = (
            function.vjp if function.backward is torch.autograd.Function.backward else function.backward
        )
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            returned = backward(context, *given[:count])
        returned = returned if isinstance(returned, tuple | list) else [returned]
        # Arguments that are no tensors have no edge, so only those that need a gradient can be paired up.
        needed = [g for g, needs in zip(returned, self.node.needs_input_grad, strict=False) if needs]
        edges = [i for i, (edge, _) in enumerate(self.node.next_functions) if edge is not None]
        return torch.cat([g.flatten() for i, g in zip(edges, needed, strict=True) if i in self._results])


class _Context:
    """Stands in for a Function's `ctx`, so that a backward which writes to it changes nothing."""

    def __init__(self, node: Any) -> None:
        self.__node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__node, name)


def _is_foreign(node: Any) -> bool:
    name: str = node.name()
    if not isinstance(node, BackwardCFunction):
        return "CppNode" in name or name.endswith("CopySlices")  # It hides whichever op wrote into a view.
    return name == f"{_COMPILED_NAME}Backward" or _is_untrusted(_torch.function_of(node))


def _is_untrusted(function: Any) -> bool:
    module = _torch.module_of(function)
    return module.startswith(_UNTRUSTED) or not module.startswith(_TRUSTED)


def _is_cut(result: Tensor) -> bool:
    """Zeros need no graph."""
    if result.requires_grad:
        return result.grad_fn is not None and result.grad_fn.name() in _DEAD_ENDS
    try:
        return bool(result.any())
    except RuntimeError:  # Under `vmap`.
        return True


def _nodes_of(tensors: Iterable[object]) -> list[Any]:
    return [get_gradient_edge(x).node for x in tensors if isinstance(x, Tensor) and x.requires_grad]


def _nudged(x: Any, steps: int) -> Any:
    """Each element shrinks by its own small share, which half precision still resolves. Signs stay."""
    share = max(2**-8, 8 * torch.finfo(x.dtype).eps)
    pattern = torch.arange(x.numel(), device=x.device).view(x.shape).cos() / 3 + 1
    return x.detach() * (1 - steps * share * pattern).to(x.dtype)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"The penalty cannot be differentiated: {reason}")
