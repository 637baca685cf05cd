"""What a plain loop's step gets in the rows that have ended, and what becomes of their outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops.loop import Loop, select_rows
from anyorder._lowering.axes import Placement
from anyorder._tracing.recording.following import Follower


class Padding:
    """Dead rows repeat the work of a live one, the donor, cut from the graph.

    The step still runs on them. With made-up values it could raise, as on a singular matrix, or send a zero
    gradient times an infinity to the weights. A step with no live row repeats the first one that has any.
    """

    def __init__(self, loop: Loop) -> None:
        assert loop.live is not None
        self._loop, self.live = loop, loop.live
        rows = (loop.live if loop.batch is not None else loop.live[:, None]).to(torch.uint8)
        busy, times = rows.amax(1), torch.arange(loop.steps, device=loop.device)
        first = loop.steps - 1 - busy.flip(0).argmax() if loop.reverse else busy.argmax()
        self._is_busy = busy.bool()
        self._times = torch.where(self._is_busy, times, first)
        lengths = rows.sum(0)
        self._donors = (rows * lengths).argmax(1)[self._times]
        self.inputs = list(map(self._input, loop.inputs, loop.input_axes))
        self._is_empty, self._longest = lengths == 0, lengths.argmax(0, keepdim=True)
        may_look = torch.is_grad_enabled() and not _torch.is_recording() and not lengths.is_meta
        self._lends = may_look and _torch.any_in_any_sample(self._is_empty)
        self._lent: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}

    def follower(self, tensors: Sequence[Tensor], is_first: bool) -> Follower | None:
        """What a step runs under, given its carries and inputs. Only lending needs one after the first."""
        loop = self._loop
        if loop.batch is None or not (is_first or self._lent):
            return None
        given = loop.batch, loop.device, tensors, loop.carry_axes + loop.input_axes
        return _Lending(self._lend, *given) if self._lends else Follower(*given)

    def _lend(self, x: Tensor, axis: int) -> Tensor:
        key = id(x), axis, _torch.version_of(x)
        if key not in self._lent:  # Holding the tensor keeps its address unique.
            spare = x.detach().index_select(axis, self._longest).expand_as(x)
            self._lent[key] = x, select_rows(self._is_empty, axis, spare, x)
        return self._lent[key][1]

    def carries(self, t: int, carries: Sequence[Tensor]) -> list[Tensor]:
        filled = []
        for carry, start, axis in zip(carries, self._loop.carries, self._loop.carry_axes, strict=True):
            spare = torch.where(self._is_busy[t], carry.detach(), start.detach())
            spare = spare if axis is None else spare.index_select(axis, self._donors[t : t + 1])
            filled.append(select_rows(self.live[t], axis, carry, self._or_ones(spare).expand_as(carry)))
        return filled

    def _input(self, x: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return select_rows(self._is_busy, 0, x, self._or_ones(x.detach()[self._times]))
        spare = x.detach().movedim(axis + 1, 1)[self._times, self._donors].unsqueeze(axis + 1)
        live = self.live.reshape(self._loop.steps, *[1] * axis, -1, *[1] * (x.ndim - 2 - axis))
        return torch.where(live, x, self._or_ones(spare))

    def _or_ones(self, spare: Tensor) -> Tensor:
        """For a loop that is all padding. Zeros would not do for x / ‖x‖, but are always a valid index."""
        return torch.where(self._is_busy.any(), spare, torch.full_like(spare, spare.dtype is not torch.int64))


class _Lending(Follower):
    """An empty row also borrows its part of the tensors that the step closes over.

    Its own may be unusable, as an attention mask that hides everything is.
    """

    def __init__(self, lend: Callable[[Tensor, int], Tensor], *args: Any) -> None:
        super().__init__(*args)
        self._lend = lend

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def lent(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(lent, value))
            return self._lend(value, axes[id(value)]) if id(value) in axes else value

        axes = self.outside_rows(function, args, kwargs or {})
        keywords = {name: lent(value) for name, value in (kwargs or {}).items()}
        return super().__torch_function__(function, types, lent(tuple(args)), keywords)


def zero_where_dead(live: Tensor, placement: Placement | None, y: Tensor) -> Tensor:
    if placement is None:
        return select_rows(live, None, y, torch.zeros_like(y))
    runs = y.shape[placement.axis] // (len(live) * placement.inner)  # A reshape may have merged the batch.
    rows = live[None, :, None].expand(runs, -1, placement.inner).reshape(-1)
    return select_rows(rows, placement.axis, y, torch.zeros_like(y))
