"""Runs the calls that no value of the step enters. They would give the same at every step, unless they draw
random numbers or change a tensor, and either is stopped before it happens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.decomposing import name_of
from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._lowering.tape import mapped
from anyorder._tracing.corrections import corrected

_QUERIES = {"size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "_set_grad_enabled"}
_PROPERTIES = {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}
# These change something without an op that says so.
_HAVE_EFFECTS = {
    *(
        "backward",
        "grad",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "retain_grad",
        "module_load",
    ),
    *("__set__", "__delete__", "__setstate__", "untyped_storage", "storage", "__dlpack__", "record_stream"),
}
_IN_PLACE_OPERATORS = {
    "__setitem__",
    *[f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor"]],
}
_LIFT = torch.ops.aten.lift_fresh.default  # Its argument is a new tensor, made from Python's data.


def is_query(function: Any) -> bool:
    """Whether it reads no more of a tensor than its form."""
    return getattr(function, "__name__", "") in _QUERIES or function in _PROPERTIES


class Draws(Exception):
    """The call draws random numbers, so it must be recorded, and give each step its own."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device  # That of a factory, such as `randn`.


class Outside(_torch.QuickDispatchMode):
    """Knows which real tensors the step has made. It may change those, until a recorded call reads them."""

    def __init__(self) -> None:
        super().__init__()
        # By address: the tensor, which keeps that unique, and the address of the one whose memory it shares.
        self._made: dict[int, tuple[Tensor, int]] = {}
        self._read: set[int | None] = set()
        self._given_up: set[int | None] = set()

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if is_query(function):
            return function(*args, **kwargs)
        if name in _HAVE_EFFECTS or isinstance(function, _torch.HigherOrderOperator):
            raise HasEffect(
                f"calls {name_of(function)} on a tensor outside itself", "make that call outside the loop"
            )
        # An exporter notes an op before any mode below it can stop that.
        if (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS:
            mapped(args[:1], Tensor, self.check_write)
        if name in ("numpy", "__array__"):  # The array would not see a change that is only recorded.
            self.note_read(args[0])
        if self._given_up:
            mapped([*args, *kwargs.values()], Tensor, self._check_current)
        with self:
            return corrected(function, args, kwargs)

    def note_read(self, tensor: Tensor) -> None:
        if self._made:
            self._check_current(tensor)
            self._read.add(self._memory_of(tensor))

    def _check_current(self, tensor: Tensor) -> None:
        if self.is_given_up(tensor):
            raise Unfusable(
                "changes a tensor in place and then uses another view of it", "make it with h.new_zeros(...)"
            )

    def give_up(self, tensor: Tensor) -> None:
        """A recorded call has changed the tensor, so its real memory is out of date."""
        self._given_up.add(self._memory_of(tensor))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags and _torch.draws(op, args, kwargs):
            raise Draws(kwargs.get("device"))
        if _torch.is_third_party(op):
            raise HasEffect(
                f"calls the operator {op}, which may have an effect",
                "use plain tensors and PyTorch's own ops",
            )
        changed = _torch.changed_by(op, args, kwargs)
        for tensor in changed:
            self.check_write(tensor)
        result = op(*args, **kwargs)
        if not changed:
            self._note_made(op, [] if op is _LIFT else args, result)
        return result

    def _note_made(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Some ops give a view and do not say so, such as `unsafe_chunk`, or `einsum` in inference mode."""
        sources: list[Tensor] = []
        mapped(args, Tensor, sources.append)
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(tensor, Tensor) and not _torch.is_borrowed(tensor):
                bases = [x for x in sources if op.is_view or _torch.share_memory(x, tensor)]
                memory = self._memory_of(bases[0]) if bases else id(tensor)
                if memory is not None:
                    self._made[id(tensor)] = tensor, memory

    def is_given_up(self, tensor: Tensor) -> bool:
        return bool(self._given_up) and self._memory_of(tensor) in self._given_up

    def check_write(self, tensor: Tensor) -> None:
        memory = self._memory_of(tensor)
        if memory is None:
            raise HasEffect("changes in place a tensor outside itself", "keep that tensor in the carry")
        if memory in self._read:
            raise Unfusable("changes a tensor in place after using it", "make a new tensor instead")

    def _memory_of(self, tensor: Tensor) -> int | None:
        if not self._made:
            return None
        made = self._made.get(id(tensor)) or self._made.get(id(torch.func.debug_unwrap(tensor)))
        return None if made is None else made[1]
