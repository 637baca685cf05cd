"""Machine code is kept on disk, and no fault of the disk or an entry costs more than a compilation."""

import ctypes
import dataclasses
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import pytest
from support.children import PATIENCE_SECONDS

from anyorder._backends.cpu import disk_cache
from anyorder._backends.cpu.llvm import POINTER, Module
from anyorder._backends.cpu.target import MachineCode, Target, host

pytestmark = pytest.mark.cpu_only
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ANYORDER_CACHE", raising=False)
    monkeypatch.setenv("ANYORDER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Loads and runs a function that writes a number, and says whether it had to be compiled."""
    texts, compile = [], Target._compile
    monkeypatch.setattr(Target, "_compile", lambda self, text: texts.append(text) or compile(self, text))

    def run(number=7, target=None):
        module, before, written = Module(), len(texts), ctypes.c_int64()
        function = module.function("run", [POINTER])
        function.parameters[0].store(function.const(number))
        code = MachineCode(target or host(), module)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("run"))(ctypes.addressof(written))
        assert written.value == number
        return len(texts) > before

    return run


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_second_process_compiles_nothing(folder):
    """Its libraries lie at other addresses, and its sets iterate in another order."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    check = "from support import children, machine\n"
    check += "with machine.cpu_settings(512, 2, 'rows'): children.check_lstm()"
    forbid = "from anyorder._backends.cpu.target import Target; del Target._compile"
    for seed, first_line in enumerate(["", forbid]):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", f"{first_line}\n{check}"]
        subprocess.run(command, env=environment, check=True, timeout=PATIENCE_SECONDS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: bytes(len(own)),
        lambda own, other: other,
    ],
    ids=["empty", "cut short", "one bit", "zeros", "another entry"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, folder, compiles):
    assert compiles(7)
    (own,) = entries(folder)
    assert compiles(8)
    (other,) = set(entries(folder)) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert [compiles(7), compiles(7), compiles(8)] == [True, False, False]


def test_another_processor_or_llvm_has_entries_of_its_own(compiles, monkeypatch):
    assert [compiles(), compiles()] == [True, False]
    assert compiles(target=dataclasses.replace(host(), cpu="generic"))
    assert compiles(target=dataclasses.replace(host(), features=""))
    monkeypatch.setattr(llvmlite, "__version__", "0.0")
    assert compiles()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["mkdir", "open", "replace"])
def test_a_disk_that_takes_no_writes_still_serves_its_entries(call, code, folder, compiles, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    assert compiles(7)
    before = entries(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Path if call == "mkdir" else os, call, fail)
        patch.setattr(os, "utime", fail)
        assert [compiles(8), compiles(8), compiles(7)] == [True, True, False]
    assert entries(folder) == before


def test_a_file_in_the_place_of_the_folder(folder, compiles):
    folder.write_text("mine")
    assert [compiles(), compiles()] == [True, True]
    assert folder.read_text() == "mine"


@needs_modes
def test_entries_are_private_whatever_the_umask(folder, compiles):
    before = os.umask(0)
    try:
        compiles()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))] == [0o700, 0o700, 0o600]


@needs_modes
@pytest.mark.parametrize("fault", ["entry", "shelf", "owner"])
def test_code_that_another_user_could_have_written_is_not_loaded(fault, folder, compiles, monkeypatch):
    compiles()
    (entry,) = entries(folder)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if fault == "entry" else entry.parent).chmod(0o777)
    assert compiles()


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHELVES", 1)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)

    def is_kept(name, size=1000):
        made = []
        assert disk_cache.cached(name, lambda: made.append(name) or bytes(size)) == bytes(size)
        for path in entries(folder):  # The clock of a file system is too coarse to order these calls.
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        return not made

    assert "".join(name for name in "abcadacb" if is_kept(name)) == "aac"
    assert not is_kept("larger than the whole cache", 4000)
    assert len(entries(folder)) == 3


def test_racing_writers_readers_and_evictions(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHELVES", 1)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 300_000)

    def is_right(turn):
        code = bytes([turn % 5]) * 90_000
        return disk_cache.cached(str(turn % 5), lambda: code) == code

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))
    assert all(len(path.name) == 64 for path in entries(folder))


def test_it_can_be_turned_off(folder, compiles, monkeypatch):
    compiles(7)
    monkeypatch.setenv("ANYORDER_CACHE", "0")
    assert compiles(7) and compiles(8) and len(entries(folder)) == 1
    monkeypatch.setenv("ANYORDER_CACHE", "never")
    with pytest.raises(ValueError, match="ANYORDER_CACHE must be 0 or 1, got 'never'"):
        compiles()


@pytest.mark.skipif(sys.platform != "linux", reason="the folder differs by platform")
def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ANYORDER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.cache_folder() == tmp_path / "anyorder"
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert disk_cache.cache_folder() is None
