"""Finds what a hand-written backward depends on by a path that its graph lacks.

Such a path runs through something that the forward worked out, or through one detached use of a tensor.
Neither can be told from a mask by looking. So an op is run again on copies of its arguments, moved a little,
and the change in its backward's results is compared with the change that their graph predicts.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_MOST_SIGNATURES = 64  # Of one op. An argument that counts the calls would fill any table.


class Gap(NamedTuple):
    """The gradient for the argument at `result` varies unseen with that at `source`, or the cotangents."""

    source: int | None
    result: int


_known: WeakKeyDictionary[type, dict[Any, list[Gap]]] = WeakKeyDictionary()


def gaps_in(function: Any, args: Sequence[Any], varying: Sequence[int]) -> list[Gap]:
    """Among the arguments at `varying`. Each op is tried once for each kind of arguments."""
    known = _known.setdefault(function, {})
    signature = (*varying, *map(_kind_of, args))
    if signature not in known:
        if len(known) == _MOST_SIGNATURES:
            del known[next(iter(known))]
        known[signature] = _search(function, args, varying)
    return known[signature]


def _kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.ndim, value.device
    return value if isinstance(value, int | str) else type(value)


def _search(function: Any, args: Sequence[Any], varying: Sequence[int]) -> list[Gap]:
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.enable_grad())
        with contextlib.suppress(RuntimeError):  # `torch.func` forbids these hooks, and so a checkpoint too.
            # A checkpoint round the op counts the tensors that are saved.
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        for dtype in (torch.float64, torch.float32, None):
            with contextlib.suppress(Exception):  # It has no kernel for that type, or cannot run twice.
                return _Trial(function, args, varying, dtype).gaps()
    return []


class _Trial:
    """An op's backward, as a function of the op's arguments and cotangents."""

    def __init__(
        self, function: Any, args: Sequence[Any], varying: Sequence[int], dtype: torch.dtype | None
    ) -> None:
        self._function, self._varying = function, varying
        self._generator = torch.Generator().manual_seed(0)
        self._args = [x.detach().to(dtype or x.dtype) if _is_real(x) else x for x in args]
        for at in varying:  # Zeros, as from a weight that starts there, would hide every product.
            x = self._args[at]
            self._args[at] = x if x.any() else self._signs(x) / 3
        self._cotangents: list[Tensor] = []
        # Even in float64, an op may round to float32 within.
        self._epsilon = max(torch.finfo(x.dtype).eps for x in [torch.ones(()).float(), *self._reals()])
        self._share = 2**-12 if dtype is torch.float64 else max(2**-8, 8 * self._epsilon)

    def gaps(self) -> list[Gap]:
        leaves, results = self._run(self._args)
        sources: list[int | None] = [*results, None]
        found = []
        for source in sources:
            moved = self._cotangents if source is None else [self._args[source]]
            moves = [self._share * self._signs(x) * (x.abs() + (x == 0) * x.abs().mean() / 8) for x in moved]
            behind, ahead = (self._moved(source, moves, sign) for sign in (-1, 1))
            for at, middle in results.items():
                if self._is_unseen(behind[at], middle, ahead[at], leaves[source], moves):
                    found.append(Gap(source, at))
        return found

    def _is_unseen(
        self, behind: Tensor, middle: Tensor, ahead: Tensor, leaves: list[Tensor], moves: list[Tensor]
    ) -> bool:
        first, second = middle.detach() - behind, ahead - middle.detach()
        change = ((first + second) / 2).nan_to_num(0, 0, 0)
        is_smooth = (first - second).abs() < change.abs() / 4  # Elsewhere a mask has flipped.
        weights = change.sign() * is_smooth
        seen = _total(change * weights)
        if seen <= _total(change.abs()) / 2:
            return False
        predicted = 0.0
        if middle.requires_grad:
            slopes = torch.autograd.grad(middle, leaves, weights, retain_graph=True, materialize_grads=True)
            predicted = sum(_total(slope * move) for slope, move in zip(slopes, moves, strict=True))
        rounding = 4 * self._epsilon * _total(middle.detach().abs() * is_smooth)
        return abs(seen - predicted) > max(0.01, 4 * self._share) * seen + rounding

    def _moved(self, source: int | None, moves: list[Tensor], sign: int) -> dict[int, Tensor]:
        args, cotangents = list(self._args), self._cotangents
        if source is None:
            cotangents = [g + sign * move for g, move in zip(cotangents, moves, strict=True)]
        else:
            args[source] = args[source] + sign * moves[0]
        return {at: g.detach() for at, g in self._run(args, cotangents)[1].items()}

    def _run(
        self, args: Sequence[Any], cotangents: Sequence[Tensor] = ()
    ) -> tuple[dict[int | None, list[Tensor]], dict[int, Tensor]]:
        """The leaves of each source, and the gradient of each argument that gets one."""
        leaves = {at: args[at].clone().requires_grad_() for at in self._varying}
        copies = [leaves.get(at, x).clone() if isinstance(x, Tensor) else x for at, x in enumerate(args)]
        device = args[self._varying[0]].device
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            returned = self._function.apply(*copies)
            outputs = returned if isinstance(returned, tuple) else [returned]
            outputs = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
            self._cotangents = self._cotangents or [self._signs(y) for y in outputs]
            seeds = [g.clone().requires_grad_() for g in cotangents or self._cotangents]
            found = torch.autograd.grad(
                outputs, [*leaves.values()], [g.clone() for g in seeds], create_graph=True, allow_unused=True
            )
        results = {at: g for at, g in zip(leaves, found, strict=True) if g is not None}
        return {None: seeds, **{at: [x] for at, x in leaves.items()}}, results

    def _reals(self) -> list[Tensor]:
        return [x for x in self._args if _is_real(x)]

    def _signs(self, x: Tensor) -> Tensor:
        """Random numbers of either sign, with sizes from 0.5 to 1.5."""
        uniform = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu") * 2 - 1
        return (uniform + uniform.sign() / 2).to(x.device, x.dtype)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _total(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).sum(dtype=torch.promote_types(x.dtype, torch.float32)))
