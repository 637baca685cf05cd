"""Threads, forks, signals, and systems that withhold something."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding
import pytest
import torch
from support.children import PATIENCE_SECONDS, check_lstm, exit_code_of
from support.machine import forget_kernels, forgetting_kernels, splitting, using_threads
from support.steps import assert_matches_loop, loop, randn

import anyorder
from anyorder._backends import cpu
from anyorder._backends.cpu import launcher, target, threads, variants
from anyorder._bridge import warm
from anyorder._bridge.choice import choose


@pytest.fixture(autouse=True)
def nothing_remembered():
    with forgetting_kernels():
        yield


def check_small_cell(width):
    weight = randn(width, width, scale=0.3)
    step = lambda h, x: ((h @ weight + x).tanh(),) * 2  # noqa: E731
    assert_matches_loop(step, randn(5, width), randn(4, 5, width), [weight], order=1)


def test_threads_compile_run_and_free_kernels_at_once():
    def work(number):
        for turn in range(4):
            check_small_cell(2 + (number + turn) % 5)
            if number == turn:
                choose.cache_clear()
                warm.known.clear()
                cpu._compile.cache_clear()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with splitting("rows"), ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_code_is_not_freed_while_another_thread_compiles():
    forget_kernels()
    check_small_cell(3)
    with target._LOCK, ThreadPoolExecutor(1) as pool:
        pool.submit(forget_kernels).result(PATIENCE_SECONDS)
        engines = list(target._dropped)
        assert engines and not any(engine.closed for engine in engines)
    check_small_cell(3)
    assert all(engine.closed for engine in engines)


def test_a_fork_after_kernels_have_used_the_thread_pool():
    def in_child():
        # The parent's kernels, then new ones.
        (message,) = warnings_of(lambda: [check_small_cell(width) for width in (3, 4)])
        assert "on one thread, because this process was forked" in message

    with using_threads(2), splitting("rows"):
        check_small_cell(3)
        assert exit_code_of(in_child) == 0
        check_small_cell(3)


def test_a_fork_while_another_thread_compiles(monkeypatch):
    is_compiling, tidy = threading.Event(), target._tidy

    def slowly(*args):
        if not is_compiling.is_set():
            is_compiling.set()
            threading.Event().wait(0.5)
        tidy(*args)

    check_small_cell(3)
    monkeypatch.setattr(target, "_tidy", slowly)
    with using_threads(1), ThreadPoolExecutor(1) as pool:
        other = pool.submit(anyorder.scan, lambda h, x: (h * x, None), torch.ones(2, 3), torch.ones(2, 2, 3))
        assert is_compiling.wait(PATIENCE_SECONDS)
        assert exit_code_of(lambda: check_small_cell(4)) == 0
        assert other.result()[0].eq(1).all()


@pytest.mark.full_length
def test_a_spawn_after_first_use():
    check_small_cell(3)
    assert exit_code_of(check_lstm, "spawn") == 0


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell has put in the background starts by ignoring it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("owner", "name"), [(variants, "lower"), (target, "_tidy"), (llvmlite.binding, "create_mcjit_compiler")]
)
def test_ctrl_c_while_compiling(owner, name, monkeypatch, ctrl_c_raises):
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        monkeypatch.undo()
        press_ctrl_c()
        return original(*args, **kwargs)

    monkeypatch.setenv("ANYORDER_CACHE", "0")
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        check_small_cell(3)
    check_small_cell(3)
    with ThreadPoolExecutor(1) as pool:  # No lock is left held.
        pool.submit(check_small_cell, 4).result(PATIENCE_SECONDS)


def test_an_interrupt_at_any_line_leaves_the_next_call_right():
    package, choices = os.path.dirname(anyorder.__file__), random.Random(0)

    def interrupted_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            lines -= event == "line"
            # A real signal is not delivered between a block's last line and its `__exit__`.
            if lines <= 0 and event == "call" and frame.f_code.co_name != "__exit__":
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(package) else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            check_small_cell(3)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    interruptions = 0
    for _ in range(40):
        choose.cache_clear()
        warm.known.clear()
        interruptions += interrupted_after(choices.randrange(4000))
        check_small_cell(3)
    assert interruptions >= 20


def test_ctrl_c_ends_a_call_that_would_take_days(ctrl_c_raises):
    weight, init = torch.eye(64).roll(1, 0) * 1.1, torch.ones(8, 64)

    def run(scan, steps):
        return scan(lambda h, _: ((h @ weight).tanh(), None), init, steps=steps)[0]

    def in_child():
        run(anyorder.scan, 3)
        threading.Timer(0.3, press_ctrl_c).start()
        with pytest.raises(KeyboardInterrupt):
            run(anyorder.scan, 10**11)
        torch.testing.assert_close(run(anyorder.scan, 3), run(loop, 3))

    with using_threads(1):  # PyTorch's own operators hang in a forked child that has more.
        assert exit_code_of(in_child) == 0


def test_a_long_call_that_is_left_alone_is_right(monkeypatch):
    monkeypatch.setattr(launcher, "is_long", lambda *_: True)
    with using_threads(2), splitting("rows"):
        check_lstm()


def test_running_out_of_memory_for_a_result_raises():
    def total(steps):
        return anyorder.scan(lambda h, _: (h + 1, h), torch.zeros(2**10, 2**10), steps=steps)[0]

    with pytest.raises(MemoryError):
        total(2**38)
    assert total(2).eq(2).all()


def test_running_out_of_memory_for_the_workspace_raises(monkeypatch):
    monkeypatch.setattr("anyorder._ir.verify.MOST_ELEMENTS", 1 << 60)  # Tests verify every scan as if stored.

    def step(h, _):
        every = h[:, :, None, None] * h[:, None, :, None] * h[:, None, None, :]
        return (every / every.sum(1, keepdim=True)).amax((1, 2)), None

    with pytest.raises(MemoryError):
        anyorder.scan(step, torch.ones(1, 2**18), steps=1)
    check_small_cell(3)


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if warning.category is anyorder.FallbackWarning]


def test_a_system_that_forbids_executable_memory():
    set_mdwe, refuse_exec_gain = 65, 1  # What systemd's MemoryDenyWriteExecute asks of Linux 6.3 or later.

    def in_child():
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        if prctl is None or prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))) != 0:
            llvmlite.binding.ffi.lib.LLVMPY_TryAllocateExecutableMemory._cfn = lambda: 1
        (message,) = warnings_of(lambda: check_lstm(backend="eager"))
        assert "forbids executable memory" in message
        with anyorder.backend("cpu"), pytest.raises(RuntimeError, match="forbids executable memory"):
            check_lstm()

    with using_threads(1):
        assert exit_code_of(in_child) == 0


def test_a_pytorch_without_the_thread_pool_entry(monkeypatch):
    monkeypatch.setattr(threads.ctypes, "CDLL", lambda _: object())
    threads.parallel_for_address.cache_clear()
    try:
        with using_threads(2), splitting("rows"):
            (message,) = warnings_of(check_lstm)
    finally:
        threads.parallel_for_address.cache_clear()
    assert "on one thread" in message


@pytest.mark.full_length
def test_a_killed_first_run_then_four_at_once_with_no_compiler_and_nowhere_to_write(tmp_path):
    tmp_path.chmod(0o555)
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = dict.fromkeys(("HOME", "TMPDIR", "PATH"), str(tmp_path))
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "OMP_WAIT_POLICY": "PASSIVE"}
    environment["ANYORDER_CACHE_DIR"] = os.path.join(os.devnull, "kernels")

    def start(first_line=""):
        code = f"{first_line}\nfrom support.children import check_lstm; check_lstm()"
        return subprocess.Popen([sys.executable, "-c", code], env=environment, cwd=tmp_path)

    killed = start(
        "import os, anyorder._backends.cpu.target as t; t._tidy = lambda *_: os.kill(os.getpid(), 9)"
    )
    assert killed.wait(PATIENCE_SECONDS) == -9
    assert [process.wait(PATIENCE_SECONDS) for process in [start() for _ in range(4)]] == [0] * 4
    assert not list(tmp_path.iterdir())  # The mode would not have stopped root.
