"""Whether None, as a cell's state, means zeros now and will go on meaning zeros.

The answer is kept, while checkpoints, training and assignments change the cell. So it is yes only if the
results agree whatever the cell's tensors hold, and the cell consults no setting on its way from None.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._tracing.trees import flatten

Reads = Counter[tuple[nn.Module, str]]

_MACHINERY = set(vars(nn.Module())) - {"training"}


def none_means_zeros(cell: nn.Module, x: Tensor, zeros: Any) -> bool:
    """No is always safe: the cell is then given None, at the price of speed."""
    if x.is_meta:  # There are no values to compare.
        return False
    try:
        with _counting_reads(cell) as from_none:
            first = cell(x, None)
        with _counting_reads(cell) as from_zeros:
            second = cell(x, zeros)
        others = _other_values(cell)
        tried = [torch.func.functional_call(cell, others, (x, state)) for state in (None, zeros)]
        return (
            _equal(first, second)
            and _equal(*tried)
            and all(_is_settled(name, getattr(module, name, None)) for module, name in from_none - from_zeros)
        )
    except Exception:  # The cell does not bear these trials, so nothing is known.
        return False


def _equal(first: Any, second: Any) -> bool:
    return all(map(torch.equal, flatten(first, "state")[0], flatten(second, "state")[0]))


def _other_values(cell: nn.Module) -> dict[str, Tensor]:
    """For each floating-point tensor, since a start that is still to be learned is often zero."""
    generator = torch.Generator().manual_seed(0)
    tensors = [*cell.named_parameters(), *cell.named_buffers()]
    for path, module in cell.named_modules():
        tensors += [(f"{path}.{name}".lstrip("."), value) for name, value in vars(module).items()]
    # Positive, as a variance must be, and small enough that no gate saturates and hides a difference.
    return {
        name: torch.rand(value.shape, generator=generator, device="cpu").to(value) / value.shape[-1:].numel()
        for name, value in tensors
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    }


def _is_settled(name: str, value: Any) -> bool:
    """Sizes and places cannot make zeros anything else, and what `_other_values` varies has been tried."""
    if name.startswith("__") or name in _MACHINERY or name == "device" or callable(value):
        return True
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    if isinstance(value, tuple):
        return all(_is_settled(name, member) and not isinstance(member, Tensor) for member in value)
    is_size = hasattr(value, "__index__") and not isinstance(value, bool) and value > 1
    return is_size or isinstance(value, (torch.dtype, torch.device))


@contextlib.contextmanager
def _counting_reads(cell: nn.Module) -> Iterator[Reads]:
    """Of the attributes of the user's own modules."""
    reads: Reads = Counter()

    def read(module: nn.Module, name: str) -> Any:
        reads[module, name] += 1
        return object.__getattribute__(module, name)

    classes = {type(module) for module in cell.modules()}
    with contextlib.ExitStack() as stack:
        for cls in classes:
            if cls.__module__.partition(".")[0] not in ("torch", "anyorder"):
                if "__getattribute__" in vars(cls):
                    raise TypeError("its reads cannot be counted")
                cls.__getattribute__ = read  # type: ignore[assignment, method-assign]
                stack.callback(delattr, cls, "__getattribute__")
        yield reads
