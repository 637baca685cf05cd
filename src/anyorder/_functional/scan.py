"""`scan`: runs a step written in ordinary PyTorch over time, fused at every order of derivative."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyorder._bridge.capture import refuse_torchscript, unscriptable
from anyorder._functional.lengths import Lengths
from anyorder._functional.scan_arguments import Stepping, check_arguments, first_steps
from anyorder._loops.loop import Loop
from anyorder._loops.running import first_line_of, run_loop
from anyorder._torch import never_compile_alone
from anyorder._tracing.trees import flatten

Carry = TypeVar("Carry")

_DENSE = torch.contiguous_format


@unscriptable
def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    *,
    steps: int | None = None,
    batched: bool = True,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
    reset_state: Carry | None = None,
) -> tuple[Carry, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` in `xs`, and returns `(final carry, stacked ys)`.

    The whole loop is one kernel, and so is each of its derivatives. Tensors that the step closes over, and
    the parameters of modules that it calls, get their gradients. A step that cannot be fused runs as a plain
    loop, with one `FallbackWarning` that says why. Carries, inputs and outputs may be nested tuples, lists,
    dicts and dataclasses of tensors.

    Args:
        step: Pure PyTorch code. The carry must keep its shapes and dtypes. `y` may be None.
        init: The first carry, of (B, ...) tensors. The batch may also lie on a later axis, or on none.
            A Python number takes the shape and dtype that the first steps give it.
        xs: (T, B, ...) tensors, (T,) ones that all rows share, or None to pass None as each `x`.
        steps: T, where there are no `xs`.
        batched: If False there is one row, and nothing has a batch axis.
        batch_first: `xs`, `ys` and `reset` are (B, T, ...). Those of one axis stay (T,).
        reverse: Run from the last step to the first. `ys[t]` still belongs to `xs[t]`.
        lengths: (B,) numbers of steps. Past its length a row keeps its carry, and its outputs are zero.
        reset: A (T, B) 0/1 mask of any dtype. Before a marked step the row's carry returns to `reset_state`.
            In reverse the sequence is cut at the same boundaries.
        reset_state: Shaped like `init`, and zero by default.

    Example:
        >>> total, running = anyorder.scan(lambda s, x: (s + x, s + x), torch.zeros(2), torch.ones(3, 2))
        >>> running[:, 0]
        tensor([1., 2., 3.])
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        refuse_torchscript("scan")
    options = (steps, batched, batch_first, reverse, lengths, reset, reset_state)
    loop, structure = check_arguments(step, init, xs, *options)
    if isinstance(loop.step, Stepping) and loop.step.unsettled:
        finals, ys = _run_from_numbers(loop, step, batched)
    else:
        finals, ys = _run(loop, step)
    if batch_first and loop.batch is not None:
        outputs, tree = flatten(ys, "y")
        ys = tree.build([y.transpose(0, 1).clone(memory_format=_DENSE) if y.ndim > 1 else y for y in outputs])
    return structure.build(finals), ys


def _run_from_numbers(loop: Loop, step: Any, batched: bool) -> tuple[list[Tensor], Any]:
    """The first steps run as written, and show the shape and dtype that each number takes."""
    parts, rest = first_steps(loop, batched) if loop.steps else ([], loop)
    finals = list(rest.carries)
    if rest.steps or not parts:
        finals, ys = _run(rest, step)
        parts.append(ys)
    assert isinstance(rest.step, Stepping)
    tree = flatten(parts[0], "y")[1]
    columns = zip(*[tree.leaves_of(y, "y") for y in (parts[::-1] if loop.reverse else parts)], strict=True)
    return rest.step.finals(finals), tree.build([torch.cat(column) for column in columns])


@never_compile_alone
def _run(loop: Loop, step: Any) -> tuple[list[Tensor], Any]:
    """If Dynamo cannot capture the step, the graph breaks at this call, which then runs as in eager mode."""
    if torch.compiler.is_dynamo_compiling():
        from anyorder._loops import dynamo  # Importing Dynamo takes seconds.

        return dynamo.capture_loop(loop)
    finals, outputs, structure = run_loop(loop, place=first_line_of(step))
    return finals, structure.build(outputs)
