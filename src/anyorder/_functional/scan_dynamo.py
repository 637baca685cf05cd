"""`scan` under Dynamo. Only code that Dynamo is tracing imports this.

Dynamo traces one step, on ordinary tensors, into a subgraph whose arguments include all that the step closes
over. When the graph runs, that subgraph is the step of an ordinary `scan`.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from anyorder._bridge.dynamo import Subgraph
from anyorder._bridge.torch_private import subgraph_operator
from anyorder._functional.loop import Masks
from anyorder._functional.scan_arguments import Problem
from anyorder._functional.scan_running import run_problem
from anyorder._functional.trees import flatten

_with_subgraph = subgraph_operator()


def capture_problem(problem: Problem) -> tuple[Any, Any]:
    def body() -> tuple[Any, Any]:
        entered = _enter(
            problem.carries,
            problem.inputs,
            problem.steps,
            problem.batch,
            bool(problem.reverse),
            tuple(problem.masks),
        )
        leaving, y = problem.take_step(*entered)
        outputs, structure = flatten(y, "y")
        finals, stacked = _leave(entered, leaving, outputs, problem.steps)
        return problem.carry_structure.build(finals), structure.build(stacked)

    return _with_subgraph(_as_scan, body)  # type: ignore[no-any-return]


# The two markers run only to show Dynamo the shapes and dtypes. `_as_scan` reads their arguments.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(carries: Sequence[Tensor], inputs: Sequence[Tensor], *options: Any) -> Any:
    return [carry.clone() for carry in carries], [x.sum(0, dtype=x.dtype) for x in inputs]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _leave(entered: Any, carries: Sequence[Tensor], outputs: Sequence[Tensor], steps: int) -> Any:
    """`entered` keeps the first marker in the graph even if the step reads nothing from it."""
    finals = [carry.clone(memory_format=torch.contiguous_format) for carry in carries]
    return finals, [y.expand(steps, *y.shape).clone(memory_format=torch.contiguous_format) for y in outputs]


def _as_scan(module: fx.GraphModule) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        graph = Subgraph(module, args, _enter, _leave)
        carries, inputs, steps, batch, reverse, masks = graph.entry_args()

        def step(carries: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            _, leaving, outputs, _ = graph.exit_args((carries, inputs))
            return list(leaving), list(outputs)

        device = (*carries, *inputs)[0].device
        trees = (*flatten(list(carries), "init"), *flatten(list(inputs), "xs"))
        results = run_problem(Problem(step, *trees, steps, batch, device, reverse, Masks(*masks)))  # type: ignore[call-arg, arg-type]
        return graph.finish([[tensor.contiguous() for tensor in tensors] for tensors in results])

    return run
