"""Records the gradients that a step takes, with `torch.autograd.grad` or with `torch.func`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.autograd_graph import nodes_behind
from anyorder._lowering.operators import FLAG, GRADIENT, OWN
from anyorder._lowering.program import CheckFailed
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.sources import BY_A_COPY, Links, links
from anyorder._lowering.tape import Kind, Leaf
from anyorder._tracing.differentiating.mapping import vmap
from anyorder._tracing.log import Log
from anyorder._tracing.purity.looks import note_closure
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.trees import flatten

if TYPE_CHECKING:
    from anyorder._tracing.host import Host

_MOST_JACOBIAN_ROWS = 64  # Each is a copy of the function's derivative in the body.


def _record(host: Host, op: Any, *args: Any) -> Any:
    with _torch.without_functions():
        return host.recorder.record(op, host.recorder.current(args), {})


def _links(host: Host, outputs: Sequence[Tensor], source: Proxy) -> Links:
    slots = tuple(map(host.recorder.slot_of, outputs))
    return links(tuple(host.recorder.tape), slots, source.slot)


def _gradient(host: Host, outputs: Sequence[Tensor], seeds: Sequence[Tensor], source: Proxy) -> Tensor:
    if any(seed.shape != y.shape for y, seed in zip(outputs, seeds, strict=True)):
        raise Unfusable("takes a gradient with a cotangent of the wrong shape")
    found: Tensor = _record(host, GRADIENT, list(outputs), list(seeds), source)
    return found


def _one_for(output: Tensor) -> Tensor:
    if output.numel() != 1 or not output.is_floating_point():
        raise Unfusable("takes the gradient of something that is not one real number")
    return torch.ones(output.shape, dtype=output.dtype, device=output.device)


def _refuse_transforms(host: Host, what: str) -> None:
    if host.autograd.transforms or _torch.transforms_active() or torch.is_inference_mode_enabled():
        raise Unfusable(f"calls {what} under a torch.func transform or inference_mode", "use torch.func.grad")


def requires_grad(host: Host, x: Proxy) -> Any:
    state = host.autograd
    if state.answer is not None:
        return state.answer(x)
    if x.slot in state.requiring:
        return True
    start = host.recorder.starts.get(x.slot)
    is_transformed = state.transforms or _torch.transforms_active() or _torch.is_recording()
    is_usual = host.recorder.gradients_since == 0 and not (is_transformed or state.backward_depth)
    if start is None or x.is_complex() or not is_usual:
        raise Unfusable(
            "asks whether a tensor requires grad, which may differ from step to step",
            "ask before the loop. To take a gradient, call requires_grad_() without asking",
        )
    # That is the first step's answer. Before each launch, the program checks that it is every step's.
    if not host.log.knows(start):  # A replay checks the flag of each tensor that it knows.
        host.log.spoil("asks whether a tensor requires grad")
    with _torch.without_functions():
        answer = start.requires_grad
    _record(host, FLAG, x, answer)
    state.asked.update([] if answer else [x.slot])
    return answer


def require_grad(host: Host, x: Proxy, requires_grad: bool = True) -> Proxy:
    _refuse_transforms(host, "requires_grad_")
    recorder, slot = host.recorder, x.slot
    if not requires_grad or not x.is_floating_point():
        raise Unfusable("clears requires_grad, or sets it on a tensor that is not real", "use detach")
    if slot in host.autograd.asked:  # The first carry would get the flag before the answer is checked.
        raise Unfusable("sets requires_grad where it finds none", "call requires_grad_() without asking")
    host.autograd.requiring.setdefault(slot, len(recorder.tape))
    if host.autograd.answer is None and not host.autograd.backward_depth:  # It is not within a Function.
        _record(host, FLAG, x, None)
    entry = recorder.tape[slot] if slot < len(recorder.tape) else None
    if isinstance(entry, Leaf) and entry.kind is Kind.CARRY:  # The loop would do that to the first carry.
        host.autograd.before_launch.append(lambda given: given[slot].requires_grad_())
    return x


def set_requires_grad(host: Host, x: Proxy, value: bool) -> None:
    """Unlike `requires_grad_`, the assignment raises for any tensor that has a history."""
    if _links(host, [x], x).own_leaves:
        raise Unfusable(
            "assigns to requires_grad of a tensor that may have a history", "call requires_grad_()"
        )
    require_grad(host, x, value)


def autograd_grad(
    host: Host,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    _refuse_transforms(host, "autograd.grad")
    is_odd = is_grads_batched or not only_inputs or (materialize_grads and allow_unused is False)
    if is_odd or isinstance(inputs, Mapping) or (_torch.forward_mode_active() and not create_graph):
        raise Unfusable(
            "calls autograd.grad with options that are not fused", "use grad, vjp or jacrev of torch.func"
        )
    outputs, inputs = [host.recorder.current(_listed(given)) for given in (outputs, inputs)]
    given = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    seeds = [_one_for(y) if seed is None else seed for y, seed in zip(outputs, given, strict=True)]
    found: list[Tensor | None] = []
    for source in inputs:
        if type(source) is not Proxy:
            raise Unfusable("calls autograd.grad by a tensor from outside the step", "use torch.func.grad")
        paths = _links(host, outputs, source)
        if paths.first_use is None and not (allow_unused or materialize_grads):
            raise Unfusable("calls autograd.grad by a tensor that was not used")
        _check_source(host, source, paths)
        if paths.first_use is None:
            found.append(torch.zeros_like(source) if materialize_grads else None)
            continue
        with torch.enable_grad():
            gradient = _gradient(host, outputs, seeds, source)
        if create_graph:
            host.autograd.requiring.setdefault(gradient.slot, 0)  # type: ignore[attr-defined]
        found.append(gradient if create_graph else gradient.detach())
    return tuple(found)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _check_source(host: Host, source: Proxy, paths: Links) -> None:
    """Autograd sees only what was done with a tensor while it required a gradient, with gradients on."""
    state, recorder = host.autograd, host.recorder
    since = max(state.requiring.get(source.slot, 0), recorder.gradients_since or 0)
    if recorder.gradients_since is None or (paths.first_use is not None and paths.first_use < since):
        raise Unfusable("uses a tensor both before and after it tracks its gradient", BY_A_COPY)
    tape = tuple(recorder.tape)
    if not any(links(tape, (source.slot,), slot).first_use is not None for slot in state.requiring):
        state.before_launch.append(functools.partial(_check_requires_grad, paths.own_leaves))
    if paths.leaf is not None:
        state.before_launch.append(functools.partial(_check_unrelated, paths.leaf, paths.leaves))


def _check_requires_grad(leaves: frozenset[int], given: Mapping[int, Any]) -> None:
    if not (torch.is_grad_enabled() and any(getattr(given[slot], "requires_grad", False) for slot in leaves)):
        raise CheckFailed("a gradient is taken by a tensor that may not require one")


def _check_unrelated(slot: int, leaves: frozenset[int], given: Mapping[int, Any]) -> None:
    """A gradient by the first carry also runs through whatever was made from that before the loop."""
    source = given[slot]
    others = [given[other] for other in leaves - {slot} if isinstance(given[other], Tensor)]
    is_related = any(other is source for other in others)
    if source.requires_grad and not is_related:
        edge = tuple(torch.autograd.graph.get_gradient_edge(source)[:2])
        is_related = any(edge in node.next_functions for node in nodes_behind(others))
    if is_related:
        raise CheckFailed("a gradient is taken by a carry from which another tensor was made")


def _differentiated(
    host: Host, function: Any, args: Sequence[Any], kwargs: Any, chosen: Sequence[int]
) -> Any:
    """Runs a function on copies of the chosen arguments. Gives its result, and what pulls seeds back."""
    args, state, sources = list(args), host.autograd, []
    state.transforms += 1
    try:
        with torch.enable_grad():
            for at in chosen:
                tensors, structure = flatten(args[at], "the argument")
                if not all(x.is_floating_point() for x in tensors):
                    raise Unfusable(
                        "takes a gradient by a tensor that is not real",
                        "split it into its real and imaginary parts",
                    )
                sources.append(([_record(host, OWN, x) for x in tensors], structure))
                args[at] = structure.build(sources[-1][0])
            result = host.watcher.call(function, args, kwargs)
    finally:
        state.transforms -= 1

    def pull_back(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> tuple[Any, ...]:
        def by(source: Proxy) -> Tensor:
            is_used = _links(host, outputs, source).first_use is not None
            return _gradient(host, outputs, seeds, source) if is_used else torch.zeros_like(source)

        return tuple([structure.build(list(map(by, tensors))) for tensors, structure in sources])

    return result, pull_back


def _leaving(tree: Any) -> Any:
    """Outside the transform, the step's own grad mode holds again."""
    if torch.is_grad_enabled():
        return tree
    tensors, structure = flatten(tree, "the result")
    return structure.build([x.detach() for x in tensors])


