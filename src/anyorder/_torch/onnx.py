"""The ONNX exporter's registry and tracer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def offer_onnx_translations(makers: dict[tuple[Any, bool], Callable[[Any], Callable[..., Any]]]) -> None:
    """Adds a translation to an export's registry when that is asked for one that it lacks.

    A key is an operator, and whether it is given complex tensors. A maker gets the real translation, or None.
    The exporter fills its registry before it runs the model, so what it fills it from is already too late to
    change, short of importing onnxscript with anyorder.
    """
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        look_up, register = ONNXRegistry.get_decomps, ONNXRegistry.register_op
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"anyorder cannot add its scans to the ONNX exporter of PyTorch {torch.__version__}"
        ) from error

    def get_decomps(registry: Any, target: Any) -> Any:
        known = {each.is_complex: each.onnx_function for each in reversed(look_up(registry, target))}
        for is_complex in {False, True} - known.keys():
            if (target, is_complex) in makers:
                register(registry, target, makers[target, is_complex](known.get(False)), is_complex)
        return look_up(registry, target)

    ONNXRegistry.get_decomps = get_decomps  # type: ignore[method-assign, assignment]


def add_onnx_nodes(nodes: Sequence[Any]) -> None:
    """Within a translation. The public way, onnxscript's operators, cannot give a Loop its many results."""
    from torch.onnx._internal.exporter import _core

    assert _core.current_tracer is not None
    _core.current_tracer.nodes.extend(nodes)


def after_onnx_conversion(concerns: Callable[[Any], bool], check: Callable[[Any, int], None]) -> None:
    """`check(model, opset)` runs once an export is converted to that opset, and again once optimised.

    `concerns(model)` is asked first, since the conversion may drop the metadata of nodes.
    """
    try:
        from torch.onnx._internal._lazy_import import onnxscript_apis  # type: ignore[attr-defined]

        passes: Any = onnxscript_apis
        convert, optimize = passes.convert_version, passes.optimize
    except (ImportError, AttributeError):
        return  # The export is then as good as the exporter makes it.

    def convert_version(model: Any, opset: int, *args: Any, **kwargs: Any) -> Any:
        is_concerned = concerns(model)
        model = convert(model, opset, *args, **kwargs)
        if is_concerned:
            model.meta[__name__] = True  # This is not saved.
            check(model, opset)
        return model

    def optimize_model(*args: Any, **kwargs: Any) -> Any:
        model = optimize(*args, **kwargs)
        if __name__ in model.meta:
            check(model, model.opset_imports[""])
        return model

    passes.convert_version, passes.optimize = convert_version, optimize_model
