"""A scan as a TensorFlow op. Its gradient is the op of the derived scan, so every order works alike."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import torch
from numpy.typing import NDArray

from anyorder._backends.kernel import Extent
from anyorder._bridge import derivatives
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.execute import Call, execute
from anyorder._bridge.explain import recorders
from anyorder._functional.equations import Step, trace_equations
from anyorder._ir.ops import Shape
from anyorder._ir.scan import Role, Scan
from anyorder._lowering.program import LIVE, Looping

Tensor: TypeAlias = tf.Tensor


# There is nothing here for AutoGraph to convert, and it must not rewrite the compiler.
@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def run_equations(
    step: Step,
    state: Sequence[Tensor],
    x: Tensor,
    weights: Mapping[str, Tensor | None],
    settings: tuple[Hashable, ...],
    live: Tensor | None,
    reverse: bool,
) -> tuple[list[Tensor], Tensor]:
    """A built-in cell over a (T, B, features) input. Returns the final states and the output."""
    program = trace_equations(
        step,
        settings,
        torch.float64 if x.dtype == tf.float64 else torch.float32,
        tuple(tuple(member.shape[1:]) for member in state),
        (tuple(x.shape[2:]),),
        tuple((name, None if weight is None else tuple(weight.shape)) for name, weight in weights.items()),
        (),
        Looping(reverse, padded=live is not None),
    )
    assert not isinstance(program, str), program
    given = dict(enumerate([*state, x, *(weight for weight in weights.values() if weight is not None)]))
    given[LIVE] = live
    operands = []
    for port, (role, shape, _) in zip(program.ports, program.scan.inputs, strict=True):
        assert port.term.leaf is not None  # These cells' weights go into the body with no work done on them.
        operand = given[port.term.position]
        operand = operand if port.permutation is None else tf.transpose(operand, port.permutation)
        operands.append(_reshaped(operand, role, shape))
    results = _scan(derivatives.tracking_absence(program.scan), operands, 0)
    *finals, output = [
        _reshaped(result, role, outlet.shape[1:])
        for result, (role, _), outlet in zip(results, program.scan.results, program.outlets, strict=False)
    ]
    return finals, output


def _reshaped(tensor: Tensor, role: Role, shape: Shape) -> Tensor:
    """The axes of time and batch stay as they are, whether or not their sizes are known."""
    leading = len(role.leading_axes(0, 0))
    if tuple(tensor.shape[leading:]) == shape:
        return tensor
    return tf.reshape(tensor, [*[tf.shape(tensor)[axis] for axis in range(leading)], *shape])


def _scan(scan: Scan, operands: Sequence[Tensor | None], order: int) -> list[Tensor]:
    """The results, and after them what was saved. An operand is None for a carry that starts at zero."""
    # A gradient may be built in another graph than its operands, and can only reach tensors of that graph.
    operands = [operand if operand is None else tf.identity(operand) for operand in operands]
    given = {position: operand for position, operand in enumerate(operands) if operand is not None}
    sequence = next(position for position in given if scan.inputs[position].role is Role.SEQUENCE)
    # TensorFlow does not say which gradients it will ask for, so the scan saves enough for all of them.
    wanted = tuple(position in given and port.dtype.is_float for position, port in enumerate(scan.inputs))
    visible = len(scan.results)
    fuller = derivatives.with_saved(scan, visible, wanted)
    call = Call(fuller, visible, Extent(0, 0), order, forced_backend(), recorders.get())
    results: list[Tensor] = []

    def op(*inputs: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        kernel = functools.partial(_kernel, call, list(given), sequence)
        dtypes = [tf.as_dtype(dtype.value) for dtype in fuller.result_dtypes]
        values = tf.nest.flatten(tf.numpy_function(kernel, inputs, dtypes, stateful=False, name="scan"))
        for value, shape in zip(values, fuller.result_shapes(*given[sequence].shape[:2]), strict=True):
            value.set_shape(shape)
        return values, gradient

    def gradient(*cotangents: Tensor | None) -> list[Tensor | None]:
        seeded = tuple(
            dtype.is_float and not _is_absent(seed)
            for seed, dtype in zip(cotangents, fuller.result_dtypes, strict=True)
        )
        derived = derivatives.vjp(fuller, visible, seeded, wanted)
        assert derived is not None  # The scan has saved all that these gradients need.
        gradients = derivatives.run_derivative(
            derived,
            len(operands),
            operands=operands,
            # The op's outputs and not the kernel's, so that the next order flows through them. Forward mode
            # asks before the op has returned.
            results=results or _scan(scan, operands, order),
            seeds=cotangents,
            ones=lambda dtype: tf.ones(tf.shape(given[sequence])[1:2], dtype.value),
            run=lambda tensors: _scan(derived.scan, tensors, order + 1),
        )
        return [gradients[position] for position in given]

    results.extend(tf.custom_gradient(op)(*given.values()))
    # Every real cotangent then arrives from a reshape, even zeros that a user goes on to differentiate by.
    return [tf.reshape(result, tf.shape(result)) for result in results[:visible]] + results[visible:]


def _is_absent(cotangent: Tensor | None) -> bool:
    """TensorFlow fills in zeros for unused results. Only in a graph are they known to be constant."""
    if cotangent is None or not tf.is_symbolic_tensor(cotangent):
        return cotangent is None
    op = cotangent.op
    if op.type == "Fill":
        op = op.inputs[1].op
    return op.type == "ZerosLike" or (op.type == "Const" and not tf.get_static_value(op.outputs[0]).any())


def _kernel(call: Call, positions: list[int], sequence: int, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
    """Runs when the op does, and only then learns the extent, from the operand at position `sequence`."""
    tensors = dict(zip(positions, map(torch.from_numpy, arrays), strict=True))
    call = dataclasses.replace(call, extent=Extent(*tensors[sequence].shape[:2]))
    operands = [tensors.get(position) for position in range(len(call.scan.inputs))]
    return [result.numpy() for result in execute(call, operands)]
