"""Holds a finished model to the opset that was asked for.

The exporter builds at opset 18 or later and then converts. If that fails it keeps the opset that it had, and
its converter and optimiser may leave nodes that an older opset does not define.
"""

import numpy as np
import onnx
import onnx_ir as ir

# Every node of ours has a name that starts with this, or this key in its metadata.
MARK = "anyorder"
_FIRST_BUILT = 18


def holds_our_nodes(model: ir.Model) -> bool:
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    return any((node.name or "").startswith(MARK) or MARK in node.metadata_props for node in nodes)


def hold_to_opset(model: ir.Model, asked: int) -> None:
    if model.opset_imports.get("") != asked:
        raise _refusal(asked, "ONNX's converter cannot convert the model to it")
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        if asked < _FIRST_BUILT and node.domain == "":
            if node.op_type == "Split" and "num_outputs" in node.attributes:
                _list_sizes(node)
            if not onnx.defs.has(node.op_type, asked):
                raise _refusal(asked, f"it has no {node.op_type}")
            schema = onnx.defs.get_schema(node.op_type, asked)
            if len(node.inputs) > schema.max_input or node.attributes.keys() - schema.attributes.keys():
                raise _refusal(asked, f"its {node.op_type} cannot do what the model needs")


def _list_sizes(split: ir.Node) -> None:
    """Before opset 18, Split takes the size of each piece, and not their number."""
    whole, count = split.inputs[0], len(split.outputs)
    size = None if whole is None or whole.shape is None else whole.shape[split.attributes.get_int("axis", 0)]
    if isinstance(size, int) and split.graph is not None:
        most = -(-size // count)
        sizes = np.array([most] * (count - 1) + [size - most * (count - 1)], np.int64)
        constant = ir.node("Constant", [], {"value": ir.tensor(sizes)}, name=f"{split.name}_sizes")
        constant.outputs[0].name = f"{split.outputs[0].name}_sizes"
        split.graph.insert_before(split, constant)
        split.resize_inputs(2)
        split.replace_input_with(1, constant.outputs[0])
        del split.attributes["num_outputs"]


def _refusal(asked: int, reason: str) -> RuntimeError:
    return RuntimeError(
        f"anyorder cannot export this model at opset_version={asked}, since {reason}. "
        f"Pass an opset_version of {_FIRST_BUILT} or later, or none."
    )
