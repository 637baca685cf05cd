"""`torch.compile`. Importing Dynamo takes seconds, so its names are looked up only while it runs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from anyorder._torch.names import needed, optional

Function = TypeVar("Function", bound=Callable[..., Any])

_compile_context = needed("torch._guards.CompileContext.try_get", lambda: None)
_MODE_RESTORERS = needed("torch._C._set_grad_enabled"), needed("torch.amp.autocast_mode._exit_autocast")
_TRANSLATOR = "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx"
# Without these, a graph merely breaks many more times.
_set_strategy = optional("torch._C._dynamo.eval_frame.set_code_exec_strategy", None)
_Strategy = optional("torch._C._dynamo.eval_frame._FrameExecStrategy", None)
_SKIP = optional("torch._C._dynamo.eval_frame._FrameAction.SKIP", None)
# With `is`, these ask about a tensor's history or identity, and not about its values or its type and shape.
_QUESTIONS = frozenset({"requires_grad", "is_leaf", "grad_fn", "Parameter"})


def is_compiling() -> bool:
    """In older releases `torch.compiler.is_compiling` is false once Dynamo has handed its graph on."""
    return torch.compiler.is_compiling() or _compile_context() is not None


def is_transforming(target: object) -> bool:
    """Whether a node of Dynamo's graph belongs to a `torch.func` transform, or takes a gradient."""
    return target is torch.autograd.grad or "_functorch" in (getattr(target, "__module__", None) or "")


def restores_mode(target: object) -> bool:
    """Whether a node of Dynamo's graph may stand for the end of a `no_grad` or `autocast` block."""
    return target in _MODE_RESTORERS


def subgraph_operator() -> Any:
    """`operator(wrap, body)` has Dynamo trace `body` into a graph, and later runs `wrap(graph)` instead.

    None if this version cannot, or cannot answer `draws_that_dynamo_defers`.
    """
    operator = optional("torch._higher_order_ops.wrap.dynamo_bypassing_wrapper", None)
    return None if optional(_TRANSLATOR, None) is None else operator


def draws_that_dynamo_defers() -> int:
    """Calls of Python's `random` so far in the trace, which compiled code makes before its graph runs."""
    return len(optional(_TRANSLATOR, None)().output.random_calls)


def graph_breaker() -> Callable[[str], None]:
    breaker = optional("torch._dynamo.graph_break", None) or torch.compiler.disable(lambda reason: None)
    return breaker  # type: ignore[no-any-return]


def never_compile_alone(function: Function) -> Function:
    """When uncompiled code calls the function, Dynamo leaves it and all that it calls alone.

    Unlike `torch.compiler.disable`, this lets Dynamo inline it, imports nothing and adds no time to a call.
    """
    if None not in (_set_strategy, _Strategy, _SKIP):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def uncompiled(wrapper: Any) -> Any:
    """The function that was given to `torch.compile` or `torch.compiler.disable`."""
    return wrapper._torchdynamo_orig_callable


def questions_that_dynamo_answered() -> int:
    """How often code that was inlined since the first call asked what only the real tensor can tell.

    Only questions about tensors of the subgraph that is now being traced count, or of one within it.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output: Any = InstructionTranslator.current_tx().output
    if "push_tx" not in vars(output):  # This object, and so the patch, lasts for one compilation.
        output.questioned_graphs, push = [], output.push_tx

        def watching_push(translator: Any) -> None:
            _watch_questions(translator, output.questioned_graphs)
            push(translator)

        output.push_tx = watching_push
    outer = [tracer.graph for tracer in output.tracers[:-1]]
    return sum(graph not in outer for graph in output.questioned_graphs)


def _watch_questions(translator: Any, graphs: list[Any]) -> None:
    from torch._dynamo.variables import TensorVariable

    is_library = str(translator.f_globals.get("__name__")).partition(".")[0] in ("torch", "anyorder")
    # An `autograd.Function` asks so as to save less, and yes is the safe answer.
    if is_library or translator.f_code.co_varnames[:1] == ("ctx",) or "step" in vars(translator):
        return
    step = translator.step

    def watching_step() -> Any:
        if translator.instruction_pointer is not None:
            instruction = translator.instructions[translator.instruction_pointer]
            is_identity = instruction.opname == "IS_OP"
            is_load = instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str)
            if is_identity or (is_load and instruction.argval in _QUESTIONS):
                depth = 2 if is_identity or instruction.argval == "Parameter" else 1
                asked = [x for x in translator.stack[-depth:] if isinstance(x, TensorVariable)]
                if len(asked) > is_identity:
                    graphs.extend(x.as_proxy().node.graph for x in asked)
        return step()

    translator.step = watching_step
