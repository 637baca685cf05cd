"""What a step gets in place of tensors while it is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from anyorder._bridge.tracing import rules  # noqa: F401  Fills the table.
from anyorder._bridge.tracing.multi_head import multi_head_attention
from anyorder._bridge.tracing.symbols import Spec, Unfusable
from anyorder._bridge.tracing.table import Spelling, spellings, spellings_by_function

if TYPE_CHECKING:
    from anyorder._bridge.tracing.recorder import Recorder

_FUNCTIONS = spellings_by_function()
_READS_VALUES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy")


class Proxy:
    """Answers questions about its shape and type, and hands every operation to its recorder."""

    recorder: Recorder
    slot: int
    spec: Spec
    is_nested = False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        proxy = first_proxy(args)
        if proxy is None:
            proxy = first_proxy(tuple(kwargs.values()))
        if proxy is None:
            return NotImplemented
        if function in _MADE_ALIKE and len(args) == 2 and not kwargs and not isinstance(args[0], Proxy):
            return _MADE_ALIKE[function](*args)
        spelling = _FUNCTIONS.get(function)
        if spelling is not None:
            return proxy.recorder.record(spelling, args, kwargs)
        if function is torch.nn.functional.multi_head_attention_forward:
            try:
                return multi_head_attention(*args, **kwargs)
            except Unfusable as error:
                proxy.recorder.refuse(str(error))
        if function in _ANSWERED_BY_PROXY:
            return _ANSWERED_BY_PROXY[function](*args)
        # The getter of a property is called `__get__`, and belongs to the property.
        named = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
        proxy.recorder.refuse(f"uses {getattr(named, '__name__', named)}, which is not fused")

    @property
    def shape(self) -> torch.Size:
        return self.recorder.shape_shown(self.spec)

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def T(self) -> Any:
        return self.recorder.record(Spelling("permute"), (self, tuple(range(self.ndim))[::-1]), {})

    @property
    def mT(self) -> Any:
        return self.recorder.record(Spelling("transpose"), (self, -2, -1), {})

    @property
    def data(self) -> Any:
        return self.recorder.record(Spelling("detach"), (self,), {})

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
        return False

    def new_tensor(self, data: Any, **options: Any) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device).new_tensor(data, **options)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        yield from self.recorder.record(Spelling("unbind"), (self,), {})

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.record(
            Spelling("__getitem__"), (self, index if isinstance(index, tuple) else (index,)), {}
        )

    def __setitem__(self, index: Any, source: Any) -> None:
        index = index if isinstance(index, tuple) else (index,)
        self.recorder.record(Spelling("__setitem__", in_place=True), (self, index, source), {})

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} tensor of shape {self.spec.shape}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


class TensorProxy(Proxy, torch.Tensor):  # type: ignore[misc, override]
    """A proxy that passes `isinstance(x, torch.Tensor)`, and that `autograd.Function` cannot let by unseen.

    Beneath it is an empty meta tensor, so code that bypasses `__torch_function__` finds no data.
    """


def first_proxy(items: tuple[Any, ...] | list[Any]) -> Proxy | None:
    for item in items:
        if isinstance(item, Proxy):
            return item
        if isinstance(item, (tuple, list)):
            found = first_proxy(item)
            if found is not None:
                return found
    return None


def _method(spelling: Spelling) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return args[0].recorder.record(spelling, args, kwargs)

    return method


def _read_values(self: Proxy) -> NoReturn:
    self.recorder.refuse("branches on a tensor's values or reads them into Python")


_ANSWERED_BY_PROXY: dict[Any, Callable[..., Any]] = {
    torch.numel: Proxy.numel,
    torch.is_floating_point: Proxy.is_floating_point,
    torch.is_complex: Proxy.is_complex,
    # Newer releases of Dynamo spell these attributes as ops.
    torch.ops.aten.numpy_T: lambda x: x.T,
    torch.ops.aten.mT: lambda x: x.mT,
}
# An outside tensor that takes only a proxy's type or shape stays outside, so it can still be per row.
_MADE_ALIKE: dict[Any, Callable[[torch.Tensor, Proxy], torch.Tensor]] = {
    torch.Tensor.to: lambda x, like: x.to(like.device, like.dtype),
    torch.Tensor.type_as: lambda x, like: x.to(like.device, like.dtype),
    torch.Tensor.view_as: lambda x, like: x.view(like.shape),
    torch.Tensor.reshape_as: lambda x, like: x.reshape(like.shape),
}

for _name, _spelling in spellings("Tensor").items():
    if _name not in vars(Proxy):
        setattr(Proxy, _name, _method(_spelling))
for _name in _READS_VALUES:
    setattr(Proxy, _name, _read_values)
