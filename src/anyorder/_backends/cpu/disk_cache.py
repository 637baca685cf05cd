"""Keeps machine code on disk, so that another process need not compile it.

An entry is named by a hash of everything that its code was made from, and starts with a hash of that name and
the code. Whatever goes wrong with the disk or an entry, the code is only compiled again.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
# Entries are spread over this many folders, each with its share of the bytes, so a write lists only a few.
_SHELVES = 32
_HASH_BYTES = hashlib.sha256().digest_size


def cached(source: str, compile: Callable[[], bytes]) -> bytes:
    """Returns the code that is stored for `source`, or else compiles and stores it."""
    folder = cache_folder()
    if folder is None:
        return compile()
    key = hashlib.sha256(source.encode()).digest()
    path = folder / f"kernels-{key[0] % _SHELVES:02}" / key.hex()
    with contextlib.suppress(OSError):
        if (stored := _read(path, key)) is not None:
            return stored
    code = compile()
    with contextlib.suppress(OSError):
        _write(path, _seal(key, code) + code)
    return code


def cache_folder() -> Path | None:
    """None if nothing is to be kept."""
    switch = os.environ.get("ANYORDER_CACHE") or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"ANYORDER_CACHE must be 0 or 1, got {switch!r}")
    if switch == "0":
        return None
    if chosen := os.environ.get("ANYORDER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # For a user with no home folder, platformdirs raises, or in older versions leaves the ~ in place.
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("anyorder", appauthor=False)).is_absolute():
            return folder
    return None


def _seal(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _read(path: Path, key: bytes) -> bytes | None:
    if not _is_private(path.parent.stat()):
        return None
    with path.open("rb") as file:
        entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    code = entry[_HASH_BYTES:]
    if entry[:_HASH_BYTES] != _seal(key, code):
        return None
    with contextlib.suppress(OSError):  # A read-only disk still serves what it holds.
        os.utime(path)
    return code


def _is_private(status: os.stat_result) -> bool:
    """The code will run, so nobody else may have written it. On Windows a user's own folders are private."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _write(path: Path, entry: bytes) -> None:
    shelf = path.parent
    for folder in (shelf.parent, shelf):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    room = MOST_BYTES // _SHELVES - len(entry)
    if room < 0 or not _is_private(shelf.stat()):
        return
    _shrink(shelf, room)
    descriptor, draft = tempfile.mkstemp(dir=shelf)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _shrink(shelf: Path, room: int) -> None:
    """Deletes the files that have gone unused for longest. The drafts of killed processes are among them."""
    files = []
    for name in os.listdir(shelf):
        with contextlib.suppress(OSError):  # Another process may be deleting it.
            status = os.lstat(os.path.join(shelf, name))
            files.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(shelf / name)
