"""Keeps the tracer and the launch out of Dynamo's sight. Only code that Dynamo is tracing imports this.

Dynamo's graph holds calls that run later, on fake tensors, through the same code as in eager mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anyorder import _torch

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def call_unread(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and callable(args[0]):
        return _call((_name_of(function), _name_of(args[0])), args[1:], kwargs, in_forward_mode())
    return _call((_name_of(function),), args, kwargs, in_forward_mode())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def in_forward_mode() -> bool:
    return _torch.forward_mode_active()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def count_python_draws() -> int:
    return _torch.draws_that_dynamo_defers()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def count_questions() -> int:
    return _torch.questions_that_dynamo_answered()


break_graph = _torch.graph_breaker()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(function: Callable[..., Any]) -> str:
    """A graph cannot hold a function as an argument."""
    name = f"{function.__module__}.{function.__qualname__}"
    _FUNCTIONS[name] = function
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], is_dual: bool) -> Any:
    function, *leading = [_FUNCTIONS[name] for name in names]
    with _torch.at_dual_level(is_dual):
        return function(*leading, *args, **kwargs)


class Subgraph:
    """One run of a graph that Dynamo made, in which the part between two marker calls may be repeated."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], entry: Any, exit: Any) -> None:
        self._module = module
        nodes = list(module.graph.nodes)
        targets = [node.target for node in nodes]
        start, stop = targets.index(entry), targets.index(exit)
        self._entry, self._exit = nodes[start], nodes[stop]
        self._between, self._after = nodes[start + 1 : stop], nodes[stop + 1 :]
        self._values = dict(zip([node for node in nodes if node.op == "placeholder"], args, strict=True))
        self._values = self._run([node for node in nodes[:start] if node.op != "placeholder"], {})

    @property
    def differentiates(self) -> bool:
        """Dynamo spells a transform out in private calls, which must see real tensors."""
        graphs = [each.graph for each in self._module.modules() if isinstance(each, fx.GraphModule)]
        return any(_torch.is_transforming(node.target) for graph in graphs for node in graph.nodes)

    def entry_args(self) -> Any:
        return fx.map_arg(self._entry.args, self._values.__getitem__)

    def exit_args(self, entry_result: Any) -> Any:
        """Runs the part between the markers, as if the first had returned this."""
        return fx.map_arg(self._exit.args, self._run(self._between, {self._entry: entry_result}).__getitem__)

    def finish(self, exit_result: Any) -> Any:
        """What the graph returns, if the second marker returns this."""
        return self._run(self._after, {self._exit: exit_result})[self._after[-1]]

    def _run(self, nodes: Sequence[fx.Node], known: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        values = interpreter.env = {**self._values, **known}
        for position, node in enumerate(nodes):
            try:
                values[node] = interpreter.run_node(node)
            except Exception as error:
                if error.args and isinstance(error.args[0], str):  # A nested graph adds its whole traceback.
                    error.args = (error.args[0].partition("\n\nWhile executing")[0], *error.args[1:])
                # A graph has no `with` blocks, only calls that open and close them.
                for later in nodes[position + 1 :]:
                    if _torch.restores_mode(later.target) and values.keys() >= {*later.all_input_nodes}:
                        interpreter.run_node(later)
                raise
        return values
