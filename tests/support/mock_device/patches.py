"""What `torch.cuda` and `torch.mps` ask of their drivers, and the few ops that the CPU has no kernel for."""

import warnings

import torch
from support.mock_device.installing import variable

_aten = torch.library.Library("aten", "IMPL")
_own = torch.ops.mock_device


def is_available():
    return True


is_available.__module__ = "torch.cuda"  # `fuse` knows PyTorch's functions by their names.


def _get_rng_state(device=None):
    if variable("is_capturing").value:
        raise RuntimeError("Cannot read a generator's state during CUDA graph capture.")
    return torch.get_rng_state()


def _patch(module, key):
    """The CPU's kernels draw from the CPU's generator."""
    module.is_available, module._lazy_init = is_available, lambda: None
    module.manual_seed = module.manual_seed_all = lambda seed: None
    module.get_rng_state = _get_rng_state
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    _aten.impl("_efficientzerotensor", torch.zeros, key)


def patch_mps():
    _patch(torch.mps, "MPS")
    torch.backends.mps.is_built = torch.backends.mps.is_macos_or_newer = lambda *version: True


def patch_cuda(library):
    cuda = torch.cuda
    _patch(cuda, "CUDA")
    cuda._exchange_device = cuda._maybe_exchange_device = lambda index: library.mock_exchange_device(index)
    cuda.current_device, cuda.device_count = lambda: library.mock_exchange_device(-1), lambda: 2
    cuda.is_initialized = cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.is_current_stream_capturing = lambda: bool(variable("is_capturing").value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is replaced.
        for key in ("CUDA", "AutogradCUDA"):
            _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            _aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for name in ("_softmax", "_log_softmax"):
            _aten.impl(name, _widening(getattr(torch.ops.aten, name)), "CUDA")
            _aten.impl(
                f"{name}_backward_data", _narrowing(getattr(torch.ops.aten, f"{name}_backward_data")), "CUDA"
            )


def _biased(x, bias):
    return x if bias is None else x + bias


def _lstm_cell(from_input, from_state, c, input_bias=None, state_bias=None):
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, from_input.detach()


def _gru_cell(from_input, from_state, h, input_bias=None, state_bias=None):
    (xr, xz, xn), (hr, hz, hn) = [
        _biased(*pair).chunk(3, 1) for pair in ((from_input, input_bias), (from_state, state_bias))
    ]
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (h - new), from_input.detach()


def _widening(softmax):
    """CUDA's kernel can take float16 and give float32."""

    def kernel(x, dim, half_to_float):
        host = _own.on_host(x)
        return _own.on_device_of(softmax(host.float() if half_to_float else host, dim, False), x)

    return kernel


def _narrowing(backward):
    def kernel(grad, y, dim, input_dtype):
        return _own.on_device_of(
            backward(_own.on_host(grad), _own.on_host(y), dim, y.dtype).to(input_dtype), y
        )

    return kernel
