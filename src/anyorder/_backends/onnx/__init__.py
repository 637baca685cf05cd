"""Prints a scan as standard ONNX operators, of opset 18 or later. Only an export imports this package."""

from anyorder._backends.onnx.around import MISSING
from anyorder._backends.onnx.opsets import MARK, hold_to_opset, holds_our_nodes
from anyorder._backends.onnx.program import check_printable, print_scan

__all__ = ["MARK", "MISSING", "check_printable", "hold_to_opset", "holds_our_nodes", "print_scan"]
