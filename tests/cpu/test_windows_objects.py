"""Kernels for Windows are loaded and run here. Only the calls that cross into or out of them are adapted."""

import contextlib
import ctypes
import dataclasses
import re
import sys
from unittest import mock

import pytest
import torch
from support.bodies import addressed, assert_matches_loop, counted, solving
from support.children import check_lstm, exit_code_of
from support.machine import cpu_settings, forgetting_kernels

import anyorder
from anyorder._backends import cpu, forks
from anyorder._backends.cpu import threads, variants
from anyorder._backends.cpu.llvm import INT, POINTER, Module
from anyorder._backends.cpu.target import MachineCode, current_target, host

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux" or not host().is_x86, reason="needs x86-64 Linux"),
]

WINDOWS = dataclasses.replace(host(), triple="x86_64-pc-windows-msvc")


class Text(str):
    links = ()


def adapted(module):
    """`run` takes this system's calling convention, and the C library is called with it."""
    text = str(module).replace("define void @run(", "define void @windows_run(")
    text += """
        define x86_64_sysvcc void @run(ptr %a, ptr %b) {
            call void @windows_run(ptr %a, ptr %b) noinline
            ret void
        }"""
    for name in re.findall(r"internal global ptr @(\w+)", text):
        returns, types = re.search(rf"declare (\w+) @{name}\((.*)\)", text).groups()
        args = ", ".join(f"{type} %a{i}" for i, type in enumerate(types.split(", ")))
        address = ctypes.cast(getattr(ctypes.CDLL("libm.so.6"), name), ctypes.c_void_p).value
        text = text.replace(f"global ptr @{name}\n", f"global ptr @windows_{name}\n")
        text += f"""
            define {returns} @windows_{name}({args}) {{
                %result = call x86_64_sysvcc {returns} inttoptr (i64 {address} to ptr)({args})
                ret {returns} %result
            }}"""
    text = Text(text)
    text.links = module.links
    return text


def pool():
    """Stands for `torch_parallel_for`, which would call a task by this system's convention."""
    module = Module()
    function = module.function("pool", [INT, INT, INT, POINTER, POINTER])
    begin, end, _, task, context = function.parameters
    with function.loop(begin, end) as index:
        function.call(task, [index, index + 1, context])
    return MachineCode(WINDOWS, module)


@contextlib.contextmanager
def as_on_windows():
    """Gives the text of each kernel that is loaded."""
    texts, tasks = [], pool()

    def load(target, module):
        assert target.is_windows
        texts.append(str(module))
        return MachineCode(target, adapted(module))

    def target():
        return dataclasses.replace(current_target(), triple=WINDOWS.triple)

    with (
        forgetting_kernels(),
        mock.patch.object(cpu, "current_target", target),
        mock.patch.object(variants, "MachineCode", load),
        mock.patch.object(threads, "parallel_for_address", lambda: tasks.address("pool")),
        mock.patch.object(forks, "is_child", False),
    ):
        yield texts


def run_kernels():
    torch.set_num_threads(1)
    with as_on_windows() as texts:
        # PyTorch's own pool would hang in this forked process, so only the kernels hear of two threads.
        with cpu_settings(512, threads=1, split_axis="rows"), mock.patch("torch.get_num_threads", lambda: 2):
            check_lstm()
        for make in (addressed, counted, solving):
            assert_matches_loop(make(), "cpu", torch.float32, order=1)
    assert len(texts) >= 8


def run_calls_to_the_c_library():
    def step(h, x):
        return h, (x.sin(), x.cos(), x.tan(), x.fmod(h), x.abs().pow(h), x.round())

    torch.set_num_threads(1)
    for bits, dtype in ((512, torch.float32), (128, torch.float64)):
        x = torch.tensor([[[0.5, -3e9, 7e20, 2.5, 1e30]]], dtype=dtype)
        h = torch.full_like(x[0], 0.7)
        with cpu_settings(bits, threads=1, split_axis=None), as_on_windows() as texts:
            torch.testing.assert_close(anyorder.scan(step, h, x)[1], step(h, x)[1])
        called = re.findall(r"internal global ptr @(\w+?)f?\n", "".join(texts))
        assert {"sin", "cos", "fmod"} <= set(called)


def run_with_a_large_frame():
    module, count = Module(), 5000
    function = module.function("run", [POINTER, POINTER])
    (source, result), frame = function.parameters, function.stack(INT, count)
    with function.loop(0, 8 * count, 8) as at:
        (frame + at).store((source + at).load(INT))
    with function.loop(0, 8 * count, 8) as at:
        (result + at).store((frame + (function.const(8 * count - 8) - at)).load(INT))
    code, numbers, reverse = MachineCode(WINDOWS, adapted(module)), torch.arange(count), torch.arange(count)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(code.address("run"))
    run(numbers.data_ptr(), reverse.data_ptr())
    assert reverse.tolist() == numbers.tolist()[::-1]


# An object that cannot be loaded ends the process.
@pytest.mark.parametrize("check", [run_kernels, run_calls_to_the_c_library, run_with_a_large_frame])
def test_objects_load_and_compute(check):
    assert exit_code_of(check) == 0
