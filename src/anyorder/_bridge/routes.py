"""Which tensors a derivative's launch takes, and where its results go. A warm launch works that out once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge import derivatives
from anyorder._bridge.batching import run_under_legacy_vmap
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.execute import Call
from anyorder._bridge.vetting import Operands
from anyorder._ir.ops import DType, Shape
from anyorder._transforms.derivation import Derivative


class Route:
    """It gives `count` derivatives. The call's operands and its `results` results come before the seeds."""

    def __init__(self, call: Call, derivative: Derivative, count: int, results: int, seeds: int) -> None:
        scan, forced = derivative.scan, call.forced or forced_backend()
        self._call = Call(scan, len(scan.results), call.extent, call.order + 1, forced, call.recorders)
        self._sources: list[int] = []
        self._ones: list[DType] = []
        first_result = len(call.scan.inputs)
        first_seed = first_result + results
        absent = first_seed + seeds

        def one(dtype: DType) -> int:
            self._ones.append(dtype)
            return absent + len(self._ones)

        def take(sources: list[int | None]) -> range:
            self._sources = [absent if source is None else source for source in sources]
            return range(len(scan.results))

        self.targets = derivatives.run_derivative(
            derivative,
            count,
            operands=range(first_result),
            results=range(first_result, first_seed),
            seeds=range(first_seed, absent),
            ones=one,
            run=take,
        )

    def follow(
        self,
        run: Callable[[Call, Operands], Sequence[Tensor]],
        operands: Operands,
        results: Operands,
        seeds: Operands,
    ) -> list[Tensor | None]:
        if not self._sources:
            return [None] * len(self.targets)
        call, pool = self._call, [*operands, *results, *seeds, None]
        for dtype in self._ones:
            pool.append(filled(1, call, (call.extent.batch,), pool, dtype))
        tensors = [pool[source] for source in self._sources]
        for seed in seeds:
            if seed is not None and _torch.is_legacy_batched(seed):
                found = run_under_legacy_vmap(run, call, tensors)
                break
        else:
            found = run(call, tensors)
        return [None if target is None else found[target] for target in self.targets]


def filled(number: int, call: Call, shape: Shape, operands: Operands, dtype: DType) -> Tensor:
    device = next(operand for operand in operands if operand is not None).device
    return torch.full(call.extent.group_axis + shape, number, dtype=TORCH_DTYPES[dtype], device=device)
