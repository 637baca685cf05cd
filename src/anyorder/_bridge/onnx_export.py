"""Gives `torch.onnx.export` a translation of the operator `anyorder::scan`, unasked."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._ir.scan import Scan
from anyorder._ir.text import parse


def prepare_for_onnx(scan: Scan) -> None:
    """Runs while the exporter traces the model, so an error here points at the user's call."""
    from anyorder._backends.onnx import check_printable

    check_printable(scan)
    _offer_translations()


@contextlib.contextmanager
def reporting_fixed_sizes(tensors: Sequence[Tensor], step: str) -> Iterator[None]:
    """`torch.export` raises if a size that was to be free is fixed. The ONNX exporter goes on in silence."""
    before = _torch.fixed_symbols(tensors)
    yield
    sizes = {size for symbol, size in _torch.fixed_symbols(tensors).items() if symbol not in before}
    for size in sorted(sizes):
        warnings.warn(
            f"anyorder: the ONNX file takes only the example's size of {size} on an axis that was to be "
            f"free, because {step} works across that whole axis (to serve other sizes, pad to one and mask)",
            stacklevel=1,
        )


def failing_at_run_time(results: list[Tensor], failures: Tensor) -> list[Tensor]:
    """The exporter drops assertions. So a failed check becomes an index out of range, which is an error."""
    index = (failures != 0).any().long().unsqueeze(0)
    return [result.unsqueeze(0).index_select(0, index).squeeze(0) for result in results]


def mark_of_our_nodes() -> dict[str, str]:
    """Metadata for a node that is written without a scan, so that its export is held to its opset too."""
    from anyorder._backends.onnx import MARK

    _check_opsets()
    return {MARK: "layer"}


@functools.cache
def _check_opsets() -> None:
    from anyorder._backends.onnx import hold_to_opset, holds_our_nodes

    _torch.after_onnx_conversion(holds_our_nodes, hold_to_opset)


@functools.cache
def _offer_translations() -> None:
    from anyorder._backends.onnx import MISSING

    _check_opsets()
    _torch.offer_onnx_translations({(torch.ops.anyorder.scan.default, False): _translation, **MISSING})


def _translation(_: None) -> Callable[..., list[Any]]:
    """One for each export, whose scans it numbers."""
    from anyorder._backends.onnx import MARK, print_scan

    numbers = itertools.count()

    def scan(
        program: str, operands: Sequence[Any], extent: Sequence[Any], order: int = 0, saved: int = 0
    ) -> list[Any]:
        nodes, results = print_scan(parse(program), operands, extent, f"{MARK}{next(numbers)}")
        _torch.add_onnx_nodes(nodes)
        return results

    return scan
