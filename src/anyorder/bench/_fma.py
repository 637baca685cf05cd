"""The machine's limit of arithmetic, as a generated loop."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch

from anyorder._backends.cpu.llvm import FLOAT, POINTER, Module, Variable
from anyorder._backends.cpu.target import MachineCode, host
from anyorder.bench._processes import Step

# Some tens of milliseconds, beside which starting the threads is nothing.
_FMA_ITERATIONS = 4_000_000


def fma_step() -> Step:
    """Nothing but float32 multiply-adds in registers, on as many threads as PyTorch uses."""
    vector = FLOAT.times(host().vector_bits // FLOAT.bits)
    module = Module()
    function = module.function("fma", [POINTER])
    # The values come from memory and go back to it, so that LLVM can neither merge the sums nor drop them.
    places = [function.parameters[0] + index * host().vector_bits // 8 for index in range(_fma_sums() + 1)]
    factor = places.pop().load(vector)
    sums = [Variable(place.load(vector)) for place in places]
    with function.loop(0, _FMA_ITERATIONS):
        for total in sums:
            total.set(total.get().multiply_add(factor, factor))
    for place, total in zip(places, sums, strict=True):
        place.store(total.get())
    code = MachineCode(host(), module)
    # The sums settle at 1, so no value is ever subnormal or infinite.
    buffers = torch.full((torch.get_num_threads(), len(places) + 1, vector.lanes), 0.5)
    pool = ThreadPoolExecutor(len(buffers))

    def step() -> dict[str, torch.Tensor]:
        # A call through ctypes releases the GIL.
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("fma"))
        list(pool.map(loop, [buffer.data_ptr() for buffer in buffers]))
        return {"sums": buffers}

    return step


def fma_step_flops() -> int:
    return 2 * _FMA_ITERATIONS * _fma_sums() * (host().vector_bits // FLOAT.bits) * torch.get_num_threads()


def _fma_sums() -> int:
    """Enough independent sums to hide the instruction's latency, and few enough to stay in registers."""
    return host().registers * 3 // 4
