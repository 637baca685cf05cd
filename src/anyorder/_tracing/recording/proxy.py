"""What a step gets in place of tensors while it is recorded."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Spec

if TYPE_CHECKING:
    from anyorder._tracing.recording.recorder import Recorder

_CPU = torch.device("cpu")


class Answers:
    """Questions about shape and type, which need not go through the recorder."""

    recorder: Recorder
    slot: int
    spec: Spec
    is_standing_in = False  # For a real tensor, and not for the result of a recorded call.
    is_nested = is_sparse = is_quantized = False
    layout = torch.strided

    @property
    def shape(self) -> torch.Size:
        return self.recorder.shape_shown(self.spec.shape or ())

    @property
    def ndim(self) -> int:
        return len(self.spec.shape or ())

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def device(self) -> torch.device:
        return _CPU if self.slot in self.recorder.on_host else self.recorder.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_meta(self) -> bool:
        return self.device.type == "meta"

    @property
    def is_mps(self) -> bool:
        return self.device.type == "mps"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def data(self: Any) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> NoReturn:
        raise Unfusable("assigns to the `data` of a tensor", "write `v = v + (new - v).detach()`")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    ndimension, nelement = dim, numel

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def element_size(self) -> int:
        return self.dtype.itemsize

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def new_tensor(self, data: Any, **options: Any) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device).new_tensor(data, **options)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        """Its text could decide what the step does, and would not be the tensor's."""
        if self.recorder.is_open:
            raise Unfusable("turns a tensor into text", "return it in y, and print it afterwards")
        return f"<traced {self.dtype} tensor of shape {self.spec.shape}>"


class Proxy(Answers, torch.Tensor):  # type: ignore[misc, override]
    """Beneath it is a meta tensor, so code that bypasses the recorder finds no data."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unfusable(
            "hands a tensor to code that is not recorded", "use plain tensors and PyTorch's own ops"
        )


def holds_proxy(items: Any) -> bool:
    if isinstance(items, (tuple, list)):
        return any(map(holds_proxy, items))
    return isinstance(items, Proxy)
