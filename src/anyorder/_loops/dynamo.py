"""`scan` under Dynamo. Only code that Dynamo is tracing imports this.

Dynamo traces one step, on ordinary tensors, into a subgraph whose arguments include all that the step closes
over. When the graph runs, that subgraph is the step of an ordinary `scan`.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from anyorder._bridge.autograd_graph import nodes_behind
from anyorder._bridge.dynamo import (
    Subgraph,
    break_graph,
    count_python_draws,
    count_questions,
    in_forward_mode,
)
from anyorder._loops.loop import Invoke, Loop, directly
from anyorder._loops.running import run_loop
from anyorder._lowering.refusal import Unfusable
from anyorder._torch import (
    at_dual_level,
    forward_mode_active,
    subgraph_operator,
    transforms_active,
)
from anyorder._tracing.host import Host
from anyorder._tracing.trees import flatten

_with_subgraph = subgraph_operator()


def capture_loop(loop: Loop) -> tuple[list[Tensor], Any]:
    def body() -> tuple[list[Tensor], Any]:
        axes = (loop.carry_axes, loop.input_axes)
        options = (*axes, loop.steps, loop.batch, loop.reverse, loop.live, in_forward_mode())
        entered, draws = _enter(loop.carries, loop.inputs, *options), count_python_draws()
        questions = count_questions()
        leaving, y = loop.step(directly, *entered[:2])
        if count_questions() != questions:  # Dynamo would answer for a stand-in, and once for all steps.
            break_graph("the step of an anyorder.scan asks about a tensor's identity or history")
        if count_python_draws() != draws:  # Dynamo would make each once, and use it at every step.
            break_graph("the step of an anyorder.scan draws from Python's random module")
        outputs, structure = flatten(y, "y")
        finals, stacked = _leave(entered, leaving, outputs, loop.steps)
        return finals, structure.build(stacked)

    if _with_subgraph is None:
        break_graph("anyorder cannot capture a scan with this version of PyTorch")
    return _with_subgraph(_as_scan, body)  # type: ignore[no-any-return]


# The two markers run only to show Dynamo the shapes and dtypes, and what has derivatives: where nothing seems
# to, it drops tangents, hooks and the backward of an autograd.Function. `_as_scan` reads their arguments.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(carries: Sequence[Tensor], inputs: Sequence[Tensor], *options: Any) -> Any:
    """A carry may need a gradient at later steps, even if it needs none at the first."""
    stand_in = torch.zeros((), device=(*carries, *inputs)[0].device, requires_grad=True)
    return [_tied(carry, stand_in) for carry in carries], [x.sum(0, dtype=x.dtype) for x in inputs], stand_in


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _leave(entered: Any, carries: Sequence[Tensor], outputs: Sequence[Tensor], steps: int) -> Any:
    """Over time, any result may come to depend on anything that the step reads."""
    first, _, stand_in = entered
    sources = [x.real.sum() for x in (*first, *carries, *outputs) if _is_continuous(x)]
    everything = sum(sources, stand_in)
    if not (transforms_active() or forward_mode_active() or _has_other_leaves(everything, stand_in)):
        carries, outputs = [x.detach() for x in carries], [y.detach() for y in outputs]
        everything = everything.detach()
    stacked = [y.expand(steps, *y.shape) for y in outputs]
    return [[_tied(x, everything) for x in tensors] for tensors in (carries, stacked)]


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tied(tensor: Tensor, scalar: Tensor) -> Tensor:
    """A contiguous copy that has derivatives if either does."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy + scalar.to(copy) if _is_continuous(copy) else copy


def _has_other_leaves(tensor: Tensor, leaf: Tensor) -> bool:
    ends = [node for node in nodes_behind([tensor]) if all(edge is None for edge, _ in node.next_functions)]
    return any(getattr(node, "variable", None) is not leaf for node in ends)


def _as_scan(module: fx.GraphModule) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        graph = Subgraph(module, args, _enter, _leave)
        carries, inputs, carry_axes, input_axes, *options, is_dual = graph.entry_args()

        def step(invoke: Invoke, carries: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
            if Host.current() is not None and graph.differentiates:
                raise Unfusable(
                    "takes a gradient, or uses torch.func, in compiled code",
                    "call the scan under torch.compiler.disable",
                )
            _, leaving, outputs, _ = graph.exit_args((list(carries), list(inputs), None))
            return list(leaving), list(outputs)

        loop = Loop(step, list(carries), list(inputs), tuple(carry_axes), tuple(input_axes), *options)
        with at_dual_level(is_dual):
            results = run_loop(loop, is_watched=False)[:2]
        return graph.finish([[tensor.contiguous() for tensor in tensors] for tensors in results])

    return run
