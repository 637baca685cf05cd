"""A tensor of outputs that each step lengthens with `cat`. The kernel gives only the pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from anyorder._loops.numbers import Varying, formula_of
from anyorder._loops.operands import End
from anyorder._loops.recording import Argument, LoopRecorder
from anyorder._loops.verdicts import Unsteady
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Kind, Spec

CATS = (torch.cat, torch.concat, torch.concatenate, torch.vstack, torch.hstack)


class Growth:
    """`ends` are carries of the tensor's last slices, by their number. `length` counts its slices."""

    def __init__(self, recorder: LoopRecorder, start: Tensor, axis: int, name: str) -> None:
        self.recorder, self.start, self.axis, self.name = recorder, start, axis, name
        self.ends: dict[int, Argument] = {}
        recorder.note_selected(start)
        self.length: Any = recorder.counter(Varying(recorder, int, formula_of(recorder, start.shape[axis])))

    def end(self, count: int) -> Tensor:
        if count > self.start.shape[self.axis]:
            raise Unsteady(f"reads further back in {self.name} than it goes", "start it with more steps")
        if count not in self.ends:
            shape = [count if at == self.axis else size for at, size in enumerate(self.start.shape)]
            operand = End(self.recorder.hold(self.start), self.axis, count)
            self.ends[count] = self.recorder.leaf(Spec(tuple(shape), self.start.dtype), Kind.CARRY, operand)
        return self.ends[count].proxy


class Grown:
    """What a recorded step sees of it, after these `pieces` were added at its back, or at its front."""

    def __init__(self, growth: Growth, pieces: Sequence[Tensor] = (), at_front: bool = False) -> None:
        self.growth, self.pieces, self.at_front = growth, pieces, at_front
        self.dtype, self.device, self.ndim = growth.start.dtype, growth.start.device, growth.start.ndim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    @property
    def shape(self) -> tuple[Any, ...]:
        growth = self.growth
        length = growth.length + sum([piece.shape[growth.axis] for piece in self.pieces])
        return tuple([length if at == growth.axis else size for at, size in enumerate(growth.start.shape)])

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def refuse(self, *args: Any) -> NoReturn:
        raise Unfusable(
            f"uses the whole of {self.growth.name}, which grows at each step",
            "read only its last steps, as in outputs[:, -1], or keep a running summary",
        )

    __getattr__ = __bool__ = __iter__ = __len__ = __setitem__ = __eq__ = __ne__ = __repr__ = refuse

    def joined(self, join: Any, parts: Sequence[Any], *args: Any, **kwargs: Any) -> Grown:
        growth, at_front = self.growth, parts[0] is not self
        others = parts[:-1] if at_front else parts[1:]
        axis = next(iter([*args, *kwargs.values()]), int(join is torch.hstack and self.ndim > 1))
        is_along = type(axis) is int and axis % self.ndim == growth.axis and "out" not in kwargs
        is_along &= join is not torch.vstack or self.ndim > 1
        is_mixed = (at_front != self.at_front and self.pieces) or (at_front and growth.ends)
        if not is_along or is_mixed or not all(issubclass(type(x), Tensor) for x in others) or not others:
            self.refuse()
        empty = growth.start.new_empty([n * (at != growth.axis) for at, n in enumerate(growth.start.shape)])
        piece = join([empty, *others], *args, **kwargs)  # It raises where the real call would.
        if piece.dtype != self.dtype:
            raise Unsteady(f"changes the dtype of {growth.name}")
        if self.ndim in (4, 5) and all(x.ndim == self.ndim and x.dtype == self.dtype for x in others):
            piece = join(others, *args, **kwargs)  # With the empty tensor, it would lose channels last.
        return Grown(growth, [piece, *self.pieces] if at_front else [*self.pieces, piece], at_front)

    def last(self, count: int) -> Tensor:
        axis = self.growth.axis
        if not self.pieces:  # It lies in memory as the start does, until something is joined to that.
            return self.growth.end(count).clone()
        missing = count - sum([piece.shape[axis] for piece in self.pieces])
        parts = [self.growth.end(missing), *self.pieces] if missing > 0 else list(self.pieces)
        return torch.cat(parts, axis).narrow(axis, -count, count)

    def __getitem__(self, index: Any) -> Tensor:
        index, axis = index if type(index) is tuple else (index,), self.growth.axis
        if index[:1] == (...,):
            index = (*[slice(None)] * (self.ndim - len(index) + 1), *index[1:])
        if len(index) <= axis or self.at_front or not all(type(x) in (int, slice) for x in index[:axis]):
            self.refuse()
        item = index[axis]
        start = item.start if type(item) is slice and item.stop is None and item.step is None else item
        if type(start) is not int or start >= 0:
            self.refuse()
        recorder = self.growth.recorder
        with torch.set_grad_enabled(recorder.has_gradients):
            end = recorder.borrow(self.last(-start))
        return end[index]


for _name in "add sub mul truediv matmul pow".split():  # noqa: SIM905
    for _form in ("__{}__", "__r{}__", "__i{}__"):
        setattr(Grown, _form.format(_name), Grown.refuse)