def _with_aux(result: Any, has_aux: bool) -> tuple[Any, ...]:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise Unfusable("differentiates a function that does not return (output, aux)")
    return result if has_aux else (result,)


def grad_and_value(host: Host, function: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    chosen = [range(len(args))[at] for at in ([argnums] if isinstance(argnums, int) else argnums)]
    if len(set(chosen)) < len(chosen) or not chosen:
        raise Unfusable("names an argument twice in argnums, or none")
    result, pull_back = _differentiated(host, function, args, kwargs, chosen)
    value = _with_aux(result, has_aux)[0]
    if not isinstance(value, Tensor) or value.ndim:
        raise Unfusable("takes the gradient of something that is not one real number")
    found = pull_back([value], [_one_for(value)])
    return found[0] if isinstance(argnums, int) else found, _leaving(result)


def grad(host: Host, function: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    found, result = grad_and_value(host, function, argnums, has_aux, args, kwargs)
    return (found, result[1]) if has_aux else found


def vjp(host: Host, function: Any, *primals: Any, has_aux: bool = False) -> Any:
    result, pull_back = _differentiated(host, function, primals, {}, range(len(primals)))
    value, *aux = _with_aux(result, has_aux)
    outputs, structure = flatten(value, "the result")
    if not all(y.is_floating_point() for y in outputs):
        raise Unfusable(
            "takes the gradient of a tensor that is not real", "split it into its real and imaginary parts"
        )

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() if create_graph is None else create_graph):
            return pull_back(outputs, structure.leaves_of(cotangents, "cotangents"))

    return _leaving(value), pull, *map(_leaving, aux)


def jacobian(host: Host, function: Any, argnums: Any, has_aux: bool, *args: Any) -> Any:
    """That of `jacrev`, with one gradient for each element of the result."""
    if type(argnums) is not int or not isinstance(args[argnums], Tensor):
        raise Unfusable("calls jacrev by something other than one tensor", "call it once for each tensor")
    result, pull_back = _differentiated(host, function, args, {}, [argnums])
    y, *aux = _with_aux(result, has_aux)
    if not isinstance(y, Tensor) or not y.is_floating_point():
        raise Unfusable("calls jacrev on a function that gives no single real tensor", "join its results")
    if not 0 < y.numel() <= _MOST_JACOBIAN_ROWS:
        raise Unfusable(
            f"calls jacrev on a function with {y.numel()} results", "map it over the rows with vmap"
        )
    seeds = torch.eye(y.numel(), dtype=y.dtype, device=y.device).view(-1, *y.shape)
    rows = torch.stack([pull_back([y], [seed])[0] for seed in seeds])
    found = rows.view((*y.shape, *rows.shape[1:]))
    return (found, *map(_leaving, aux)) if has_aux else found


def _in_forward_mode(host: Host, *args: Any, **kwargs: Any) -> Any:
    raise Unfusable("calls jvp, jacfwd or hessian of torch.func", "use vjp, jacrev or grad")


def replacement_for(function: FunctionType, log: Log) -> Callable[..., Any] | None:
    """What runs in place of one of PyTorch's functions, with the host as its first argument."""
    if function.__code__ is _JACREV:
        note_closure(log, function)
        parts = _torch.arguments_of_jacrev(function)
        return lambda host, *args: jacobian(host, *parts, *args)
    return _in_forward_mode if function.__code__ is _JACFWD else _REPLACEMENTS.get(function)


def _natively(function: Callable[..., Any]) -> Callable[..., Any]:
    """These only wrap a function, but import and copy attributes as they do."""

    def wrap(host: Host, *args: Any, **kwargs: Any) -> Any:
        wrapper = function(*args, **kwargs)
        host.log.anchor(wrapper.__globals__)
        host.log.own(wrapper)
        for cell in wrapper.__closure__ or ():
            host.log.own(cell)
            if type(cell.cell_contents) is ModuleType:
                host.log.anchor(cell.cell_contents)
        return wrapper

    return wrap


_WRAPPING = [
    getattr(torch.func, name) for name in ("grad", "grad_and_value", "vmap", "jacrev", "jacfwd", "hessian")
]
_JACREV, _JACFWD = torch.func.jacrev(_listed).__code__, torch.func.jacfwd(_listed).__code__
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: autograd_grad,
    torch.func.vjp: vjp,
    torch.func.jvp: _in_forward_mode,
    _torch.vmap_impl: vmap,
    _torch.grad_impl: grad,
    _torch.grad_and_value_impl: grad_and_value,
    **{function: _natively(function) for function in _WRAPPING},
}
