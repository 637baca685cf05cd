"""ATen ops that lead into a scan, and for which PyTorch's exporter has no translation.

The exporter holds a complex tensor as a real one with a last axis of two. Each function here takes its
translation for real tensors, if it has one, and gives the missing one.
"""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op

Translation = Callable[..., Any]

aten = torch.ops.aten


def _stable_sort(_: None) -> Translation:
    def sort(x: Any, stable: Any = None, dim: int = -1, descending: bool = False) -> Any:
        """TopK is stable."""
        axis = dim % len(x.shape)
        return op.TopK(x, op.Shape(x, start=axis, end=axis + 1), axis=axis, largest=int(descending))

    return sort


def _complex_exp(_: Translation) -> Translation:
    def exp(z: Any) -> Any:
        real, imaginary = [op.Slice(z, [part], [part + 1], [-1]) for part in range(2)]
        return op.Mul(op.Exp(real), op.Concat(op.Cos(imaginary), op.Sin(imaginary), axis=-1))

    return exp


def _on_an_axis(real: Translation) -> Translation:
    def translation(z: Any, dim: int, *others: Any) -> Any:
        return real(z, dim - 1 if dim < 0 else dim, *others)

    return translation


def _to_a_size(real: Translation) -> Translation:
    def translation(z: Any, size: Any = None, dtype: Any = -1, **others: Any) -> Any:
        if dtype != -1:
            raise NotImplementedError("ONNX export cannot give a complex tensor's form another dtype")
        return real(z) if size is None else real(z, [*size, 2])

    return translation


# By the op, and whether it is given a complex tensor.
MISSING: dict[tuple[Any, bool], Callable[[Any], Translation]] = {
    (aten.sort.stable, False): _stable_sort,
    (aten.exp.default, True): _complex_exp,
    **{(each, True): _on_an_axis for each in (aten.select.int, aten.unsqueeze.default)},
    **{(each.default, True): _to_a_size for each in (aten.expand, aten.new_zeros, aten.zeros_like)},
}
